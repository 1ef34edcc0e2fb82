import base64
import functools
import http.server
import io
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from mllama_gguf.processing import pictures
from mllama_gguf.processing.pictures import open_picture
from support import noise

PIXELS = np.array(noise((7, 5)))


def encoded(image, **options):
    image.save(data := io.BytesIO(), "PNG", **options)
    return data.getvalue()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The address at which `tmp_path` is served."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_form_gives_the_same_pixels(tmp_path, site):
    data, path = encoded(Image.fromarray(PIXELS)), tmp_path / "a café.png"
    path.write_bytes(data)
    urls = f"{site}/a café.png", f"{site}/a%20caf%C3%A9.png", f"data:image/png;base64,{base64.b64encode(data).decode()}"
    arrays = PIXELS, PIXELS / 255, torch.from_numpy(PIXELS).permute(2, 0, 1)
    for form in path, str(path), data, Image.fromarray(PIXELS), *urls, *arrays:
        assert np.array_equal(open_picture(form), PIXELS)


def test_a_rotation_tag_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(Image.fromarray(np.rot90(PIXELS)), exif=exif)
    for form in data, Image.open(io.BytesIO(data)):
        assert np.array_equal(open_picture(form), PIXELS)


@pytest.mark.parametrize(
    ("image", "shown"),
    [
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), (255, 255, 255)),
        (Image.new("L", (2, 2), 70), (70, 70, 70)),
        (Image.new("I;16", (2, 2), 70 * 257), (70, 70, 70)),
        (Image.new("I", (2, 2), 70 * 257), (70, 70, 70)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), (255, 0, 0)),
    ],
)
def test_modes(image, shown):
    assert open_picture(image).getpixel((0, 0)) == shown


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        ("absent.png", FileNotFoundError, "absent.png"),
        (b"words", ValueError, "not a picture"),
        (encoded(noise((64, 64)))[:-2000], ValueError, "truncated"),
        (np.zeros((5, 5, 7)), ValueError, "channels"),
        (np.full((5, 5), 200.0), ValueError, "0 to 1"),
        (7, TypeError, "got int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_pictures_are_named(image, error, message):
    with pytest.raises(error, match=message):
        open_picture(image)


def test_bad_downloads_are_named(tmp_path, site, monkeypatch):
    with pytest.raises(OSError, match=r"absent\.png.*404"):
        open_picture(f"{site}/absent.png")
    monkeypatch.setattr(pictures, "MAX_DOWNLOAD_BYTES", 10)
    (tmp_path / "big.png").write_bytes(bytes(11))
    with pytest.raises(ValueError, match="larger than the limit"):
        open_picture(f"{site}/big.png")
