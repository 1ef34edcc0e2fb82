import base64
import functools
import http.server
import io
import re
import struct
import sys
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

from mllama_gguf.processing import image_files, images, upright
from support import noise
from support.documents import open_image, zeroed
from support.sites import trickling

PIXELS = np.array(noise((7, 5)))


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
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
        assert np.array_equal(open_image(form), PIXELS)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("WEBP", {"lossless": True}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"}), ("GIF", {}), ("BMP", {})],
)
def test_formats(kind, options):
    assert np.array_equal(open_image(encoded(Image.fromarray(PIXELS), kind, **options)), PIXELS)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_rotation_tag_is_applied_once(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (path := tmp_path / "photo").write_bytes(data := encoded(Image.fromarray(PIXELS), kind, exif=exif))
    want = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert want.shape[:2] == ((7, 5) if orientation > 4 else (5, 7))
    given = Image.open(io.BytesIO(data))
    for form in path, data, given, given:
        assert np.array_equal(open_image(form), want)


def test_damaged_exif_data_does_not_stop_an_image():
    with pytest.warns(UserWarning, match="EXIF"):
        assert np.array_equal(open_image(encoded(Image.fromarray(PIXELS), exif=b"Exif\0\0damaged!")), PIXELS)


def png(width, height, depth, colour_type, row=b"", clear=b""):
    """Kinds that Pillow does not write. It holds one row, whatever its size."""
    head = struct.pack(">IIBB3x", width, height, depth, colour_type)
    chunks = [b"IHDR" + head, *[b"tRNS" + clear] * bool(clear), b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def flat(mode, value):
    return Image.new(mode, (2, 2), value)


ALL_FRAMES = {"save_all": True, "lossless": True}
RED, BLUE, WHITE, GREY = (255, 0, 0), (0, 0, 255), (255, 255, 255), (70, 70, 70)
SHOWN = {
    "clear": (flat("RGBA", (9, 9, 9, 0)), WHITE),
    "half clear": (encoded(flat("RGBA", (0, 0, 255, 128)), "WEBP", lossless=True), (127, 127, 255)),
    "premultiplied": (flat("RGBa", (0, 0, 128, 128)), (127, 127, 255)),
    "premultiplied grey": (flat("La", (0, 0)), WHITE),
    "grey with alpha": (encoded(flat("LA", (0, 0))), WHITE),
    "a clear colour": (encoded(flat("RGB", RED), transparency=RED), WHITE),
    "palette": (encoded(flat("RGB", RED).quantize()), RED),
    "a clear palette entry": (encoded(flat("RGB", RED).quantize(), "GIF", transparency=0), WHITE),
    "one bit": (encoded(flat("1", 1), "TIFF"), WHITE),
    "grey": (flat("L", 70), GREY),
    "16-bit PNG": (encoded(flat("I;16", 70 * 257)), GREY),
    "dark 16-bit": (flat("I;16", 200), (1, 1, 1)),
    "a clear 16-bit grey": (encoded(flat("I;16", 300), transparency=300), WHITE),
    "big-endian TIFF": (encoded(flat("I;16B", 70 * 257), "TIFF"), GREY),
    "16 bits in 32": (flat("I", 70 * 257), GREY),
    "dark 16-bit PGM": (b"P5 1 1 65535\n" + struct.pack(">H", 200), (1, 1, 1)),
    "a clear 16-bit colour": (png(1, 1, 16, 2, b"\x12\x34" * 3, clear=b"\x12\x34" * 3), WHITE),
    "a clear 4-bit grey": (png(1, 1, 4, 0, b"\x50", clear=b"\0\5"), WHITE),
    "floats with a highlight": (Image.fromarray(np.float32([[70 / 255, 3]])), GREY),
    "float TIFF": (encoded(flat("F", 70 / 255), "TIFF"), GREY),
    "floats to 255": (flat("F", 70), GREY),
    "CMYK TIFF": (encoded(flat("CMYK", (0, 255, 255, 0)), "TIFF"), RED),
    "CMYK JPEG": (encoded(flat("CMYK", (0, 255, 255, 0)), "JPEG", quality=100), RED),
    **{
        f"animated {kind}": (encoded(flat("RGB", RED), kind, append_images=[flat("RGB", BLUE)], **ALL_FRAMES), RED)
        for kind in ("GIF", "PNG", "WEBP", "TIFF")
    },
    "an animation's stand-in": (
        encoded(
            flat("RGB", GREY), append_images=[flat("RGB", RED), flat("RGB", BLUE)], default_image=True, **ALL_FRAMES
        ),
        RED,
    ),
}


@pytest.mark.parametrize("case", SHOWN)
def test_the_image_is_what_a_viewer_shows_on_white(case):
    image, shown = SHOWN[case]
    assert open_image(image).getpixel((0, 0)) == shown


def ink_profile():
    """An ICC profile for a press that prints white with no ink, black with all, and L* = 50 with any other mix."""
    curves = struct.pack(">2H", 0, 65535)
    table = b"mft2" + struct.pack(">4x4B9i2H", 4, 3, 2, 0, *[65536, 0, 0, 0] * 2, 65536, 2, 2)
    corners = [struct.pack(">3H", 0xFF00 * lightness // 100, 0x8000, 0x8000) for lightness in [100, *[50] * 14, 0]]
    table += curves * 4 + b"".join(corners) + curves * 3
    head = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return head.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_goes_through_its_profile():
    inks = flat("CMYK", (0, 255, 255, 0))
    assert open_image(encoded(inks, "TIFF", icc_profile=ink_profile())).getpixel((0, 0)) == (119, 119, 119)
    unfit = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    with pytest.warns(UserWarning, match="colour profile"):
        assert open_image(encoded(inks, "TIFF", icc_profile=unfit)).getpixel((0, 0)) == RED


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1)])
def test_very_thin_images(pipe, size):
    inputs = pipe.processor(text="<|image|>", images=Image.new("RGB", size, "white"))
    assert (inputs["pixel_values"][0, 0, 0, :, 0, 0] > 1.9).all()  # White, normalised.
    assert pipe.model(**inputs).logits.isfinite().all()


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_within_the_limit():
    before = Image.MAX_IMAGE_PIXELS
    data = encoded(Image.new("1", (16320, 12240)), "TIFF", compression="packbits")
    assert image_files.decode(io.BytesIO(data), "photo").size == (16320, 12240)
    assert before == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_other_threads_keep_pillows_own_limit_meanwhile(kind):
    def state():
        with pytest.raises(Image.DecompressionBombError):
            Image.open(io.BytesIO(png(16320, 12240, 1, 0)))
        return Image.MAX_IMAGE_PIXELS, tuple(warnings.filters)

    class Watched(io.BytesIO):
        def read(self, *size):
            seen.add(other.submit(state).result())
            return super().read(*size)

    before, check, seen = state(), Image._decompression_bomb_check, set()
    with ThreadPoolExecutor(1) as other:
        assert np.array_equal(image_files.decode(Watched(encoded(Image.fromarray(PIXELS), kind)), "photo"), PIXELS)
    assert seen == {before} == {state()}
    assert Image._decompression_bomb_check is check


@pytest.mark.filterwarnings("error")
def test_our_limit_outlasts_another_threads_image():
    class Interrupted(io.BytesIO):
        def read(self, *size):
            other.submit(open_image, png(1, 1, 8, 0, b"\0")).result()
            return super().read(*size)

    with ThreadPoolExecutor(1) as other:
        assert image_files.identify(Interrupted(png(16320, 12240, 1, 0)), "photo").size == (16320, 12240)


def test_past_the_limit_of_pixels(monkeypatch):
    array = np.broadcast_to(np.uint8(0), (16385, 16384))
    for image in png(16385, 16384, 1, 0), png(60000, 60000, 1, 0), array:
        with pytest.raises(ValueError, match="the limit is 268,435,456"):
            open_image(image)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(ValueError, match="the limit is 10"):
        open_image(png(11, 1, 1, 0))


@pytest.mark.parametrize(
    ("start", "module", "package"),
    [(b"\0\0\0\x18ftypheic", "pillow_heif", "pillow-heif"), (b"\xff\x0a", "pillow_jxl", "pillow-jxl-plugin")],
)
def test_a_format_that_needs_a_plugin_names_it(monkeypatch, start, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=f"pip install {package}"):
        open_image(start + bytes(100))


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        ("absent.png", FileNotFoundError, "absent.png"),
        (b"words", ValueError, "not an image"),
        (encoded(noise((2, 2)), icc_profile=bytes(1 << 21)), ValueError, "The image data cannot be read"),
        (b"", ValueError, "is empty"),
        (b"%PDF-1.7", ValueError, "PDF"),
        (encoded(noise((8, 8)), "EPS"), ValueError, "PostScript"),
        (b'<?xml version="1.0"?>\n<svg>', ValueError, "SVG"),
        (b"<!DOCTYPE html>", ValueError, "web page"),
        (b"\0\0\0\x18ftypmp42", ValueError, "video"),
        (encoded(noise((64, 64)), "WEBP")[:-500], ValueError, "cannot be read"),
        (encoded(noise((64, 64)), "TIFF")[:-500], ValueError, "The image data cannot be read"),
        (encoded(noise((64, 64)))[:-2000], ValueError, "truncated"),
        (np.zeros((5, 5, 7)), ValueError, "channels"),
        (np.full((5, 5), 200.0), ValueError, "0 to 1"),
        (7, TypeError, "got int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_named(image, error, message):
    with pytest.raises(error, match=message):
        open_image(image)


def test_bad_downloads_are_named(tmp_path, site, monkeypatch):
    with pytest.raises(OSError, match=r"absent\.png.*404"):
        open_image(f"{site}/absent.png")
    monkeypatch.setattr(images, "MAX_DOWNLOAD_BYTES", 10)
    (tmp_path / "big.png").write_bytes(bytes(11))
    with pytest.raises(ValueError, match="larger than the limit"):
        open_image(f"{site}/big.png")


def test_a_download_that_trickles_ends_at_its_deadline(monkeypatch):
    monkeypatch.setattr(images, "DOWNLOAD_SECONDS", 0.3)
    for start in b"HTTP/1.1 200 OK\r\nServer: ", b"HTTP/1.1 200 OK\r\n\r\n":  # In its headers, and in its body.
        with trickling(monkeypatch, start) as (url, _), pytest.raises(OSError, match=r"limit of 0\.3 s"):
            open_image(url)


JPEGS = {"baseline": {}, "restarts": {"restart_marker_rows": 1}, "full colour": {"subsampling": 0, "quality": 98}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_with_no_end_marker_is_read_only_if_it_has_every_pixel(kind):
    data = encoded(noise((64, 48)), "JPEG", **JPEGS[kind])
    for cut in 1, 2:
        assert np.array_equal(open_image(data[:-cut]), Image.open(io.BytesIO(data)))
    markers = [match.start() + more for match in re.finditer(rb"\xff[\xd0-\xd7]", data) for more in range(3)]
    for end in *range(700, len(data) - 4, 37), *markers:
        with pytest.raises(ValueError, match="truncated"):
            open_image(data[:end])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("quality", [75, 98])
def test_a_jpeg_that_is_padded_after_a_cut(quality):
    data = encoded(noise((64, 48)), "JPEG", quality=quality)
    for padding in bytes(len(data) // 2), bytes(10 * len(data)), b"\xff\xd9":
        with pytest.raises(ValueError, match="truncated"):
            open_image(data[: len(data) // 2] + padding)
    grey = encoded(Image.new("RGB", (64, 48), "grey"), "JPEG", progressive=True, restart_marker_rows=1)
    for whole in data + bytes(500), grey:
        assert np.array_equal(open_image(whole), Image.open(io.BytesIO(whole)))


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lost_a_sector(kind):
    data = encoded(noise((128, 96)), "JPEG", **JPEGS[kind])
    for start in range(1024, len(data) - 600, 1536):
        with pytest.raises(ValueError, match=r"damaged|truncated"):
            open_image(zeroed(data, start))
    blank = encoded(Image.new("L", (512, 512), 128), "JPEG", optimize=True)
    other = b"other" + bytes(600) + b"data"
    for whole in blank, data + other, data[:-2] + other + data[-2:], encoded(noise((8, 8)), "JPEG", comment=other):
        assert bytes(512) in whole
        assert np.array_equal(open_image(whole), Image.open(io.BytesIO(whole)).convert("RGB"))


def test_a_progressive_jpeg_with_no_end_marker_may_lack_a_scan():
    data = encoded(noise((64, 48)), "JPEG", progressive=True)
    with pytest.warns(UserWarning, match="no end marker"):
        assert np.array_equal(open_image(data[:-2]), Image.open(io.BytesIO(data)))
    with pytest.raises(ValueError, match="truncated"):
        open_image(data[:-200])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGBA", "P", "F", "CMYK"])
def test_a_large_image_is_shrunk_by_strips_to_the_same_pixels(monkeypatch, mode, orientation):
    image = noise((90, 70)).convert(mode)
    if mode == "RGBA":
        image.putalpha(noise((90, 70), 1).convert("L"))
    image.info |= {"P": {"transparency": 60}, "CMYK": {"icc_profile": ink_profile()}}.get(mode, {})
    image.getexif()[0x0112] = orientation
    want, strips = open_image(image).resize((31, 17), Image.Resampling.BILINEAR), []
    monkeypatch.setattr(upright, "STRIP_PIXELS", 1000)
    got = upright.UprightImage(image, lambda: strips.append(None)).resize((31, 17), Image.Resampling.BILINEAR)
    assert np.array_equal(got, want)
    assert len(strips) >= 5


def test_past_the_limit_for_a_side():
    with pytest.raises(ValueError, match="limit for a side is 1,048,576"):
        open_image(png(1, 200_000_000, 1, 0))
