"""Opens a picture, in whatever form it comes, as what a viewer would show."""

import base64
import io
import os
import string
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray[Any, Any] | torch.Tensor

MAX_DOWNLOAD_BYTES = 128 << 20
DOWNLOAD_TIMEOUT = 30


def open_picture(image: ImageLike) -> Image.Image:
    """An upright RGB picture, with anything transparent laid on white."""
    if isinstance(image, np.ndarray | torch.Tensor):
        return _as_shown(_from_array(image))
    if isinstance(image, Image.Image):
        return _as_shown(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(image), "The image data")
    if isinstance(image, str) and image.lower().startswith(("http://", "https://")):
        return _decode(io.BytesIO(_download(image)), image)
    if isinstance(image, str) and image.startswith("data:") and ";base64," in image:
        return _decode(io.BytesIO(base64.b64decode(image.partition(",")[2])), "The data URL")
    if isinstance(image, str | os.PathLike):
        with Path(image).expanduser().open("rb") as file:
            return _decode(file, str(image))
    raise TypeError(f"An image is a path, bytes, a PIL image, an array or a URL, got {type(image).__name__}.")


def _download(url: str) -> bytes:
    # Spaces and accents are escaped as a browser would, and what is escaped already stays so.
    request = urllib.request.Request(quote(url, safe=string.punctuation), headers={"User-Agent": "mllama-gguf"})
    try:
        with urllib.request.urlopen(request, timeout=DOWNLOAD_TIMEOUT) as response:
            data = response.read(MAX_DOWNLOAD_BYTES + 1)
    except (OSError, HTTPException) as error:
        raise OSError(f"Cannot download {url}: {error}") from error
    if len(data) > MAX_DOWNLOAD_BYTES:
        raise ValueError(f"{url} is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB.")
    return data


def _decode(file: io.BufferedIOBase, name: str) -> Image.Image:
    try:
        return _as_shown(Image.open(file))  # type: ignore[arg-type]
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not a picture in a format that Pillow reads.") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{name} cannot be read as a picture: {error}") from error


def _from_array(array: np.ndarray[Any, Any] | torch.Tensor) -> Image.Image:
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim == 3 and array.shape[-1] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))):
        raise ValueError(f"An image array has a height, a width and 1, 3 or 4 channels, got the shape {array.shape}.")
    top = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
    if not 0 <= array.min() <= array.max() <= top:
        raise ValueError(f"An image array of {array.dtype} holds 0 to {top}, got {array.min()} to {array.max()}.")
    return Image.fromarray(array if array.dtype == np.uint8 else np.rint(array * (255 / top)).astype(np.uint8))


def _as_shown(picture: Image.Image) -> Image.Image:
    if 0 in picture.size:
        raise ValueError(f"The picture is empty: its size is {picture.size}.")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips at 255.
        picture = _from_array(np.asarray(picture).clip(0, 65535).astype(np.uint16))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
