"""Fetches an image's bytes from a URL, within limits of size and time."""

import io
import string
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote

from mllama_gguf.errors import LimitError

SILENCE_SECONDS = 30


class _Watched(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, watch: Callable[[int], None]) -> None:
        self._raw, self._watch = raw, watch

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._watch((count := self._raw.readinto(buffer)) or 0)
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


def _opener(watch: Callable[[int], None]) -> urllib.request.OpenerDirector:
    """It calls `watch` with the size of each packet, of headers and redirects too. A timeout bounds only one read."""

    class Response(HTTPResponse):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.fp = io.BufferedReader(_Watched(self.fp.detach(), watch))

    class Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
        def do_open(self, http_class: Any, *args: Any, **kwargs: Any) -> HTTPResponse:
            watched: Any = type("Connection", (http_class,), {"response_class": Response})
            return super().do_open(watched, *args, **kwargs)

    class NoFtp(urllib.request.FTPHandler):
        def ftp_open(self, req: urllib.request.Request) -> Any:
            raise OSError("it leads to an FTP address")

    return urllib.request.build_opener(Handler, NoFtp)


def download(url: str, max_bytes: int, seconds: float, check: Callable[[], None]) -> bytes:
    """`check` is called as the bytes come, and may raise to end it."""
    deadline, received = time.monotonic() + seconds, 0
    too_large = LimitError(f"{url:.200} is larger than the limit of {max_bytes >> 20} MiB.")

    def watch(count: int) -> None:
        nonlocal received
        check()
        if (received := received + count) > max_bytes + (1 << 20):  # With room for the headers.
            raise too_large
        if time.monotonic() > deadline:
            raise TimeoutError(f"it takes longer than the limit of {seconds:g} s")

    try:
        # Spaces and accents are escaped as a browser would, and what is escaped already stays so.
        request = urllib.request.Request(quote(url, safe=string.punctuation), headers={"User-Agent": "mllama-gguf"})
        with _opener(watch).open(request, timeout=min(SILENCE_SECONDS, seconds)) as response:
            if (response.length or 0) > max_bytes or len(data := response.read()) > max_bytes:
                raise too_large
    except LimitError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        raise OSError(f"Cannot download {url:.200}: {error}") from error
    return data
