"""A decoded image as a viewer would show it: upright, in RGB, with anything transparent laid on white."""

import io
import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from mllama_gguf.errors import warn_of_loss

STRIP_PIXELS = 1 << 22

_T = Image.Transpose
# By EXIF orientation: what sets an image upright, and whether its top is then the stored image's far end.
_ORIENTATIONS: dict[Any, tuple[Image.Transpose | None, bool]] = {
    2: (_T.FLIP_LEFT_RIGHT, False),
    3: (_T.ROTATE_180, True),
    4: (_T.FLIP_TOP_BOTTOM, True),
    5: (_T.TRANSPOSE, False),
    6: (_T.ROTATE_270, False),
    7: (_T.TRANSVERSE, True),
    8: (_T.ROTATE_90, True),
}


def strip_bounds(size: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """The top and bottom of each strip of an image."""
    step = max(STRIP_PIXELS // size[0], 1)
    return ((top, min(top + step, size[1])) for top in range(0, size[1], step))


class UprightImage:
    """A large image is converted strip by strip, since each whole copy of it can take a gigabyte."""

    def __init__(self, stored: Image.Image, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called before each strip, and may raise to end the work."""
        stored.load()  # A TIFF turns itself as it loads, and drops its tag.
        self._stored, self._check = stored, check
        self._transpose, self._reversed = _ORIENTATIONS.get(orientation := _orientation(stored), (None, False))
        self._sideways = orientation in (5, 6, 7, 8)
        self.size = (stored.height, stored.width) if self._sideways else stored.size

    def whole(self) -> Image.Image:
        return self._converted(self._stored)

    def resize(self, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
        """Pillow resizes the rows and then the columns, so resizing the rows by strips gives the same pixels."""
        width, height = self.size
        if width * height <= 4 * STRIP_PIXELS:
            return self.whole().resize(size, resample)
        narrow = Image.new("RGB", (size[0], height))
        for top, bottom in strip_bounds(self.size):
            narrow.paste(self._converted(self._strip(top, bottom)).resize((size[0], bottom - top), resample), (0, top))
        return narrow.resize(size, resample)

    def _strip(self, top: int, bottom: int) -> Image.Image:
        """The stored pixels of those upright rows."""
        self._check()
        width, height = self.size
        start, stop = (height - bottom, height - top) if self._reversed else (top, bottom)
        return self._stored.crop((start, 0, stop, width) if self._sideways else (0, start, width, stop))

    def _converted(self, image: Image.Image) -> Image.Image:
        if self._transpose is not None:
            image = image.transpose(self._transpose)
        if image.mode == "F" or image.mode.startswith("I"):
            image = _deep_grey(image, self._white)
        elif image.mode == "CMYK" and self._cmyk_transform:
            image = self._cmyk_transform.apply(image)
        elif image.mode == "La":
            image = image.convert("LA")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")

    @cached_property
    def _white(self) -> float:
        """The value of white in grey of more than 8 bits. For floats it is guessed from the peak."""
        peak = max(float(_finite(self._strip(*span)).max()) for span in strip_bounds(self.size))
        if self._stored.mode == "F" and peak < 4096:
            return 1 if peak < 16 else 255  # Highlights go past white.
        return max(peak, 65535)

    @cached_property
    def _cmyk_transform(self) -> ImageCms.ImageCmsTransform | None:
        """Without its profile, an image made for print comes out garish."""
        if not (profile := self._stored.info.get("icc_profile")):
            return None
        try:
            return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
        except ImageCms.PyCMSError:
            warn_of_loss("A CMYK image's colour profile cannot be read, so its colours are approximate.")
            return None


def _orientation(image: Image.Image) -> Any:
    """Not `ImageOps.exif_transpose`, which copies every image, and fails on damage to any other tag."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        warn_of_loss("An image's EXIF data is damaged, so it is not turned upright.")
        return None


def _finite(image: Image.Image) -> np.ndarray[Any, Any]:
    return np.nan_to_num(np.asarray(image), posinf=0)


def _deep_grey(image: Image.Image, white: float) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    values = _finite(image)
    grey = np.rint(values.clip(0, white) * np.float32(255 / white)).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)
