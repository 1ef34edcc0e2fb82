"""Checks the images on a page of a PDF. PDFium draws what it cannot decode as blank, and reports nothing."""

import io
import math
import zlib
from typing import Any

from mllama_gguf.errors import InputError
from mllama_gguf.processing.image_files import MAX_PIXELS, decode, identify

_PIECE = 1 << 14  # Bytes, which inflate to at most 17 MB.


def has_damaged_image(page: Any) -> bool:
    import pypdfium2.raw

    images = page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
    distinct = {bytes(image.get_data()): image for image in images}  # A page may draw one many times.
    return not all(_is_whole(image, data) for data, image in distinct.items())


def _is_whole(image: Any, data: bytes) -> bool:
    import pypdfium2.raw

    filters = image.get_filters()
    if filters[:1] in (["FlateDecode"], ["Fl"]) and not _inflates(data):
        return False
    if not 0 < math.prod(image.get_px_size()) <= MAX_PIXELS:
        return True
    if not (bitmap := pypdfium2.raw.FPDFImageObj_GetBitmap(image)):  # Its header cannot be read.
        return False
    pypdfium2.raw.FPDFBitmap_Destroy(bitmap)
    return filters[-1:] not in (["DCTDecode"], ["DCT"]) or _is_whole_jpeg(bytes(image.get_data(decode_simple=True)))


def _inflates(data: bytes) -> bool:
    """Some writers end the stream with a flush, or leave its checksum out or zero."""
    inflater, checksum = zlib.decompressobj(-zlib.MAX_WBITS), zlib.adler32(b"")
    try:
        for start in range(2, len(data), _PIECE):  # After zlib's header.
            checksum = zlib.adler32(inflater.decompress(data[start : start + _PIECE]), checksum)
    except zlib.error:
        return False
    if not inflater.eof:
        return data.rstrip(b"\r\n").endswith(b"\0\0\xff\xff")
    return len(inflater.unused_data) < 4 or inflater.unused_data.startswith((checksum.to_bytes(4), bytes(4)))


def _is_whole_jpeg(data: bytes) -> bool:
    file, name = io.BytesIO(data), "An image in a PDF"
    try:
        identify(file, name)
    except InputError:
        return True  # PDFium reads some headers that Pillow does not.
    try:
        decode(file, name)
    except InputError:
        return False
    return True
