"""Where captions go. What is there is the only record of progress, so a run resumes however the last one ended."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from mllama_gguf import staging
from mllama_gguf.captioning.outcome import Outcome
from mllama_gguf.captioning.pictures import SUFFIXES, Found

LINES_VERSION = 1

_LINE_START = b'{"file_name": '
_LOCKED_BYTE = 1 << 40  # Past the end of any file, since Windows keeps others from reading what is locked.
_MOST_SHOWN = 1 << 16  # Bytes of a caption file that someone else wrote.


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OSError(f"Cannot write under {nearest}. Name another place with --out, --jsonl or --report.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all. The draft's name is fixed, so the next run reuses one that a kill left."""
    draft = path.with_name(f".writing-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # There may be no old file, or no modes on this disk.
            shutil.copymode(path, draft)
        staging.replace(draft, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise


@dataclass(frozen=True)
class TextFiles:
    """A file for each picture, at the same place under `folder`."""

    folder: Path
    extension: str
    overwrite: bool

    def check(self, pictures: Path, tags_extension: str | None) -> None:
        if self.extension.lower() in SUFFIXES:
            raise ValueError(f"Captions cannot end in {self.extension}, as pictures do.")
        if (self.folder, self.extension) == (pictures, tags_extension):  # A second run would take captions for tags.
            raise ValueError(
                f"The {self.extension} files would be both the tags and the captions. Put the captions elsewhere with "
                "--extension, --out or --jsonl."
            )
        check_writable(self.folder)

    def _path(self, name: str) -> Path:
        return (self.folder / name).with_suffix(self.extension)

    def clash(self, picture: Found) -> str | None:
        if not picture.namesakes:
            return None
        others = " and ".join(Path(name).name for name in picture.namesakes)
        return f"It would share {self._path(picture.name).name} with {others}. Rename one, or use --jsonl."

    def has(self, name: str) -> bool:
        return os.path.lexists(self._path(name))

    def write(self, outcome: Outcome) -> None:
        with replacing(path := self._path(outcome.name)) as file:
            file.write(outcome.text.encode(errors="replace") + b"\n")
            if not self.overwrite and self.has(outcome.name):  # As for A.jpg and a.png, where case is ignored.
                raise FileExistsError(errno.EEXIST, "It appeared during this run, and is left as it is", str(path))

    def read(self, name: str) -> str:
        with self._path(name).open("rb") as file:
            return file.read(_MOST_SHOWN).decode("utf-8-sig", "replace").rstrip("\n")

    def close(self) -> None:
        """Nothing is open."""


class JsonLines:
    """A line for each picture. A new caption is appended, and the lines that it replaces go when the file closes."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            raise OSError(f"{path} is not a regular file, which resuming needs.")
        self._path, self._made, self._file = path.resolve(), not path.exists(), path.open("a+b")
        self._offsets: dict[str, int] = {}  # Of each picture's last line.
        self._replaced: set[str] = set()
        try:
            if not _locked(self._file):
                raise OSError(f"Another run is writing {self._path}.")
            self._index()
        except BaseException:
            self._file.close()
            raise

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        offset = self._file.seek(0)
        for line in self._file:
            yield offset, line
            offset += len(line)

    def _index(self) -> None:
        line = b"\n"
        for number, (offset, line) in enumerate(self._lines(), start=1):
            match _parsed(line):
                case {"version": version} if version != LINES_VERSION:
                    raise ValueError(f"Line {number} of {self._path} is of another version than {LINES_VERSION}.")
                case {"file_name": str(name), "text": str()}:
                    self._offsets[name] = offset
                case None if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    self._file.truncate(offset)  # A kill cut it short.
                    return
                case _ if line.strip():
                    raise ValueError(f"Line {number} of {self._path} is not a caption. Mend it, or name another file.")
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def clash(self, picture: Found) -> str | None:
        """Each picture has its own line."""
        return None

    def has(self, name: str) -> bool:
        return name in self._offsets

    def write(self, outcome: Outcome) -> None:
        record = {"file_name": outcome.name}
        if replaces := self.has(outcome.name):
            record |= self._record(outcome.name)  # Fields that others added stay.
        own = {"text": outcome.text, "finish_reason": outcome.finish_reason}
        line = json.dumps(record | own | {"version": LINES_VERSION}, ensure_ascii=False) + "\n"
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(line.encode(errors="backslashreplace"))  # A name that is not Unicode gets JSON's escapes.
        self._file.flush()
        os.fsync(self._file.fileno())
        self._offsets[outcome.name] = offset
        if replaces:
            self._replaced.add(outcome.name)

    def _record(self, name: str) -> dict[str, Any]:
        self._file.seek(self._offsets[name])
        return json.loads(self._file.readline())

    def read(self, name: str) -> str:
        return str(self._record(name)["text"])

    def _stays(self, offset: int, line: bytes) -> bool:
        name = (_parsed(line) or {}).get("file_name")
        return name not in self._replaced or offset == self._offsets[name]

    def close(self) -> None:
        with self._file:
            if self._replaced:
                with replacing(self._path) as file:
                    file.writelines(line for offset, line in self._lines() if self._stays(offset, line))
                    self._let_go()
            elif self._made and not self._offsets:
                self._let_go()
                self._path.unlink()

    def _let_go(self) -> None:
        """Windows replaces or deletes no open file. That also protects a run that takes the lock in between."""
        if sys.platform == "win32":
            self._file.close()


def _locked(file: BinaryIO) -> bool:
    """Take the lock, unless another has it. The system frees it when the file closes or its process ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(_LOCKED_BYTE)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


Output = TextFiles | JsonLines
