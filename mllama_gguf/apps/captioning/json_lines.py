"""Captions in one file of JSON Lines, which people also edit by hand."""

import codecs
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from mllama_gguf.apps.captioning.images import Found
from mllama_gguf.apps.captioning.ledger import Ledger
from mllama_gguf.apps.captioning.outcome import Outcome
from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders.atomic import lock_beside, replacing, sweep
from mllama_gguf.paths import naming, real_path
from mllama_gguf.processing.pages import page_name, split_page

LINES_VERSION, PAGE_VERSION = 1, 2  # A page's line has its `page`, which a reader of the first version would overlook.

_WINDOWS = sys.platform == "win32"
_LINE_START, _LINE_ENDS = b'{"file_name": ', (b"\n", b"\r")


class JsonLines:
    """A line for each image or page. A new caption is appended.

    When the file closes, the lines that were replaced go, and each document's pages are put in order.
    """

    def __init__(self, path: Path, images: Path | None = None, *, dry: bool = False) -> None:
        """`images` is the folder that the names start from, by default the file's own. `dry` only reads."""
        self._path, self._dry = (path := real_path(path)), dry
        if path.exists() and not path.is_file():
            raise OSError(f"{path} is not a regular file, which resuming needs.")
        self._created, self._replaced = not path.exists(), set[str]()
        self._ledger = Ledger(path.with_name(f".{path.name}.images"), images or path.parent, path)
        self._places: dict[str, tuple[int, int]] = {}  # By `_key`: the offset and length of each one's last line.
        if not dry:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._open()
        elif not self._created:
            self._index()

    def _open(self) -> None:
        with ExitStack() as stack:
            self._file, self._places = stack.enter_context(self._path.open("a+b", buffering=0)), {}
            if _WINDOWS:  # There, a lock on the file itself would keep everyone from reading it.
                locked = stack.enter_context(lock_beside(self._path))
            else:
                locked = lock_descriptor(self._file.fileno(), blocking=False)
            if not locked:
                raise OSError(f"Another run is writing {self._path}.")
            self._index()
            self._opened = stack.pop_all()
        self._seen = _stamp(os.fstat(self._file.fileno()))

    def _reopen_if_edited(self) -> None:
        """Someone may save the file from an editor during a run, in place or as a new file."""
        if not self._path.exists() or _stamp(self._path.stat()) != self._seen:
            self._opened.close()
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
            match record := _parsed(line):
                case {"version": version} if version not in (LINES_VERSION, PAGE_VERSION):
                    raise ValueError(f"Line {number} of {self._path} is of another version than 1 or 2.")
                case _ if (key := _key_of(record)) is not None:
                    self._places[key] = offset, len(line) + (not line.endswith(_LINE_ENDS))  # It gets one below.
                case None if _is_cut_short(line):
                    if not self._dry:
                        self._set_aside(number, offset, line)
                    return
                case _ if line.decode("utf-8-sig", "replace").strip():
                    raise ValueError(
                        f"Line {number} of {self._path} is not a caption, which is one JSON object in UTF-8 with a "
                        "file_name and a text. Mend it, or name another file."
                    )
        if not (self._dry or line.endswith(_LINE_ENDS)):
            self._append(b"\n")

    def _set_aside(self, number: int, offset: int, line: bytes) -> None:
        """Move a partial line to another file. A kill leaves such a line, but a person may have typed it."""
        with naming(aside := self._path.with_name(f"{self._path.name}.cut-off")), aside.open("ab") as file:
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._file.truncate(offset)
        warn_of_loss(f"Line {number} of {self._path} was cut short, and has been moved to {aside}.")

    def _append(self, data: bytes) -> int:
        """Write all of the data or none, and return its offset."""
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
        self._seen = _stamp(os.fstat(self._file.fileno()))
        return offset

    def sweep(self, directories: Iterable[str]) -> None:
        """Remove what killed runs were writing."""
        sweep(self._path.parent)

    def conflict(self, image: Found) -> str | None:
        if self.has(image.name) and (why := self._ledger.conflict(_key(image.name), image.name)):
            return f"{why} Name another file."
        return None

    def has(self, name: str) -> bool:
        return _key(name) in self._places

    def place(self, name: str) -> str:
        return self._path.name

    def write(self, outcome: Outcome) -> bool:
        self._reopen_if_edited()
        key, (file, page) = _key(outcome.name), split_page(outcome.name)
        record: dict[str, Any] = {"file_name": file} | ({} if page is None else {"page": page})
        if replaces := self.has(outcome.name):
            record |= self._record(outcome.name)  # Fields that others added stay.
        own = {"text": outcome.text, "finish_reason": outcome.finish_reason}
        version = {"version": LINES_VERSION} if page is None else {"page": page, "version": PAGE_VERSION}
        text = json.dumps(record | own | version, ensure_ascii=False) + "\n"
        line = text.encode(errors="backslashreplace")  # A name that is not Unicode gets JSON's escapes.
        self._ledger.add(key, outcome.name)
        self._places[key] = self._append(line), len(line)
        if replaces:
            self._replaced.add(key)
        return True

    def _record(self, name: str) -> dict[str, Any]:
        offset, length = self._places[_key(name)]
        self._file.seek(offset)
        return json.loads(self._file.read(length))

    def read(self, name: str) -> str:
        self._reopen_if_edited()
        return str(self._record(name)["text"]) if self.has(name) else ""

    def _moves(self) -> dict[int, tuple[int, int]]:
        """For a line's offset, the place of the page that belongs there. Pages move only within their document."""
        documents = defaultdict[str, list[tuple[int, tuple[int, int]]]](list)
        for key, place in self._places.items():
            if (named := split_page(key))[1] is not None:
                documents[named[0]].append((named[1], place))
        moves: dict[int, tuple[int, int]] = {}
        for file, pages in documents.items():
            pages += [(1, self._places[file])] if file in self._places else []
            wanted = [place for _, place in sorted(pages)]
            moves |= {slot[0]: place for slot, place in zip(sorted(wanted), wanted, strict=True) if slot != place}
        return moves

    def _compacted(self) -> Iterator[bytes]:
        moves = self._moves()
        for offset, line in self._lines():
            if offset in moves:
                self._file.seek(moves[offset][0])
                yield self._file.read(moves[offset][1]).removeprefix(codecs.BOM_UTF8)
            elif (key := _key_of(_parsed(line))) not in self._replaced or offset == self._places[str(key)][0]:
                yield line

    def close(self) -> None:
        self._ledger.warn_of_doubts()
        if self._dry or self._file.closed:  # An edit may have left a line that is not a caption.
            return
        needs_compacting = bool(self._replaced or self._moves())
        if needs_compacting or self._created:
            self._reopen_if_edited()
        with self._opened:
            if needs_compacting:
                with replacing(self._path) as file:
                    file.writelines(self._compacted())
                    self._close_on_windows()
            elif self._created and not self._file.seek(0, os.SEEK_END):
                self._close_on_windows()
                self._path.unlink()

    def _close_on_windows(self) -> None:
        """Windows replaces or deletes no open file."""
        if _WINDOWS:
            self._file.close()


def _key(name: str) -> str:
    """A first page has its file's name, which is all that a line of version 1 records."""
    file, page = split_page(name)
    return file if page == 1 else name


def _key_of(record: Any) -> str | None:
    """None if it is not a caption."""
    match record:
        case {"version": 2, "file_name": str(name), "text": str()}:
            return _key(page_name(name, page)) if isinstance(page := record.get("page"), int) and page > 0 else None
        case {"file_name": str(name), "text": str()}:
            return name
    return None


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def _is_cut_short(line: bytes) -> bool:
    """Whether it could be the start of one line that was being written."""
    begins = _LINE_START.startswith(line[: len(_LINE_START)]) and line.count(_LINE_START) <= 1
    return begins and not line.endswith(_LINE_ENDS) and not line.rstrip().endswith(b"}")
