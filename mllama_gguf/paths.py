"""Paths as people type them, and as errors should name them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def typed_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. For a user who does not exist it stays, as in a shell, where pathlib would raise."""
    if sys.platform == "win32":  # No name has a quote. One is left by "Copy as path", and by "a folder\".
        path = os.fspath(path).strip('"')
    return Path(os.path.expanduser(path))  # noqa: PTH111


def real_path(path: Path) -> Path:
    """With its links followed, whether or not it exists. A loop is an `OSError`, where pathlib raises another."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()
    return Path(os.path.realpath(path))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
