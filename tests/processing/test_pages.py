"""Pages of PDFs and TIFFs as images."""

import io
import os
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pypdfium2
import pytest
from PIL import Image, TiffImagePlugin

from mllama_gguf.errors import InputError
from mllama_gguf.processing import pages, pdf
from mllama_gguf.processing.image_files import decode
from mllama_gguf.processing.images import open_upright
from support import noise
from support.documents import (
    ANSWERS,
    LOCKED,
    SHAPES,
    drawn_pdf,
    open_image,
    pdf_stream,
    with_xref,
    write_document,
    zeroed,
)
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
    drawn, real = [], pdf.pdf_page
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
    monkeypatch.setattr(pdf, "can_read_pdfs", lambda: False)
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
    assert open_image(f"{path}#page={whole}").tobytes() == want
    with pytest.raises(ValueError, match=f"truncated|cannot be read after page {whole}"):
        open_image(f"{path}#page={whole + 1}")


@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [((204, 98), 1, (204, 204)), ((204, 98), 6, (204, 204)), ((300, 300), 1, (204, 98)), ((0, 98), 1, (204, 98))],
)
def test_a_faxs_pixels_are_made_square(dpi, orientation, size):
    Image.new("1", (204, 98)).save(data := io.BytesIO(), "TIFF", dpi=dpi, tiffinfo={274: orientation})
    assert open_image(data.getvalue()).size == size


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
@pytest.mark.parametrize("mode", ["RGB", "I;16B"])
def test_a_tiffs_pages_are_those_that_pillow_seeks(tmp_path, mode, options):
    first, *rest = (noise((9, 4 + seed), seed).convert("L").convert(mode) for seed in range(3))
    options = options if mode == "RGB" else {}  # Pillow writes only plain files with the high byte first.
    first.save(path := tmp_path / "scan.tif", save_all=True, append_images=rest, **options)
    with Image.open(path) as want, path.open("rb") as file:
        assert pages.tiff_frames(Image.open(file), file, "scan") == [0, 1, 2]
        for frame in 2, 0, 1:
            want.seek(frame)
            for source in file, io.BytesIO(path.read_bytes()):
                assert np.array_equal(decode(source, "scan", frame + 1), want)


def settled(path):
    os.utime(path, (1e9, 1e9))
    return path


@pytest.mark.parametrize("suffix", [".pdf", ".tif"])
def test_ten_times_the_pages_take_ten_times_the_reads(tmp_path, monkeypatch, suffix):
    class Counted(io.BufferedReader):
        def seek(self, *place):
            seeks[-1] += 1
            return super().seek(*place)

    dot, seeks = Image.new("L", (4, 4)), []
    for count in 10, 100:
        dot.save(tmp_path / f"{count}{suffix}", save_all=True, append_images=[dot] * (count - 1))
    monkeypatch.setattr(Path, "open", lambda path, _: Counted(io.FileIO(path)))
    for count in 10, 100:
        path = settled(tmp_path / f"{count}{suffix}")
        seeks.append(0)
        for page in range(1, count + 1):
            with open_upright(f"{path}#page={page}", [(4, 4)]):
                pass
    assert 5 * seeks[0] < seeks[1] < 12 * seeks[0]


@pytest.mark.parametrize("name", ["scan.pdf", "scan.tif"])
def test_a_document_that_was_read_may_be_rewritten_or_deleted(tmp_path, name):
    path = tmp_path / name
    for shapes in SHAPES, SHAPES[:0:-1], SHAPES[:2]:
        settled(write_document(path, shapes))
        want = open_image(write_document(tmp_path / f"one{path.suffix}", shapes[1:2]))
        for _ in range(2):
            assert open_image(f"{path}#page=2").tobytes() == want.tobytes()
    assert str(path) not in [each.path for each in psutil.Process().open_files()]
    path.unlink()


def test_a_pdf_is_opened_again_before_it_fills_the_memory(tmp_path, monkeypatch):
    path, parsed, parse = settled(write_document(tmp_path / "scan.pdf")), [], pdf._parse
    monkeypatch.setattr(pdf, "_MAX_KEPT_BYTES", 100)
    monkeypatch.setattr(pdf, "_parse", lambda file: parsed.append(file) or parse(file))
    for page in 1, 2, 3:
        open_image(f"{path}#page={page}")
    assert len(parsed) == 3


def test_every_call_that_leaves_out_pages_says_so(tmp_path):
    path = write_document(tmp_path / "scan.tif")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            open_image(path)
    assert ["only the first is read" in str(each.message) for each in caught] == [True, True]


def test_a_crop_box_that_misses_the_page_is_ignored():
    missed = drawn_pdf(200, 100, page_keys=b"/CropBox [200 0 300 100]")
    assert open_image(missed).tobytes() == open_image(drawn_pdf(200, 100)).tobytes()


def scanned_pdf(data, filters):
    keys = b"/Subtype /Image /Width 64 /Height 64 /ColorSpace /DeviceRGB /BitsPerComponent 8 /Filter [%s]" % filters
    resources = b"/Resources << /XObject << /Scan 5 0 R >> >>"
    return drawn_pdf(64, 64, b"64 0 0 64 0 0 cm /Scan Do", resources, more=[pdf_stream(data, keys)])


