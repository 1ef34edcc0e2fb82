"""Captions in one file of JSON Lines, which people also edit by hand."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mllama_gguf.captioning.images import Found
from mllama_gguf.captioning.ledger import Ledger
from mllama_gguf.captioning.outcome import Outcome
from mllama_gguf.errors import warn_once
from mllama_gguf.locking import try_lock
from mllama_gguf.paths import naming, real_path
from mllama_gguf.staging import replacing, sweep

LINES_VERSION = 1

_LINE_START = b'{"file_name": '


class JsonLines:
    """A line for each image. A new caption is appended, and the lines that it replaces go when the file closes."""

    def __init__(self, path: Path, images: Path | None = None) -> None:
        """`images` is the folder that the names start from, by default the file's own."""
        self._path = path = real_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            raise OSError(f"{path} is not a regular file, which resuming needs.")
        self._made, self._replaced = not path.exists(), set[str]()
        self._ledger = Ledger(path.with_name(f".{path.name}.images"), images or path.parent, path)
        sweep(path.parent)
        self._open()

    def _open(self) -> None:
        self._file = self._path.open("a+b", buffering=0)
        self._places: dict[str, tuple[int, int]] = {}  # The offset and length of each image's last line.
        try:
            if not try_lock(self._file):
                raise OSError(f"Another run is writing {self._path}.")
            self._index()
        except BaseException:
            self._file.close()
            raise
        self._seen = _version(os.fstat(self._file.fileno()))

    def _catch_up(self) -> None:
        """Someone may save the file from an editor during a run, in place or as a new file."""
        if not self._path.exists() or _version(self._path.stat()) != self._seen:
            self._file.close()
            self._open()

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        offset = 0
        with self._path.open("rb") as file:
            for line in (line for chunk in file for line in chunk.splitlines(keepends=True)):
                yield offset, line
                offset += len(line)

    def _index(self) -> None:
        line = b"\n"
        for number, (offset, line) in enumerate(self._lines(), start=1):
            match _parsed(line):
                case {"version": version} if version != LINES_VERSION:
                    raise ValueError(f"Line {number} of {self._path} is of another version than {LINES_VERSION}.")
                case {"file_name": str(name), "text": str()}:
                    self._places[name] = offset, len(line)
                case None if _is_cut_short(line):
                    self._set_aside(number, offset, line)
                    return
                case _ if line.decode("utf-8-sig", "replace").strip():
                    raise ValueError(
                        f"Line {number} of {self._path} is not a caption, which is one JSON object in UTF-8 with a "
                        "file_name and a text. Mend it, or name another file."
                    )
        if not line.endswith((b"\n", b"\r")):
            self._append(b"\n")

    def _set_aside(self, number: int, offset: int, line: bytes) -> None:
        """A kill leaves such a line, but so may a person."""
        with naming(aside := self._path.with_name(f"{self._path.name}.cut-off")), aside.open("ab") as file:
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._file.truncate(offset)
        warn_once(f"Line {number} of {self._path} was cut short, and has been moved to {aside}.")

    def _append(self, data: bytes) -> int:
        """All of it or none. Returns its offset."""
        offset = self._file.seek(0, os.SEEK_END)
        try:
            with naming(self._path):
                while data:
                    data = data[self._file.write(data) :]
                os.fsync(self._file.fileno())
        except OSError:
            with suppress(OSError):
                self._file.truncate(offset)
            raise
        self._seen = _version(os.fstat(self._file.fileno()))
        return offset

    def clash(self, image: Found) -> str | None:
        if self.has(image.name) and (why := self._ledger.clash(image.name, image.name)):
            return f"{why} Name another file."
        return None

    def has(self, name: str) -> bool:
        return name in self._places

    def write(self, outcome: Outcome) -> bool:
        self._catch_up()
        record = {"file_name": outcome.name}
        if replaces := self.has(outcome.name):
            record |= self._record(outcome.name)  # Fields that others added stay.
        own = {"text": outcome.text, "finish_reason": outcome.finish_reason}
        text = json.dumps(record | own | {"version": LINES_VERSION}, ensure_ascii=False) + "\n"
        line = text.encode(errors="backslashreplace")  # A name that is not Unicode gets JSON's escapes.
        self._ledger.add(outcome.name, outcome.name)
        self._places[outcome.name] = self._append(line), len(line)
        if replaces:
            self._replaced.add(outcome.name)
        return True

    def _record(self, name: str) -> dict[str, Any]:
        offset, length = self._places[name]
        self._file.seek(offset)
        return json.loads(self._file.read(length))

    def read(self, name: str) -> str:
        self._catch_up()
        return str(self._record(name)["text"]) if self.has(name) else ""

    def _stays(self, offset: int, line: bytes) -> bool:
        name = record.get("file_name") if isinstance(record := _parsed(line), dict) else None
        return name not in self._replaced or offset == self._places[name][0]

    def close(self) -> None:
        if self._file.closed:  # An edit left a line that is not a caption.
            return
        if self._replaced or self._made:
            self._catch_up()
        with self._file:
            if self._replaced:
                with replacing(self._path) as file:
                    file.writelines(line for offset, line in self._lines() if self._stays(offset, line))
                    self._let_go()
            elif self._made and not self._file.seek(0, os.SEEK_END):
                self._let_go()
                self._path.unlink()

    def _let_go(self) -> None:
        """Windows replaces or deletes no open file. That also protects a run that takes the lock in between."""
        if sys.platform == "win32":
            self._file.close()


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def _is_cut_short(line: bytes) -> bool:
    """Whether it could be the start of one line that was being written."""
    begins = _LINE_START.startswith(line[: len(_LINE_START)]) and line.count(_LINE_START) <= 1
    return begins and not line.endswith((b"\n", b"\r")) and not line.rstrip().endswith(b"}")
