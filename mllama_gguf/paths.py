"""Paths as people type them."""

import os
import sys
from pathlib import Path


def typed_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. For a user who does not exist it stays, as in a shell, where pathlib would raise."""
    if sys.platform == "win32":  # No name has a quote. One is left by "Copy as path", and by "a folder\".
        path = os.fspath(path).strip('"')
    return Path(os.path.expanduser(path))  # noqa: PTH111
