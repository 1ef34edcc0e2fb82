"""Pages of PDFs and TIFFs as images."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, TiffImagePlugin

from mllama_gguf.processing import pages
from mllama_gguf.processing.images import open_upright
from support.documents import ANSWERS, LOCKED, drawn_pdf, open_image, write_document
from support.scenes import QUESTION, scene


@pytest.mark.parametrize("name", ["scan.pdf", "scan.tiff"])
def test_each_page(demo, tmp_path, name):
    path = write_document(tmp_path / name)
    assert demo([QUESTION] * 3, [f"{path}#page={page}" for page in (3, 1, 2)], temperature=0).texts == [
        ANSWERS[index] for index in (2, 0, 1)
    ]
    with pytest.warns(UserWarning, match="only the first is read. Add #page=2"):
        open_image(path)
    with pytest.warns(UserWarning, match=r"only the first is read\.$"):
        assert demo(QUESTION, path.read_bytes(), temperature=0).texts == ANSWERS[:1]
    for page in 0, 4:
        with pytest.raises(ValueError, match=f"has no page {page}: it has 3"):
            open_image(f"{path}#page={page}")
    with ThreadPoolExecutor(4) as threads:
        assert len({each.tobytes() for each in threads.map(open_image, [f"{path}#page=2"] * 20)}) == 1


@pytest.mark.parametrize(
    ("size", "keys", "max_tiles", "pixels", "tiles"),
    [
        ((612, 792), b"", None, (87, 112), 4),
        ((612, 792), b"", 1, (44, 56), 1),
        ((612, 792), b"/Rotate 90", 2, (73, 56), 2),
        ((10, 40), b"", None, (56, 224), 4),
        ((14400, 14400), b"", None, (112, 112), 4),
    ],
)
def test_a_pdf_is_drawn_at_the_size_that_the_tiles_hold(load, monkeypatch, size, keys, max_tiles, pixels, tiles):
    drawn, real = [], pages.pdf_page
    monkeypatch.setattr("mllama_gguf.processing.images.pdf_page", lambda *args: drawn.append(real(*args)) or drawn[0])
    tiled = load(max_tiles=max_tiles).processor.prompter.tiled(drawn_pdf(*size, page_keys=keys))
    assert (drawn[0].size, len(tiled.tiles)) == (pixels, tiles)


@pytest.mark.parametrize("before", [b"\xef\xbb\xbf\r\n", b"\0\x05\x16\x07\xff" * 200], ids=["text", "binary"])
def test_a_pdfs_colours_and_a_mark_after_other_bytes(before):
    with open_upright(before + drawn_pdf(200, 200), [(50, 50)]) as page:
        assert [page.whole().getpixel(at) for at in ((5, 45), (45, 5))] == [(255, 0, 0), (255, 255, 255)]


def test_a_tiffs_previews_are_not_pages(recwarn):
    with TiffImagePlugin.AppendingTiffWriter(data := io.BytesIO()) as file:
        for colour, kind in ("grey", 1), ("red", 0), ("grey", 1):
            Image.new("RGB", (8, 8), colour).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert open_image(data.getvalue()).getpixel((0, 0)) == (255, 0, 0)
    assert not recwarn


def test_a_file_that_is_named_like_a_page(tmp_path):
    (path := tmp_path / "a.png#page=2").write_bytes(scene("red circle"))
    assert open_image(path).size == (56, 56)


def test_what_cannot_be_read(tmp_path, monkeypatch):
    for data, message in (LOCKED, "is a locked PDF"), (drawn_pdf(9, 9)[:40], "is a damaged PDF"):
        with pytest.raises(ValueError, match=message):
            open_image(data)
    monkeypatch.setattr(pages, "MAX_PAGES", 2)
    for name in "long.pdf", "long.tif":
        with pytest.raises(ValueError, match="more than the limit of 2 pages"):
            open_image(write_document(tmp_path / name))
    monkeypatch.setattr(pages, "can_read_pdfs", lambda: False)
    with pytest.raises(ValueError, match=r"mllama-gguf\[pdf\]"):
        open_image(tmp_path / "long.pdf")


def test_an_image_may_hold_a_pdfs_mark():
    Image.new("RGB", (8, 8)).save(data := io.BytesIO(), "JPEG", comment=b"%PDF-1.4")
    assert open_image(data.getvalue()).size == (8, 8)


@pytest.mark.parametrize(("share", "whole"), [(1 / 2, 1), (2 / 3, 2), (5 / 6, 2)])
def test_the_pages_before_a_cut_are_read(tmp_path, share, whole):
    data = (path := write_document(tmp_path / "scan.tif")).read_bytes()
    want = open_image(f"{path}#page={whole}").tobytes()
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.warns(UserWarning, match=f"cannot be read after page {whole}"):
        assert open_image(f"{path}#page={whole}").tobytes() == want


@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [((204, 98), 1, (204, 204)), ((204, 98), 6, (204, 204)), ((300, 300), 1, (204, 98)), ((0, 98), 1, (204, 98))],
)
def test_a_faxs_pixels_are_made_square(dpi, orientation, size):
    Image.new("1", (204, 98)).save(data := io.BytesIO(), "TIFF", dpi=dpi, tiffinfo={274: orientation})
    assert open_image(data.getvalue()).size == size
