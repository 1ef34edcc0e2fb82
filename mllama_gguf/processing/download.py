"""Fetches an image's bytes from a URL, within limits of size and time."""

import ssl
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx

from mllama_gguf.errors import LimitError

SILENCE_SECONDS = 30
MAX_REDIRECTS = 10

_HEADERS = {"User-Agent": "mllama-gguf", "Accept-Encoding": "identity"}
# A huge port overflows, and a SOCKS proxy needs a package.
_FAILURES = OSError, ValueError, OverflowError, ImportError, httpx.HTTPError, httpx.InvalidURL


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://"))


def download(url: str, max_bytes: int, seconds: float, check: Callable[[], None] = lambda: None) -> bytes:
    """`check` is called as the bytes come, and may raise to end the download."""
    deadline, received = time.monotonic() + seconds, 0
    too_large = LimitError(f"{url:.200} is larger than the limit of {max_bytes >> 20} MiB.")

    def watch(packet: bytes) -> bytes:
        nonlocal received
        check()
        if (received := received + len(packet)) > max_bytes + (1 << 20):  # With room for the headers.
            raise too_large
        if time.monotonic() > deadline:
            raise TimeoutError(f"it takes longer than the limit of {seconds:g} s")
        return packet

    def trace(event: str, info: dict[str, Any]) -> None:
        """httpx's timeout bounds only one read, and it returns nothing while headers trickle in."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            read = (stream := info["return_value"]).read
            stream.read = lambda *args, **kwargs: watch(read(*args, **kwargs))

    try:
        extensions = {"trace": trace, "timeout": httpx.Timeout(min(SILENCE_SECONDS, seconds)).as_dict()}
        request = httpx.Request("GET", url, headers=_HEADERS, extensions=extensions)
        for _ in range(MAX_REDIRECTS + 1):  # httpx's own loop would decompress each redirect's body, without a limit.
            with _client(request.url) as client, closing(client.send(request, stream=True)) as response:
                if response.next_request:
                    request = response.next_request
                    continue
                if not response.is_success:
                    raise OSError(f"HTTP Error {response.status_code}: {response.reason_phrase}")
                announced = int(response.headers.get("Content-Length", 0))
                if announced > max_bytes or len(data := b"".join(response.iter_raw())) > max_bytes:
                    raise too_large
                return data
        raise OSError(f"it redirects more than {MAX_REDIRECTS} times")
    except LimitError:
        raise
    except _FAILURES as error:
        raise OSError(f"Cannot download {url:.200}: {error}") from error


def _client(url: httpx.URL) -> httpx.Client:
    """With the system's certificates and proxies. httpx's defaults fail wherever `all_proxy` names a SOCKS proxy."""
    if not url.host:
        raise OSError("it leads to no host")
    proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get(url.scheme)
    proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
    verify = url.scheme != "http" and ssl.create_default_context()  # Loading the certificates takes 40 ms.
    return httpx.Client(proxy=proxy or None, verify=verify, trust_env=False)
