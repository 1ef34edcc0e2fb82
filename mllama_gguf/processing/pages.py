"""The names of pages, and where a TIFF keeps each. `scan.pdf#page=2` names one, as it does in a browser."""

import io
import itertools
import os
import re
import threading
from contextlib import suppress
from typing import Any, BinaryIO, Literal, NamedTuple, cast

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from mllama_gguf.errors import InputError, LimitError, warn_of_loss
from mllama_gguf.paths import typed_path
from mllama_gguf.processing.file_version import FileVersion, file_version

MAX_PAGES = 9999
KEPT_DOCUMENTS = 4  # Of each kind, so that reading all of a file's pages parses it once.

_PAGE = re.compile(r"(.+)#page=([0-9]{1,9})", re.DOTALL)
_NOT_A_PAGE = 0b101  # The bits of NewSubfileType for a preview and for a mask.
_PIXEL_TAGS = (273, 279), (324, 325)  # The offsets and lengths of a TIFF's strips, and of its tiles.
_BIG_TIFF = 43  # The version whose offsets have 64 bits.


def split_page(name: str) -> tuple[str, int | None]:
    return (found[1], int(found[2])) if (found := _PAGE.fullmatch(name)) else (name, None)


def page_name(name: str, page: int) -> str:
    return f"{name}#page={page}"


def page_index(name: str, page: int | None, count: int) -> int:
    """For None, the first."""
    if page is None and count > 1:
        is_named = "://" in name or os.path.isfile(typed_path(name))  # noqa: PTH113
        hint = " Add #page=2 to its name for the second." * is_named
        warn_of_loss(f"{name} has several pages, and only the first is read.{hint}")
    if page is not None and not 1 <= page <= count:
        raise InputError(f"{name} has no page {page}: it has {count}, counted from 1.")
    return 0 if page is None else page - 1


def check_page_count(name: str, count: int) -> None:
    if count > MAX_PAGES:
        raise LimitError(f"{name} has more than the limit of {MAX_PAGES:,} pages. Split it.")


class TiffPages(NamedTuple):
    frames: list[tuple[int, int]]  # Each page's number among Pillow's frames, and the offset of its tags.
    is_cut: bool  # Each page points to the next, and the last of these to something that is none.

    def damage(self, name: str) -> str:
        return f"{name} is damaged or cut short, and cannot be read after page {len(self.frames)}."

    def open(self, file: BinaryIO, name: str, page: int | None) -> TiffImageFile:
        """With only its tags read."""
        if self.is_cut and page is None:
            warn_of_loss(self.damage(name))
        elif self.is_cut and page and page > len(self.frames):
            raise InputError(self.damage(name))
        frame, offset = self.frames[page_index(name, page, len(self.frames))]
        image = TiffImageFile(cast("BinaryIO", _StartingAt(file, offset)))
        # The writers of single images often overstate their lengths.
        if frame and _end_of_pixels(image) > file.seek(0, io.SEEK_END):
            raise OSError("it is truncated")
        return image


_tiffs: dict[FileVersion, TiffPages] = {}  # The last one read comes last.
_tiffs_lock = threading.Lock()


def tiff_pages(image: Image.Image, file: BinaryIO, name: str) -> TiffPages:
    if (version := file_version(file)) is None:
        return _walk(image, name)
    with _tiffs_lock:
        pages = _tiffs.pop(version, None) or _walk(image, name)
        if version.is_settled():
            _tiffs[version] = pages
        if len(_tiffs) > KEPT_DOCUMENTS:
            del _tiffs[next(iter(_tiffs))]
    return pages


def tiff_frames(image: Image.Image, file: BinaryIO, name: str) -> list[int]:
    """Those that are pages."""
    return [frame for frame, _ in tiff_pages(image, file, name).frames]


def _walk(tiff: Any, name: str) -> TiffPages:
    """Scanners and microscopes also store previews. A page that cannot be decoded keeps its number."""
    tiff.seek(frame := 0)
    frames, first = list[tuple[int, int]](), (0, tiff.tag_v2.offset)
    while tiff.tell() == frame and ExifTags.Base.ImageWidth in tiff.tag_v2:
        kind = tiff.tag_v2.get(ExifTags.Base.NewSubfileType)
        if not (isinstance(kind, int) and kind & _NOT_A_PAGE):
            frames.append((frame, tiff.tag_v2.offset))
        check_page_count(name, max(len(frames), frame // 8))
        if not tiff.tag_v2.next:
            return TiffPages(frames or [first], is_cut=False)
        with suppress(Exception):  # On a damaged file, Pillow fails in any way.
            tiff.seek(frame := frame + 1)
    return TiffPages(frames or [first], is_cut=True)


def _end_of_pixels(tiff: Any) -> int:
    parts = (zip(*(tiff.tag_v2.get(tag, ()) for tag in tags), strict=False) for tags in _PIXEL_TAGS)
    return max(map(sum, itertools.chain(*parts)), default=0)


class _StartingAt:
    """A TIFF whose header points to the tags at `offset`. Pillow would reach them by reading those of all before."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        file.seek(0)
        start = file.read(8)
        order: Literal["little", "big"] = "little" if start.startswith(b"II") else "big"
        width = 8 if _BIG_TIFF in start[2:4] else 4
        self._file, self._header = file, start[:width] + offset.to_bytes(width, order)
        file.seek(0)

    def read(self, size: int = -1) -> bytes:
        start, data = self._file.tell(), self._file.read(size)
        header = self._header[start : start + len(data)]
        return header + data[len(header) :]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
