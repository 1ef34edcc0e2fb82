"""Records which image each caption is of, where captions are kept apart from their images.

A caption is found by its image's name, and two folders often have the same names.
"""

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mllama_gguf.errors import warn_once
from mllama_gguf.paths import naming
from mllama_gguf.processing.pages import split_page

RECORD_VERSION = 1


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The lines that `append_record` wrote."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # A kill cut it short, before its caption was written.
                match json.loads(line):
                    case {"version": 1, "caption": str()} as record:
                        yield record


def append_record(path: Path, caption: str, fields: dict[str, str], *, sync: bool = False) -> None:
    line = json.dumps({"version": RECORD_VERSION, "caption": caption} | fields)
    with naming(path), path.open("ab") as file:
        file.write(b"\n" + line.encode())  # The line end comes first, so nothing joins a line that was cut short.
        if sync:
            file.flush()
            os.fsync(file.fileno())


class _Entry(NamedTuple):
    folder: str
    sha256: str
    stamp: str  # The image's size and time, which spare reading it again.


class Ledger:
    """A hidden file of JSON Lines, which is only ever appended to. A caption's last line counts."""

    def __init__(self, path: Path, images: Path, captions: Path) -> None:
        self._path, self._images, self._captions = path, images, captions
        self._entries: dict[str, _Entry] = {}
        self._told_of_changes = False
        for record in read_records(path):
            self._entries[record["caption"]] = _Entry(*(str(record.get(name)) for name in _Entry._fields))

    def conflict(self, caption: str, image: str) -> str | None:
        """Why an existing caption is not this image's. A folder that was moved or copied still has its captions."""
        if (entry := self._entries.get(caption)) is None:
            if not self._captions.is_relative_to(self._images):
                warn_once(
                    f"{self._captions} has captions that do not record their images. By their names, they are taken "
                    f"to be of those in {self._images}."
                )
        elif entry.folder != str(self._images):
            if self._digest(image) != entry.sha256:
                return f"Its place in {self._captions} holds the caption of another image, from {entry.folder}."
        # It may only have been cropped or scaled, as training sets are.
        elif not self._told_of_changes and self._stamp(image) != entry.stamp and self._digest(image) != entry.sha256:
            self._told_of_changes = True
            warn_once(
                f"Some images, such as {image}, are not those that their captions in {self._captions} were made "
                "from. Only --overwrite replaces those captions."
            )
        return None

    def add(self, caption: str, image: str) -> None:
        entry = _Entry(str(self._images), self._digest(image), self._stamp(image))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        append_record(self._path, caption, entry._asdict())
        self._entries[caption] = entry

    def _stamp(self, image: str) -> str:
        with suppress(OSError):
            status = (self._images / split_page(image)[0]).stat()
            return f"{status.st_size} {status.st_mtime_ns}"
        return ""

    def _digest(self, image: str) -> str:
        """Empty for one that cannot be read."""
        if (path := self._images / split_page(image)[0]).is_file():
            with suppress(OSError):
                return _file_digest(path, self._stamp(image), path.stat().st_ctime_ns)
        return ""


@functools.lru_cache(maxsize=8)
def _file_digest(path: Path, *version: object) -> str:
    """A document is read once for all its pages."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
