"""Opens the images that a client names. Its strings never reach the pipeline, which would open any path or URL."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.errors import LimitError
from mllama_gguf.mllama.prompter import Prompter
from mllama_gguf.mllama.tiling import tile_image
from mllama_gguf.processing.download import download, is_url
from mllama_gguf.processing.image_files import decode, identify, reading
from mllama_gguf.processing.images import MAX_DOWNLOAD_BYTES
from mllama_gguf.processing.pages import tiff_frames
from mllama_gguf.processing.prompt import TiledImage
from mllama_gguf.processing.upright import UprightImage

DOWNLOAD_SECONDS = 60
# These formats' decoders hold several copies of the pixels. At these limits each takes about as much as any other.
MAX_PIXELS = dict.fromkeys(["WEBP", "AVIF", "JPEG2000", "JXL"], 1 << 26) | {
    "HEIF": 1 << 27,
    "progressive JPEG": 1 << 27,
}

_URL_SAFE = str.maketrans("-_", "+/", "\r\n \t")


class EncodedImage:
    """An image whose header has been read and checked, and whose pixels have not."""

    def __init__(self, source: bytes | Path, name: str) -> None:
        self._source, self._name = source, name
        with self._open() as file:
            header = identify(file, name)
            self.pixels = header.width * header.height
            with reading(name):
                pages = len(tiff_frames(header, file, name)) if header.format == "TIFF" else 1
        if pages > 1:
            fault = f"is a TIFF of {pages} pages. Send each page as an image of its own."
            raise APIError(400, f"{name} {fault}", reason=f"An image {fault}")
        kind = "progressive JPEG" if header.info.get("progressive") else str(header.format)
        if self.pixels > MAX_PIXELS.get(kind, self.pixels):
            raise LimitError(f"{name} has {self.pixels:,} pixels, and the limit in {kind} is {MAX_PIXELS[kind]:,}.")

    def _open(self) -> BinaryIO:
        try:
            return io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source.open("rb")
        except OSError as error:
            raise APIError(400, f"{error!s:.400}", reason="An image's file cannot be opened.") from None

    def tiled(self, prompter: Prompter, check: Callable[[], None]) -> TiledImage:
        """`check` is called now and then, and may raise to end the work."""
        config = prompter.vision()
        with self._open() as file:
            stored = decode(file, self._name)
        with reading(self._name):
            return tile_image(UprightImage(stored, check), config, prompter.max_tiles)


@dataclass(frozen=True)
class Access:
    """What the server may open for a client."""

    urls: bool = False
    folders: Sequence[Path] = ()  # Resolved.

    def open(self, source: str, check: Callable[[], None]) -> EncodedImage:
        """`source` is base64, or a data, http(s) or file URL."""
        scheme = source[:5].lower()
        if is_url(source):
            return EncodedImage(self._downloaded(source, check), f"{source:.200}")
        if scheme == "file:":
            return EncodedImage(path := self._allowed(source), str(path))
        return EncodedImage(_from_base64(source.partition(",")[2] if scheme == "data:" else source), "The image data")

    def _downloaded(self, url: str, check: Callable[[], None]) -> bytes:
        if not self.urls:
            raise APIError(400, "This server fetches no URL without --allow-urls. Send the image in base64.")
        try:
            return download(url, MAX_DOWNLOAD_BYTES, DOWNLOAD_SECONDS, check)
        except OSError as error:
            raise APIError(400, f"{error!s:.400}", reason="An image cannot be downloaded.") from None

    def _allowed(self, url: str) -> Path:
        if not self.folders:
            raise APIError(400, "This server reads no file without --allow-files. Send the image in base64.")
        try:
            named = Path(url2pathname(urlsplit(url[:65536]).path))
            # Merely resolving a path on another machine makes Windows log in to it.
            near = not named.drive.startswith("\\\\") or any(map(named.is_relative_to, self.folders))
            if near and any(map((path := named.resolve()).is_relative_to, self.folders)) and path.is_file():
                return path
        except (OSError, RuntimeError, ValueError):  # Such as a name too long, a loop of links, or a null.
            pass
        fault = "is not a file in a folder that this server may read."
        raise APIError(400, f"{url:.200} {fault}", reason=f"An image {fault}")


def _from_base64(text: str) -> bytes:
    """In either alphabet, padded or not, on any number of lines."""
    try:
        text = text.translate(_URL_SAFE) if text.isascii() else "?"
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise APIError(400, "An image must be in base64 or a data URL, and this one is not.") from None
