"""The pages of PDFs and TIFFs. `scan.pdf#page=2` names one, as it does in a browser."""

import importlib.util
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

from PIL import Image

from mllama_gguf.errors import InputError, LimitError, warn_once

MAX_PAGES = 9999
PDF_EXTRA = "pip install pypdfium2"

_PAGE = re.compile(r"(.+)#page=([0-9]{1,9})", re.DOTALL)
_SUBFILE_TYPE, _NOT_A_PAGE = 254, 0b101  # TIFF's tag, and its bits for a preview and for a mask.
_PDFIUM = threading.Lock()  # It may not be called from two threads, even for two documents.


def split_page(name: str) -> tuple[str, int | None]:
    return (found[1], int(found[2])) if (found := _PAGE.fullmatch(name)) else (name, None)


def page_name(name: str, page: int) -> str:
    return f"{name}#page={page}"


def page_index(name: str, page: int | None, count: int) -> int:
    """For None, the first."""
    if page is None and count > 1:
        warn_once(f"{name} has several pages, and only the first is read. Add #page=2 to its name for the second.")
    if page is not None and not 1 <= page <= count:
        raise InputError(f"{name} has no page {page}: it has {count}, counted from 1.")
    return 0 if page is None else page - 1


def tiff_frames(image: Image.Image, name: str) -> list[int]:
    """Those that are pages. Scanners and microscopes also store previews."""
    frames = []
    for frame in itertools.count():
        try:
            image.seek(frame)
        except EOFError:
            break
        if not int(image.getexif().get(_SUBFILE_TYPE, 0)) & _NOT_A_PAGE:
            frames.append(frame)
        _check_count(name, max(len(frames), frame // 8))
    return frames or [0]


def is_pdf(file: BinaryIO) -> bool:
    """Readers allow some bytes before its mark, as mail and web servers leave."""
    file.seek(0)
    return re.match(rb"(\xef\xbb\xbf)?[\t\n\r -~]*?%PDF-", file.read(1024)) is not None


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