@pytest.mark.parametrize("filters", [b"/DCTDecode", b"/FlateDecode", b"/FlateDecode /DCTDecode", b"/JPXDecode"])
def test_a_pdfs_damaged_image_is_an_error(filters):
    scan, file = noise((64, 64)), io.BytesIO()
    scan.save(file, "JPEG2000" if b"JPX" in filters else "JPEG")
    data = scan.tobytes() if filters == b"/FlateDecode" else file.getvalue()
    want = scan if filters == b"/FlateDecode" else Image.open(file)
    data = zlib.compress(data) if b"Flate" in filters else data
    with open_upright(scanned_pdf(data, filters), [(64, 64)]) as page:
        assert np.array_equal(page.whole(), want)
    middle = len(data) // 2
    for damaged in [zeroed(data, 0)] + [zeroed(data, middle), data[:middle]] * (b"JPX" not in filters):
        with pytest.raises(ValueError, match="has a damaged image on page 1"):
            open_image(scanned_pdf(damaged, filters))


def test_whichever_sector_a_scan_loses_each_page_is_right_or_an_error(tmp_path, capfd):
    first, *rest = (noise((64, 64), seed) for seed in range(3))
    first.save(path := tmp_path / "scan.pdf", save_all=True, append_images=rest)

    def read(page):
        with suppress(InputError), open_upright(f"{path}#page={page}", [(64, 64)]) as image:
            return zlib.crc32(image.whole().tobytes())

    data, want = path.read_bytes(), {page: read(page) for page in (1, 2, 3)}
    assert None not in want.values()
    for start in range(0, len(data) - 512, 512):
        path.write_bytes(zeroed(data, start))
        settled(path)
        for page in 1, 1, 2, 3:
            assert read(page) in (want[page], None), (start, page)
    assert not capfd.readouterr().err
    assert open_image(drawn_pdf(9, 9, b"")).getextrema() == ((255, 255),) * 3


def test_a_lost_image_is_an_error_beside_other_content_and_a_blank_page_is_none():
    keys = b"/Subtype /Image /Width 2000 /Height 2000 /ColorSpace /DeviceGray /BitsPerComponent 8"
    resources, size = b"/Resources << /XObject << /Scan 5 0 R >> >>", 2000 * 2000
    for image in (
        pdf_stream(zlib.compress(b"\xff" * size), keys + b" /Filter /FlateDecode"),
        pdf_stream(bytes(size), keys),
    ):
        blank = drawn_pdf(64, 64, b"q Q" + b" " * 600, resources, more=[image])
        assert open_image(with_xref(blank)).getextrema() == ((255, 255),) * 3
        data = drawn_pdf(64, 64, b" " * 600 + b"0 0 1 1 re f 64 0 0 64 0 0 cm /Scan Do", resources, more=[image])
        data = with_xref(data)
        assert open_image(data).size
        with pytest.raises(ValueError, match="damaged"):
            open_image(zeroed(data, data.index(b"5 0 obj")))


def test_a_pdfs_image_is_whole_without_its_checksum_or_last_block():
    pixels, packer = noise((64, 64)).tobytes(), zlib.compressobj()
    for data in (
        (bare := zlib.compress(pixels)[:-4]),
        bare + bytes(4),
        packer.compress(pixels) + packer.flush(zlib.Z_SYNC_FLUSH),
    ):
        with open_upright(scanned_pdf(data, b"/FlateDecode"), [(64, 64)]) as page:
            assert page.whole().tobytes() == pixels


FIELD, LOOK = b"/FT /Tx /T (name) /V (Ada) /DA (/Helv 18 Tf 0 g)", b"/AP << /N 6 0 R >>"


@pytest.mark.parametrize("widget", [FIELD + LOOK, FIELD, b"/Parent 7 0 R" + LOOK], ids=["drawn", "typed", "kid"])
def test_a_forms_page_keeps_its_values_in_a_new_pdf(tmp_path, widget):
    more = [
        b"<< /Type /Annot /Subtype /Widget /Rect [110 50 190 90] /F 4 %s >>" % widget,
        pdf_stream(b"10 10 40 20 re f", b"/Subtype /Form /BBox [0 0 80 40]"),
        b"<< %s /Kids [5 0 R] >>" % FIELD,
    ]
    fields = b"/AcroForm << /Fields [%d 0 R] >>" % (7 if b"Parent" in widget else 5)
    form = drawn_pdf(200, 100, page_keys=b"/Annots [5 0 R]", root=fields, more=more)
    with pypdfium2.PdfDocument(form) as source, pypdfium2.PdfDocument.new() as copy:
        copy.import_pages(source)
        copy.save(path := tmp_path / "copy.pdf")
    assert b"AcroForm" not in settled(path).read_bytes()
    blank, filled, *copied = (open_image(each).tobytes() for each in (drawn_pdf(200, 100), form, path, path))
    assert filled != blank
    assert [each == filled for each in copied] == [True, True]


def test_an_xfa_forms_stand_in_is_not_taken_for_its_page():
    form = drawn_pdf(9, 9, root=b"/NeedsRendering true /AcroForm << /Fields [] /XFA [] >>")
    with pytest.raises(ValueError, match="is an XFA form"):
        open_image(form)
