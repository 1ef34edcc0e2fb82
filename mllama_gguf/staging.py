"""Where files are written before they get their names, and how they get them."""

import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from mllama_gguf.errors import warn_once

_SET_ASIDE = ".replaced-"
_PAUSES = 0.01, 0.05, 0.2, 0.75  # Seconds.


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, and so on its file system. A failure also removes the folders made for it."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        # Not tempfile's, which is for its owner alone: on Windows the files would take that along.
        (stage := folder / f".writing-{secrets.token_hex(4)}").mkdir(parents=True)
        try:
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except BaseException:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def check_room(folder: Path, size: int) -> None:
    """Refuse at once what would fill the disk after minutes of work."""
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(f"This needs {size / 1e9:.2f} GB, and the disk of {folder} has {free / 1e9:.2f} GB free.")


def replace(source: Path, target: Path) -> None:
    """Give `source` the name of `target`. A model that maps the old file keeps it whole."""
    if sys.platform != "win32":
        source.replace(target)
        return
    try:
        source.replace(target)
    except PermissionError:
        # Windows lets a mapped file be renamed, but not replaced.
        old = _set_aside(target) if target.is_file() else None
        try:
            _patiently(lambda: source.replace(target))
        except BaseException:
            if old:
                old.replace(target)
            raise
        _delete_set_aside(target.parent)


def remove(path: Path) -> None:
    """Free the name at once, even if a model maps the file."""
    if sys.platform != "win32":
        path.unlink()
        return
    _set_aside(path)
    _delete_set_aside(path.parent)


def _set_aside(path: Path) -> Path:
    return _patiently(lambda: path.rename(path.with_name(f"{_SET_ASIDE}{secrets.token_hex(8)}")))


def _delete_set_aside(folder: Path) -> None:
    for path in folder.glob(_SET_ASIDE + "[0-9a-f]" * 16):
        try:
            if not os.access(path, os.W_OK):  # Windows deletes no read-only file.
                path.chmod(0o666)
            path.unlink()
        except PermissionError:
            warn_once(f"Windows keeps the replaced file {path} while it is in use. Delete it afterwards.")


def _patiently(rename: Callable[[], Path]) -> Path:
    """Virus scanners and the search indexer hold a file open for a moment after it is written."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return rename()
        time.sleep(pause)
    return rename()
