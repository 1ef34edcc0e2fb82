"""Decodes an image file with Pillow, within our limit of pixels, and says what a file is when it cannot."""

import importlib
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from mllama_gguf.errors import InputError, LimitError, warn_of_loss
from mllama_gguf.internals import pillow_size_check
from mllama_gguf.processing.jpeg_sectors import zeroed_sector
from mllama_gguf.processing.pages import page_index, tiff_pages
from mllama_gguf.processing.upright import strip_bounds

MAX_PIXELS = 1 << 28  # 268 million. Phones take up to 200 million.
MAX_SIDE = 1 << 20  # Each row and column has a cost of its own.

_PILLOWS_DEFAULT = (1 << 30) // 12
_JPEGS = "JPEG", "MPO"
_END_OF_JPEG = b"\xff\xd9"
_MAX_STRETCHED_PIXELS = 1 << 25  # A fax has up to 16 million.

# A file's first bytes, its format, and the package and module that teach it to Pillow.
_PLUGINS = (
    (rb"....ftypavi[fs]", "AVIF", "pillow-avif-plugin", "pillow_avif"),
    (rb"....ftyp(he[iv][cxms]|m[is]f1)", "HEIC", "pillow-heif", "pillow_heif"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "JPEG XL", "pillow-jxl-plugin", "pillow_jxl"),
)
_OTHER_FILES = (
    (rb"\Z", "is empty"),
    *((pattern, f"is a damaged {kind} image") for pattern, kind, _, _ in _PLUGINS),
    (rb"%PDF|%!PS|\xc5\xd0\xd3\xc6", "is a PDF or PostScript file. Convert a page to PNG first"),
    (rb"(?i).{0,3}\s*<(!doctype html|html)", "is a web page. Give the address of the image itself"),
    (rb".*<svg", "is an SVG drawing. Convert it to PNG first"),
    (rb"....ftypcrx|FUJIFILM|IIRO|IIU\0", "is a camera's raw file. Export it as JPEG first"),
    (rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI", "is a video. Give one of its frames"),
    (rb"version https://git-lfs", "is a Git LFS pointer. Run `git lfs pull`"),
)


def check_size(size: tuple[int, int], name: str) -> None:
    if 0 in size:
        raise InputError(f"{name} is empty: its size is {size}.")
    if size[0] * size[1] > MAX_PIXELS:
        raise LimitError(f"{name} has {size[0]} x {size[1]} pixels, and the limit is {MAX_PIXELS:,}.")
    if max(size) > MAX_SIDE:
        raise LimitError(f"{name} has {size[0]} x {size[1]} pixels, and the limit for a side is {MAX_SIDE:,}.")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """On a damaged file, Pillow fails in any way."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{name} cannot be read as an image: {error}") from error


def identify(file: BinaryIO, name: str) -> ImageFile.ImageFile:
    """The image with only its header read, and its size checked."""
    file.seek(0)
    start = file.read(512)
    with reading(name):
        try:
            try:
                return _open(file, name)
            except UnidentifiedImageError:
                _load_plugin(start, name)
                return _open(file, name)
        except UnidentifiedImageError:
            known = (what for pattern, what in _OTHER_FILES if re.match(pattern, start, re.DOTALL))
            raise InputError(f"{name} {next(known, 'is not an image in a format that Pillow reads')}.") from None


def decode(file: BinaryIO, name: str, page: int | None = None) -> Image.Image:
    """The image as stored, the first frame of an animation, or a page of a TIFF."""
    image = identify(file, name)
    # Some formats check the size again as they load.
    with reading(name), pillow_size_check(partial(_check_file_size, name)):
        if image.format == "TIFF":
            return _tiff_page(tiff_pages(image, file, name).open(file, name, page), name)
        page_index(name, page, 1)
        if image.format == "PNG":
            _fix_png(image)
        try:
            image.load()
        except OSError as error:
            if image.format not in _JPEGS or "truncated" not in str(error):
                raise
        else:
            if image.format in _JPEGS:
                _check_padded_jpeg(image, file, name)
                _check_zeroed_jpeg(image, file, name)
            return image
        del image
        return _unended_jpeg(file, name)


def _open(file: BinaryIO, name: str) -> ImageFile.ImageFile:
    Image.init()
    file.seek(0)
    with pillow_size_check(partial(_check_file_size, name)):
        # Pillow reads EPS by running Ghostscript on the file.
        image = Image.open(file, formats=[kind for kind in Image.ID if kind != "EPS"])
    check_size(image.size, name)
    return image


def _tiff_page(image: Any, name: str) -> Image.Image:
    """With square pixels, which a fax of 204 x 98 dpi does not have."""
    check_size(image.size, name)
    dpi = [image.tag_v2.get(tag) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution)]
    if image.tag_v2.get(ExifTags.Base.Orientation) in (5, 6, 7, 8):  # It turns itself as it loads.
        dpi.reverse()
    image.load()
    with suppress(TypeError, ValueError, ZeroDivisionError):  # The tags may be absent, or hold anything.
        across, down = map(float, dpi)
        if 1.05 < max(across / down, down / across) < 5:
            size = round(image.width * max(down / across, 1)), round(image.height * max(across / down, 1))
            if size[0] * size[1] <= _MAX_STRETCHED_PIXELS:
                return image.resize(size, Image.Resampling.NEAREST)
    return image


def _truncated(name: str) -> InputError:
    return InputError(f"{name} cannot be read as an image: it is truncated, and lacks some of its pixels.")


def _ended_jpeg(data: bytes, name: str) -> Image.Image:
    """Decodes data that has no end marker. If no pixel is missing, none depends on the bytes that are put after.

    One decode cannot tell, since Pillow drops libjpeg's warning that the data ended early.
    """
    checksums = set()
    for filler in b"\x00", b"\xaa":
        image = _open(io.BytesIO(data + filler * 64 + _END_OF_JPEG), name)
        strips = (image.crop((0, top, image.width, bottom)) for top, bottom in strip_bounds(image.size))
        checksums.add(tuple(zlib.crc32(strip.tobytes()) for strip in strips))
    if len(checksums) > 1:
        raise _truncated(name)
    return image


def _unpadded(data: bytes) -> bytes:
    return data if any(data[-16:]) else data.rstrip(b"\0")  # A few zeros may be data.


def _ends_grey(image: Image.Image) -> bool:
    """libjpeg fills the blocks that it has no data for with grey."""
    return set(image.crop((image.width - 1, image.height - 1, *image.size)).tobytes()) <= {127, 128}


def _check_padded_jpeg(image: Image.Image, file: BinaryIO, name: str) -> None:
    """Pillow has no complaint if a cut is followed by an end marker, or by zeros, as in an unfinished download."""
    file.seek(-16, io.SEEK_END)
    if not any(file.read()) or _ends_grey(image):
        file.seek(0)
        _ended_jpeg(_unpadded(file.read()).removesuffix(_END_OF_JPEG), name)


def _check_zeroed_jpeg(image: Image.Image, file: BinaryIO, name: str) -> None:
    file.seek(0)
    if not image.info.get("progressive") and (start := zeroed_sector(data := file.read())):
        try:
            _unended_jpeg(io.BytesIO(data[: start + 16]), name)  # Some cameras leave other data after the pixels.
        except InputError:
            raise InputError(f"{name} is damaged: from byte {start:,}, some of its data is lost to zeros.") from None


def _unended_jpeg(file: BinaryIO, name: str) -> Image.Image:
    """Some cameras leave out the end marker."""
    file.seek(0)
    image = _ended_jpeg(data := _unpadded(file.read()).removesuffix(_END_OF_JPEG[:1]), name)
    if b"\xff\xdd\x00\x04" in data and _ends_grey(image):  # Before a restart marker, libjpeg skips the filler.
        raise _truncated(name)
    if image.info.get("progressive"):
        warn_of_loss(f"{name} is a progressive JPEG with no end marker, so it may lack its finest detail.")
    return image


def _fix_png(image: ImageFile.ImageFile) -> None:
    if image.info.get("default_image"):  # An animation's stand-in, for viewers that cannot animate.
        image.seek(1)
    elif "transparency" in image.info:  # Pillow scales the pixels to 8 bits, but not the colour that is clear.
        clear, stored = image.info["transparency"], str(image.tile[0][3])
        if stored == "RGB;16B":
            image.info["transparency"] = tuple(channel >> 8 for channel in clear)
        elif (top := {"L;2": 3, "L;4": 15}.get(stored)) and clear <= top:
            image.info["transparency"] = clear * 255 // top


def _check_file_size(name: str, size: tuple[int, int]) -> None:
    """In place of Pillow's check, whose default is too low for a phone's largest photos. A limit that was set holds."""
    limit = Image.MAX_IMAGE_PIXELS
    limit = MAX_PIXELS if limit is None or limit == _PILLOWS_DEFAULT else min(limit, MAX_PIXELS)
    if size[0] * size[1] > limit:
        raise LimitError(f"{name} has too many pixels, and the limit is {limit:,}.")


def _load_plugin(start: bytes, name: str) -> None:
    for pattern, kind, package, module in _PLUGINS:
        if re.match(pattern, start, re.DOTALL):
            try:
                plugin = importlib.import_module(module)
            except ImportError:
                raise InputError(f"{name} is in {kind} format, which needs a plugin: pip install {package}") from None
            if kind == "HEIC":  # The others register as they are imported.
                plugin.register_heif_opener()
            return
