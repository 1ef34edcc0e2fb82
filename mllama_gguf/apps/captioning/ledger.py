"""Records which image each caption is of, where captions are kept apart from their images.

A caption is found by its image's name, and two folders often have the same names.
"""

import functools
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mllama_gguf.apps.captioning.outcome import listed
from mllama_gguf.apps.captioning.records import Records
from mllama_gguf.errors import warn_of_loss
from mllama_gguf.processing.pages import split_page


class _Entry(NamedTuple):
    folder: str
    sha256: str
    stamp: str  # The image's size and time, which spare reading it again.


class Ledger:
    def __init__(self, path: Path, images: Path, captions: Path) -> None:
        self._images, self._captions = images, captions
        self._entries = Records(path, lambda record: _Entry(*(str(record.get(name)) for name in _Entry._fields)))
        self._unrecorded: dict[str, str] = {}  # By their captions, the images that `warn_of_doubts` will name.
        self._changed: dict[str, str] = {}

    def conflict(self, caption: str, image: str) -> str | None:
        """Why an existing caption is not this image's. A folder that was moved or copied still has its captions."""
        if (entry := self._entries.get(caption)) is None:
            if not self._captions.is_relative_to(self._images):
                self._unrecorded[caption] = image
        elif entry.folder != str(self._images):
            if self._digest(image) != entry.sha256:
                return f"Its place in {self._captions} holds the caption of another image, from {entry.folder}."
        elif self._stamp(image) != entry.stamp and self._digest(image) != entry.sha256:
            self._changed[caption] = image  # It may only have been cropped or scaled, as training sets are.
        return None

    def add(self, caption: str, image: str) -> None:
        self._entries.add(caption, _Entry(str(self._images), self._digest(image), self._stamp(image))._asdict())
        self._unrecorded.pop(caption, None)
        self._changed.pop(caption, None)

    def warn_of_doubts(self) -> None:
        """Names the images whose captions this run kept, though they may be of other pictures."""
        if self._unrecorded:
            warn_of_loss(
                f"{self._captions} has captions that do not record their images. By their names, they are taken "
                f"to be of these in {self._images}: {listed(self._unrecorded.values())}."
            )
        if self._changed:
            warn_of_loss(
                f"These images have changed since their captions in {self._captions} were made, and only --overwrite "
                f"replaces those: {listed(self._changed.values())}."
            )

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
