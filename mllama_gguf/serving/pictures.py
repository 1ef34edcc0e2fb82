"""Opens the pictures that a client names. Its strings never reach the pipeline, which would open any path or URL."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from PIL import Image

from mllama_gguf.processing.pictures import open_picture
from mllama_gguf.serving.failures import Failure

_URL_SAFE = str.maketrans("-_", "+/", "\r\n \t")


@dataclass(frozen=True)
class Access:
    """What the server may open for a client."""

    urls: bool = False
    folders: Sequence[Path] = ()  # Resolved.

    def open(self, source: str) -> Image.Image:
        """`source` is base64, or a data, http(s) or file URL."""
        scheme = source[:8].lower()
        if scheme.startswith(("http://", "https://")):
            if not self.urls:
                raise Failure(400, "This server fetches no URL without --allow-urls. Send the picture in base64.")
            return _opened(source)
        if scheme.startswith("file:"):
            return _opened(self._allowed(source))
        return _from_base64(source.partition(",")[2] if scheme.startswith("data:") else source)

    def _allowed(self, url: str) -> Path:
        if not self.folders:
            raise Failure(400, "This server reads no file without --allow-files. Send the picture in base64.")
        try:
            named = Path(url2pathname(urlsplit(url).path))
            # Merely resolving a path on another machine makes Windows log in to it.
            near = not named.drive.startswith("\\\\") or any(map(named.is_relative_to, self.folders))
            if near and any(map((path := named.resolve()).is_relative_to, self.folders)) and path.is_file():
                return path
        except (OSError, RuntimeError):  # Such as a name too long, or a loop of links.
            pass
        raise Failure(400, f"{url:.200} is not a file in a folder that this server may read.")


def _opened(source: str | Path) -> Image.Image:
    try:
        return open_picture(source)
    except OSError as error:
        raise Failure(400, f"{error!s:.400}") from None


def _from_base64(text: str) -> Image.Image:
    """In either alphabet, padded or not, on any number of lines."""
    text = text.translate(_URL_SAFE)
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise Failure(400, "A picture must be in base64 or a data URL, and this one is not.") from None
    return open_picture(data)
