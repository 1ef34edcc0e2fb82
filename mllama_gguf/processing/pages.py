"""The pages of PDFs and TIFFs. `scan.pdf#page=2` names one, as it does in a browser."""

import importlib.util
import io
import itertools
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

from PIL import Image

from mllama_gguf.errors import InputError, LimitError, warn_once
from mllama_gguf.paths import typed_path

MAX_PAGES = 9999
PDF_EXTRA = 'pip install "mllama-gguf[pdf]"'

_PAGE = re.compile(r"(.+)#page=([0-9]{1,9})", re.DOTALL)
_SUBFILE_TYPE, _NOT_A_PAGE = 254, 0b101  # TIFF's tag, and its bits for a preview and for a mask.
_PIXEL_TAGS = (273, 279), (324, 325)  # The offsets and lengths of a TIFF's strips, and of its tiles.
_PDFIUM = threading.Lock()  # It may not be called from two threads, even for two documents.


def split_page(name: str) -> tuple[str, int | None]:
    return (found[1], int(found[2])) if (found := _PAGE.fullmatch(name)) else (name, None)


def page_name(name: str, page: int) -> str:
    return f"{name}#page={page}"


def page_index(name: str, page: int | None, count: int) -> int:
    """For None, the first."""
    if page is None and count > 1:
        is_named = "://" in name or os.path.isfile(typed_path(name))  # noqa: PTH113
        hint = " Add #page=2 to its name for the second." * is_named
        warn_once(f"{name} has several pages, and only the first is read.{hint}")
    if page is not None and not 1 <= page <= count:
        raise InputError(f"{name} has no page {page}: it has {count}, counted from 1.")
    return 0 if page is None else page - 1


def tiff_frames(image: Image.Image, file: BinaryIO, name: str) -> list[int]:
    """Those that are pages, up to a damaged one. Scanners and microscopes also store previews."""
    frames, length = list[int](), file.seek(0, io.SEEK_END)
    for frame in itertools.count():
        try:
            image.seek(frame)
            is_page = not int(image.getexif().get(_SUBFILE_TYPE, 0)) & _NOT_A_PAGE
            if frames and is_page and _end_of_pixels(image) > length:
                raise OSError("it is truncated")
        except EOFError:
            break
        except Exception as error:  # On a damaged file, Pillow fails in any way.
            warn_once(f"{name} cannot be read after page {len(frames) or 1}, so the rest is left out: {error}")
            break
        if is_page:
            frames.append(frame)
        _check_count(name, max(len(frames), frame // 8))
    return frames or [0]


def _end_of_pixels(tiff: Any) -> int:
    parts = (zip(*(tiff.tag_v2.get(tag, ()) for tag in tags), strict=False) for tags in _PIXEL_TAGS)
    return max(map(sum, itertools.chain(*parts)), default=0)


def is_pdf(file: BinaryIO) -> bool:
    """Readers allow some bytes before its mark, as mail and web servers leave. An image may hold it in a comment."""
    file.seek(0)
    if b"%PDF-" not in (start := file.read(1024 + len(b"%PDF-"))):
        return False
    Image.init()
    return not any(accepts and accepts(start[:16].ljust(16)) for _, accepts in Image.OPEN.values())


def can_read_pdfs() -> bool:
    return importlib.util.find_spec("pypdfium2") is not None


def count_pdf_pages(file: BinaryIO, name: str) -> int:
    with _opened(file, name) as document:
        return len(document)


def pdf_page(file: BinaryIO, name: str, page: int | None, canvases: Sequence[tuple[int, int]]) -> Image.Image:
    """As large as any of the `canvases`, each a width and a height, can hold it."""
    with _opened(file, name) as document:
        document.init_forms()  # Or what was typed into a form is not drawn.
        with closing(document[page_index(name, page, len(document))]) as chosen:
            width, height = chosen.get_size()
            scale = max(min(across / width, down / height) for across, down in canvases)
            # PDFium rounds each side up, and one pixel too many would take another grid.
            with closing(chosen.render(scale * (1 - 1e-6), rev_byteorder=True)) as bitmap:
                return bitmap.to_pil().copy()


@contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[Any]:
    if not can_read_pdfs():
        raise InputError(f"{name} is a PDF, which needs an extra: {PDF_EXTRA}")
    import pypdfium2

    with _PDFIUM:
        try:
            with closing(pypdfium2.PdfDocument(file)) as document:
                _check_count(name, len(document))
                yield document
        except pypdfium2.PdfiumError as error:
            if getattr(error, "err_code", None) in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                raise InputError(f"{name} is a locked PDF. Save a copy without its password.") from None
            raise InputError(f"{name} is a damaged PDF: {error}") from None


def _check_count(name: str, count: int) -> None:
    if count > MAX_PAGES:
        raise LimitError(f"{name} has more than the limit of {MAX_PAGES:,} pages. Split it.")
