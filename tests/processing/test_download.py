"""Downloads from a server on the loopback interface."""

import gzip
import http.server
import threading

import pytest

from mllama_gguf.errors import LimitError
from mllama_gguf.processing import download as downloads

LIMIT = 1 << 20


def download(url):
    return downloads.download(url, LIMIT, 30, lambda: None)


@pytest.fixture
def site(monkeypatch):
    """Its address, and a dict from each path to its status, headers and body. With no status it stays silent."""
    pages, over = {}, threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = pages[self.path]
            if status is None:
                over.wait()
                return
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", pages
        over.set()
        server.shutdown()


def test_ten_redirects_are_followed(site):
    url, pages = site
    # A redirect's body is never decompressed, so damage to it goes unseen.
    pages |= {f"/{n + 1}": (302, {"Location": f"/{n}", "Content-Encoding": "gzip"}, b"damaged") for n in range(11)}
    pages["/0"] = 200, {}, b"image"
    assert download(f"{url}/10") == b"image"
    with pytest.raises(OSError, match="redirects more than 10 times"):
        download(f"{url}/11")


def test_a_redirect_leads_only_to_http(site, tmp_path):
    url, pages = site
    (tmp_path / "secret").write_bytes(b"secret")
    for place in (tmp_path / "secret").as_uri(), url.replace("http", "ftp"):
        pages["/"] = 302, {"Location": place}, b""
        with pytest.raises(OSError, match="Cannot download"):
            download(url)


def test_the_limit_of_size(site):
    url, pages = site
    pages["/"] = 200, {}, bytes(LIMIT)
    assert download(url) == bytes(LIMIT)
    for headers, body in ({}, bytes(LIMIT + 1)), ({}, bytes(3 * LIMIT)), ({"Content-Length": LIMIT + 1}, b""):
        pages["/"] = 200, headers, body
        with pytest.raises(LimitError, match="limit of 1 MiB"):
            download(url)
    pages["/"] = 200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(3 * LIMIT))
    assert len(download(url)) < LIMIT


def test_a_body_cut_short_and_silence(site, monkeypatch):
    url, pages = site
    pages["/"] = 200, {"Content-Length": 10}, b"half"
    with pytest.raises(OSError, match="Cannot download"):
        download(url)
    pages["/"] = None, {}, b""
    monkeypatch.setattr(downloads, "SILENCE_SECONDS", 0.2)
    with pytest.raises(OSError, match="timed out"):
        download(url)


def test_the_environments_proxy(site, monkeypatch):
    url, pages = site
    pages |= {"/a": (200, {}, b"direct"), f"{url}/a": (200, {}, b"by the proxy")}
    monkeypatch.setenv("all_proxy", url.replace("http", "socks5"))
    monkeypatch.setenv("http_proxy", url.removeprefix("http://"))
    assert download(f"{url}/a") == b"direct"
    monkeypatch.setenv("no_proxy", "other.invalid")
    assert download(f"{url}/a") == b"by the proxy"
    monkeypatch.setenv("http_proxy", url.replace("http", "socks5"))
    with pytest.raises(OSError, match="Cannot download"):
        download(f"{url}/a")
