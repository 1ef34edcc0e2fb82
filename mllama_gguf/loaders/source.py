"""Finds the file that a source names."""

import errno
import os
from pathlib import Path

DEMO = Path(__file__).parent.parent / "demo.gguf"


def resolve(source: str | os.PathLike[str]) -> Path:
    """An existing file of any name comes first, then `demo`."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source == "demo":
        return DEMO
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Expected a GGUF file, got a folder", str(source))
    raise FileNotFoundError(errno.ENOENT, "No such file. Give the path of a GGUF file, or 'demo'", str(source))
