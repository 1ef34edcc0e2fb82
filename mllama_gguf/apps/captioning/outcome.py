"""What became of one image."""

from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mllama_gguf.terminal import printable


class Outcome(NamedTuple):
    name: str
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None
    empty: bool = False  # The text is then only what the flags add.


def cause(error: Exception, image: Path) -> str:
    """The message, for a list that has named the image already."""
    if isinstance(error, OSError) and error.strerror:
        return f"{Path(error.filename or image).name}: {error.strerror}.".removeprefix(f"{image.name}: ")
    if isinstance(error, MemoryError):
        return "It does not fit in memory."
    message = str(error) if isinstance(error, ValueError | OSError) else f"{image} cannot be read: {error!r}"
    return message.replace(str(image), "It")


def listed(names: Collection[str], most: int = 100) -> str:
    return printable(", ".join(islice(names, most))) + f" and {len(names) - most:,} more" * (len(names) > most)
