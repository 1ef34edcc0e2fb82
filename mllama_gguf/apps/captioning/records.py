"""The hidden files in which runs record what they did for each caption."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from mllama_gguf.paths import naming

RECORD_VERSION = 1

_Value = TypeVar("_Value")


class Records(Generic[_Value]):
    """JSON Lines that are only ever appended to, perhaps by several runs at once. A caption's last line counts."""

    def __init__(self, path: Path, value_of: Callable[[Mapping[str, Any]], _Value | None]) -> None:
        """`value_of` gives what to keep of a line, or None for one that does not count."""
        self._path, self._value_of = path, value_of
        self._values: dict[str, _Value] = {}
        self._read = 0  # Bytes, to the end of the last whole record.

    def get(self, caption: str) -> _Value | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self._read_new_lines()
        return self._values.get(caption)

    def _read_new_lines(self) -> None:
        if (size := self._path.stat().st_size) == self._read:
            return
        with self._path.open("rb") as file:
            self._read = file.seek(self._read if self._read < size else 0)  # Someone may have deleted the old one.
            for line in file:
                with suppress(ValueError):  # It is being written, or a kill cut it short before its caption was.
                    match json.loads(line):
                        case {"version": 1, "caption": str(caption)} as record:
                            if (value := self._value_of(record)) is not None:
                                self._values[caption] = value
                    self._read = file.tell()

    def add(self, caption: str, fields: Mapping[str, str], *, sync: bool = False) -> None:
        line = json.dumps({"version": RECORD_VERSION, "caption": caption, **fields})
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with naming(self._path), self._path.open("ab") as file:
            file.write(b"\n" + line.encode())  # The line end comes first, so nothing joins a line that was cut short.
            if sync:
                file.flush()
                os.fsync(file.fileno())
