"""Opens an image, in whatever form it comes, as what a viewer would show."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image

from mllama_gguf.errors import InputError
from mllama_gguf.paths import typed_path
from mllama_gguf.processing.download import download, is_url
from mllama_gguf.processing.image_files import check_size, decode, reading
from mllama_gguf.processing.pages import split_page
from mllama_gguf.processing.pdf import is_pdf, pdf_page
from mllama_gguf.processing.upright import UprightImage

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray[Any, Any] | torch.Tensor

MAX_DOWNLOAD_BYTES = 128 << 20
DOWNLOAD_SECONDS = 600


@contextmanager
def open_upright(image: ImageLike, canvases: Sequence[tuple[int, int]]) -> Iterator[UprightImage]:
    """Its pixels are converted within the block, where an error gets the image's name.

    A page of a PDF is drawn as large as any of the `canvases`, each a width and a height, can hold it.
    """
    stored, name = _read(image, canvases)
    with reading(name):
        yield UprightImage(stored)


def _read(image: ImageLike, canvases: Sequence[tuple[int, int]]) -> tuple[Image.Image, str]:
    if isinstance(image, np.ndarray | torch.Tensor):
        return _from_array(image), "The image array"
    if isinstance(image, Image.Image):
        check_size(image.size, name := "The image")
        return image, name
    page = None
    if isinstance(image, str | os.PathLike) and not os.path.exists(typed_path(image)):  # noqa: PTH110
        image, page = named if (named := split_page(os.fspath(image)))[1] is not None else (image, None)
    if isinstance(image, bytes | bytearray | memoryview):
        data, name = image, "The image data"
    elif isinstance(image, str) and is_url(image):
        data, name = download(image, MAX_DOWNLOAD_BYTES, DOWNLOAD_SECONDS), image
    elif isinstance(image, str) and image.startswith("data:") and ";base64," in image:
        data, name = base64.b64decode(image.partition(",")[2]), "The data URL"
    elif isinstance(image, str | os.PathLike):
        with typed_path(image).open("rb") as file:
            return _decoded(file if file.seekable() else io.BytesIO(file.read()), str(image), page, canvases)
    else:
        raise TypeError(f"An image is a path, bytes, a PIL image, an array or a URL, got {type(image).__name__}.")
    return _decoded(io.BytesIO(data), name, page, canvases)


def _decoded(
    file: BinaryIO, name: str, page: int | None, canvases: Sequence[tuple[int, int]]
) -> tuple[Image.Image, str]:
    return pdf_page(file, name, page, canvases) if is_pdf(file) else decode(file, name, page), name


def _from_array(array: np.ndarray[Any, Any] | torch.Tensor) -> Image.Image:
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim == 3 and array.shape[-1] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))):
        raise InputError(f"An image array has a height, a width and 1, 3 or 4 channels, got the shape {array.shape}.")
    check_size((array.shape[1], array.shape[0]), "The image array")
    top = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
    if not 0 <= array.min() <= array.max() <= top:
        raise InputError(f"An image array of {array.dtype} holds 0 to {top}, got {array.min()} to {array.max()}.")
    return Image.fromarray(array if array.dtype == np.uint8 else np.rint(array * (255 / top)).astype(np.uint8))
