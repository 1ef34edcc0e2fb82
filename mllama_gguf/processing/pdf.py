"""Draws the pages of PDFs with PDFium."""

import atexit
import ctypes
import functools
import importlib.util
import io
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

from PIL import Image

from mllama_gguf.errors import InputError
from mllama_gguf.processing.file_version import FileVersion, file_version
from mllama_gguf.processing.pages import KEPT_DOCUMENTS, check_page_count, page_index
from mllama_gguf.processing.pdf_images import has_damaged_image

PDF_EXTRA = 'pip install "mllama-gguf[pdf]"'

_MAX_KEPT_BYTES = 32 << 20  # PDFium holds all that it has read of a document until that closes.
_SYNTAX_BYTES = 512  # PDFium parses objects in reads of this size, and reads a stream's data whole.
_NEXT_STREAM = re.compile(rb"endobj.*\bstream[\r\n](?!.*endstream)", re.DOTALL)  # A read ran on into another's data.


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
    with _opened(file, name) as (document, _):
        return len(document)


def pdf_page(file: BinaryIO, name: str, page: int | None, canvases: Sequence[tuple[int, int]]) -> Image.Image:
    """As large as any of the `canvases`, each a width and a height, can hold it."""
    with _opened(file, name) as (document, stream), closing(document[page_index(name, page, len(document))]) as chosen:
        if document.get_formtype() == _pdfium().raw.FORMTYPE_XFA_FULL:
            raise InputError(f"{name} is an XFA form, whose pages are only a stand-in. Print it to a PDF first.")
        if stream.lost_object or (stream.met_zeros and next(chosen.get_objects(), None) is None):
            raise InputError(f"{name} is damaged: page {page or 1} has lost its contents.")
        if has_damaged_image(chosen):
            raise InputError(f"{name} has a damaged image on page {page or 1}.")
        if 0 in chosen.get_size():  # The crop box misses the page. PDFium ignores an empty one.
            chosen.set_cropbox(0, 0, 0, 0)
        _stamp_orphaned_widgets(chosen)
        width, height = chosen.get_size()
        scale = max(min(across / width, down / height) for across, down in canvases)
        # PDFium rounds each side up, and one pixel too many would take another grid.
        with closing(chosen.render(scale * (1 - 1e-6), rev_byteorder=True)) as bitmap:
            return bitmap.to_pil().copy()


def _stamp_orphaned_widgets(page: Any) -> None:
    """Copying a page may part a widget from its field. PDFium then draws its value only as another annotation."""
    raw, stamp = _pdfium().raw, ctypes.create_string_buffer("Stamp\0".encode("utf-16-le"))
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        is_widget = raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_WIDGET
        if is_widget and raw.FPDFAnnot_GetFormFieldType(page.formenv, annotation) <= raw.FPDF_FORMFIELD_UNKNOWN:
            raw.FPDFAnnot_SetStringValue(annotation, b"Subtype", ctypes.cast(stamp, raw.FPDF_WIDESTRING))
        raw.FPDFPage_CloseAnnot(annotation)


class _Stream(io.RawIOBase):
    """Reads from the file of the current call, so that a kept document holds none open."""

    def __init__(self, file: Any) -> None:
        self.file, self.bytes_read = file, 0
        # PDFium leaves out an object that a lost sector has zeroed, and reports nothing.
        self.lost_object = False  # Zeros stood where one should begin.
        self.met_zeros = False  # They stood within one. An image may hold them too.

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self.bytes_read += (count := self.file.readinto(buffer))
        if count == _SYNTAX_BYTES:
            self.lost_object |= not any(buffer[:16])
            self.met_zeros |= not any(buffer[-16:]) and not _NEXT_STREAM.search(bytes(buffer))
        elif count >= 16:
            self.met_zeros |= not (any(buffer[:16]) and any(buffer[-16:]))
        return count


# Opening a document and finding a page both take time in proportion to its pages. The last one read comes last.
_kept: dict[FileVersion, tuple[Any, _Stream]] = {}
_lock = threading.Lock()  # PDFium may not be called from two threads, even for two documents.


@contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[tuple[Any, _Stream]]:
    if not can_read_pdfs():
        raise InputError(f"{name} is a PDF, which needs an extra: {PDF_EXTRA}")
    with _lock, _naming_errors(name):
        version = file_version(file)
        document, stream = _kept.pop(version) if version in _kept else _parse(file)
        stream.file, stream.lost_object, stream.met_zeros = file, False, False
        try:
            check_page_count(name, len(document))
            yield document, stream
        except BaseException:
            document.close()  # It would remember the objects that it read wrongly.
            raise
        if version and version.is_settled() and stream.bytes_read < _MAX_KEPT_BYTES:
            _kept[version] = document, stream
            _close_oldest(KEPT_DOCUMENTS)
        else:
            document.close()


def _parse(file: BinaryIO) -> tuple[Any, _Stream]:
    pdfium = _pdfium()
    document = pdfium.PdfDocument(stream := _Stream(file))
    if document.get_formtype() == pdfium.raw.FORMTYPE_NONE:
        # Pages that were copied out of a form bring their fields, but not the entry that pypdfium2 looks for.
        document.get_formtype = lambda: pdfium.raw.FORMTYPE_ACRO_FORM
    document.init_forms()  # Or what was typed into a form is not drawn.
    stream.bytes_read = 0  # Opening may scan the whole file, and keeps little of it.
    return document, stream


def _close_oldest(keep: int) -> None:
    while len(_kept) > keep:
        _kept.pop(next(iter(_kept)))[0].close()


@functools.cache
def _pdfium() -> Any:
    import pypdfium2

    atexit.register(_close_oldest, 0)  # It runs before pypdfium2's own, which complains of open documents.
    return pypdfium2


@contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    pdfium = _pdfium()
    try:
        yield
    except pdfium.PdfiumError as error:
        if getattr(error, "err_code", None) in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is a locked PDF. Save a copy without its password.") from None
        raise InputError(f"{name} is a damaged PDF: {error}") from None
