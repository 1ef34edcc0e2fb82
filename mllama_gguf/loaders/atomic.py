"""Atomic writes: files are written in a hidden folder, and renamed into place once they are whole."""

import contextlib
import os
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from filelock import lock_descriptor

from mllama_gguf.errors import warn_once
from mllama_gguf.paths import naming, real_path

Result = TypeVar("Result")

_STAGE, _LOCK, _SET_ASIDE = ".writing-", ".lock", ".replaced-"
_PAUSES = 0.01, 0.05, 0.2, 0.75  # Seconds.
_POLL = 0.005  # Seconds between tries of a lock.


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, and so on its file system. A failure also removes the folders made for it."""
    real_path(folder)  # A loop of links fails here, under its own name.
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _claimed(folder) as stage:
            stage.mkdir()  # Not tempfile's, which is for its owner alone: on Windows the files would take that along.
            yield stage
    except BaseException:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


@contextlib.contextmanager
def saving_into(folder: Path) -> Iterator[Path]:
    """`staging` for a save, after what killed runs left there is removed."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Saving writes a folder, and {folder} is a file.")
    sweep(folder)
    with staging(folder) as stage, naming(folder):
        yield stage


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[Path]:
    """A new name, beside a locked file that keeps `sweep` away while this process lives."""
    while True:
        stage = folder / f"{_STAGE}{secrets.token_hex(4)}"
        with _locked(stage.with_name(stage.name + _LOCK)) as held:
            if held:  # Otherwise a sweep came first.
                try:
                    yield stage
                finally:
                    shutil.rmtree(stage, ignore_errors=True)
                return


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Whether this process got the lock, which the system frees if it dies. The holder removes the file."""
    held = True
    # Windows refuses to open a file while its last holder is deleting it.
    with _retried(lambda: path.open("ab")) if sys.platform == "win32" else path.open("ab") as file:
        try:
            with contextlib.suppress(OSError):  # A file system without locks refuses the sweep's too.
                held = _lock(file, path)
            yield held
        finally:
            if sys.platform == "win32":  # It deletes no open file, which also protects another process's lock.
                file.close()
            if held or file.closed:
                with contextlib.suppress(OSError):
                    path.unlink()


def _lock(file: BinaryIO, path: Path) -> bool:
    """Its last holder may have removed the file since it was opened, and another process made a new one."""
    try:
        return lock_descriptor(file.fileno(), blocking=False) and os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def lock_beside(path: Path, timeout: float = 0) -> Iterator[bool]:
    """Whether a lock that stands for `path` was got in so many seconds. `sweep` removes its file after a kill."""
    lock = path.with_name(f"{_STAGE}{zlib.crc32(os.fsencode(path.name.lower())):08x}{_LOCK}")
    deadline = time.monotonic() + timeout
    while True:
        with _locked(lock) as held:
            if held or time.monotonic() >= deadline:
                yield held
                return
        time.sleep(_POLL)


def sweep(folder: Path) -> None:
    """Remove what killed runs were writing there."""
    with contextlib.suppress(OSError):
        for lock in list(folder.glob(_STAGE + "[0-9a-f]" * 8 + _LOCK)):
            with contextlib.suppress(OSError), lock.open("r+b") as file:
                if _lock(file, lock):
                    with contextlib.suppress(FileNotFoundError):
                        shutil.rmtree(lock.with_suffix(""))
                    if sys.platform == "win32":
                        file.close()
                    lock.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all, with the mode of the one that it replaces."""
    try:
        with staging(path.parent) as stage, naming(path):
            with (draft := stage / "draft").open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # There may be no old file, or no modes on this disk.
                shutil.copymode(path, draft)
            replace(draft, path)
    except OSError as error:
        if _STAGE in str(error.filename):
            error.filename = str(path)
        raise


def check_room(folder: Path, size: int) -> None:
    """Refuse at once what would fill the disk after minutes of work."""
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(f"This needs {size / 1e9:.2f} GB, and the disk of {folder} has {free / 1e9:.2f} GB free.")


def replace(source: Path, target: Path) -> None:
    """Give `source` the name of `target`. A model that maps the old file keeps it whole."""
    try:
        source.replace(target)
    except PermissionError:
        if sys.platform != "win32":
            raise
        # Windows lets a mapped file be renamed, but not replaced.
        old = _retried(partial(target.rename, _aside(target))) if target.is_file() else None
        try:
            _retried(lambda: source.replace(target))
        except BaseException:
            if old:
                old.replace(target)
            raise
        _delete_set_aside(target.parent)


def replace_together(moves: Mapping[Path, Path], obsolete: Sequence[Path]) -> None:
    """Rename each source to its target in order, and remove the obsolete files. Old and new are never there together.

    An error or Ctrl-C brings the old files back. A kill leaves them under hidden names, until the next such change.
    """
    if len(moves) == 1 and not obsolete:
        ((source, target),) = moves.items()
        replace(source, target)
        _delete_set_aside(target.parent)
        return
    old = {path: _aside(path) for path in [*reversed(list(moves.values())), *obsolete] if os.path.lexists(path)}
    try:
        for path, aside in old.items():
            _retried(partial(path.replace, aside))
        for source, target in moves.items():
            _retried(partial(source.replace, target))
    except BaseException:
        for source, target in reversed(list(moves.items())):
            if not source.exists():
                target.unlink()
        for path, aside in reversed(old.items()):
            if os.path.lexists(aside):
                aside.replace(path)
        raise
    for folder in {path.parent for path in [*moves.values(), *obsolete]}:
        _delete_set_aside(folder)


def _aside(path: Path) -> Path:
    return path.with_name(f"{_SET_ASIDE}{secrets.token_hex(8)}-{path.name:.100}")


def _delete_set_aside(folder: Path) -> None:
    for path in folder.glob(_SET_ASIDE + "[0-9a-f]" * 16 + "-*"):
        try:
            if not os.access(path, os.W_OK):  # Windows deletes no read-only file.
                path.chmod(0o666)
            path.unlink()
        except PermissionError:
            warn_once(f"Windows keeps the replaced file {path} while it is in use. Delete it afterwards.")


def _retried(attempt: Callable[[], Result]) -> Result:
    """Virus scanners and the search indexer hold a file open for a moment after it is written."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return attempt()
        time.sleep(pause)
    return attempt()
