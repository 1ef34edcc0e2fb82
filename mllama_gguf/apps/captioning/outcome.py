"""What became of one image."""

from pathlib import Path
from typing import NamedTuple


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
    return str(error).replace(str(image), "It") or "It does not fit in memory."
