"""Checked access to a file's keys."""

import math
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mllama_gguf.errors import GGUFError

T = TypeVar("T")


@dataclass(frozen=True)
class Metadata:
    """The keys of the file at `path`. One that is missing and has no default, or is unfit, raises `GGUFError`."""

    path: Path
    values: dict[str, Any]

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def error(self, cause: str) -> GGUFError:
        return GGUFError(f"{self.path}: {cause}.")

    def tensor_error(self, name: str, cause: str) -> GGUFError:
        return self.error(f"the tensor {name} {cause}")

    def starting_with(self, *prefixes: str) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key.startswith(prefixes)}

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key, default)
        if value is None:
            raise self.error(f"the key {key} is missing")
        if not isinstance(value, kind):
            raise self.error(f"{key} is {reprlib.repr(value)}, not of type {kind.__name__}")
        return value

    def get_list(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.get(key, list, default)
        if values and not isinstance(values[0], kind):  # An array in a GGUF file has one type.
            raise self.error(f"{key} is {reprlib.repr(values)}, not a list of {kind.__name__}")
        return values

    def size(self, key: str, default: int | None = None, limit: int = 1 << 20) -> int:
        value = self.get(key, int, default)
        if not 0 < value <= limit:
            raise self.error(f"{key} is {value}, not between 1 and {limit}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if not 0 < value < math.inf:
            raise self.error(f"{key} is {value}, not a positive number")
        return value
