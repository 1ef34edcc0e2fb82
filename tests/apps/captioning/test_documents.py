"""Every page of PDFs and TIFFs, in order, and resumed by page."""

import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from mllama_gguf.apps.captioning.prompts import PRESETS
from mllama_gguf.processing import pages, pdf
from support.documents import ANSWERS, LOCKED, drawn_pdf, write_document, zeroed
from support.scenes import QUESTION, scene

each_kind = pytest.mark.parametrize("name", ["scan.pdf", "scan.TIF"])


def texts(folder):
    return {path.name: path.read_text().strip() for path in sorted(folder.glob("*.txt"))}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@each_kind
def test_a_single_file(caption, folder, tmp_path, name):
    path = write_document(folder / name)
    assert "3 captioned" in caption("--report", tmp_path / "report.html", images=path)
    assert texts(folder) == {f"scan.page-000{page}.txt": text for page, text in enumerate(ANSWERS, start=1)}
    assert (tmp_path / "report.html").read_text().count("<img") == 3
    (folder / "scan.page-0002.txt").unlink()
    assert "1 captioned, 2 had a caption" in caption(images=path)
    assert list(texts(folder).values()) == ANSWERS
    assert "1 captioned" in caption(images=folder / "a.png")
    assert "does not end in" in caption(images=folder / "a.txt", status=1)
    assert "There is no file or folder" in caption(images=folder / "absent.pdf", status=1)


def test_a_kill_costs_no_page_and_the_order_holds(caption, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for name in "a.pdf", "b.tiff":
        write_document(scans / name)
    flags = "--jsonl", (out := tmp_path / "out.jsonl"), "--batch-size", 1
    dying = (
        "import os, sys; from mllama_gguf.apps.captioning import JsonLines; from mllama_gguf.apps.cli import main;"
        "write = JsonLines.write;"
        "JsonLines.write = lambda self, each: os._exit(9) if each.name == 'b.tiff#page=3' else write(self, each);"
        "main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", dying, "caption", "demo", scans, "--prompt", QUESTION, *flags]
    assert subprocess.run(list(map(str, command)), capture_output=True).returncode == 9
    first, _, *rest = out.read_text().splitlines(keepends=True)  # As if the second page had failed.
    out.write_text("".join([first, *rest, '{"file_name": "gone.png", "text": "Mine."}\n']))

    assert "2 captioned, 4 had a caption" in caption(*flags, images=scans)
    for name in "a.pdf", "b.tiff":
        own = [(line["page"], line["text"], line["version"]) for line in lines(out) if line["file_name"] == name]
        assert own == [(page, text, 2) for page, text in enumerate(ANSWERS, start=1)]
    assert len(lines(out)) == 7
    caption(*flags, "--overwrite", images=scans)
    assert [line.get("page") for line in lines(out)] == [None, 1, 2, 3, 1, 2, 3]


def test_the_first_releases_caption_of_a_tiff_is_its_first_page(caption, tmp_path):
    path, out = write_document(tmp_path / "scan.tif"), tmp_path / "out.jsonl"
    (tmp_path / "scan.txt").write_text("Old.\n")
    out.write_text('{"file_name": "scan.tif", "text": "Old.", "finish_reason": "stop", "version": 1}\n')
    for flags in (), ("--jsonl", out):
        assert "2 captioned, 1 had a caption" in caption(*flags, images=path)
    assert texts(tmp_path) == {"scan.txt": "Old.", "scan.page-0002.txt": ANSWERS[1], "scan.page-0003.txt": ANSWERS[2]}
    assert [line["text"] for line in lines(out)] == ["Old.", *ANSWERS[1:]]
    caption("--jsonl", out, "--overwrite", images=path)
    assert [(line["page"], line["text"]) for line in lines(out)] == list(enumerate(ANSWERS, start=1))


def test_bad_documents_are_listed_and_skipped(caption, folder, monkeypatch):
    monkeypatch.setattr(pages, "MAX_PAGES", 2)
    (folder / "locked.pdf").write_bytes(LOCKED)
    (folder / "damaged.pdf").write_bytes(b"%PDF-1.7\nnothing")
    write_document(folder / "long.pdf")
    write_document(folder / "a.pdf", ["blue circle"])  # It does not clash with a.png.
    write_document(folder / "twin.pdf", ["blue circle"])
    (folder / "twin.page-0001.png").write_bytes(scene("red square"))
    printed = caption(status=1)
    for line in "locked.pdf: It is a locked", "damaged.pdf: It is a damaged", "long.pdf: It has more than the limit":
        assert f"Skipped {line}" in printed
    assert "Skipped twin.pdf#page=1: It would share twin.page-0001.txt" in printed
    assert "4 captioned, 0 had a caption, 5 skipped" in printed
    assert (texts(folder)["a.txt"], texts(folder)["a.page-0001.txt"]) == ("A red circle.", "A blue circle.")


def test_without_the_extra_pdfs_are_left_out(caption, folder, monkeypatch):
    monkeypatch.setattr(pdf, "can_read_pdfs", lambda: False)
    path = write_document(folder / "scan.pdf")
    assert 'not read: scan.pdf. For PDFs, pip install "mllama-gguf[pdf]"' in caption()
    assert "mllama-gguf[pdf]" in caption(images=path, status=1)


def test_a_tiff_that_is_cut_keeps_its_first_page_and_lists_the_rest(caption, tmp_path):
    data = (path := write_document(tmp_path / "scan.tif", compression="tiff_lzw")).read_bytes()
    path.write_bytes(data[: len(data) // 2])
    for counts in "1 captioned, 0 had a caption, 1 skipped", "0 captioned, 1 had a caption, 1 skipped":
        printed = caption(images=path, status=1)
        assert "Skipped scan.tif#page=2: The file is damaged or cut short, and cannot be read after page 1" in printed
        assert counts in printed
    assert texts(tmp_path) == {"scan.txt": ANSWERS[0]}


@each_kind
def test_a_damaged_page_is_listed_and_the_next_is_read(caption, tmp_path, name):
    data = (path := write_document(tmp_path / name)).read_bytes()
    if name == "scan.pdf":
        path.write_bytes(zeroed(data, data.index(b"\xff\xd8\xff", data.index(b"\xff\xd9"))))
    else:
        plain, unknown = (struct.pack("<HHII", 259, 3, 1, compression) for compression in (1, 999))
        path.write_bytes(data.replace(plain, unknown, 2).replace(unknown, plain, 1))
    for _ in range(2):
        assert f"Skipped {name}#page=2: It " in caption(images=path, status=1)
    assert texts(tmp_path) == {"scan.page-0001.txt": ANSWERS[0], "scan.page-0003.txt": ANSWERS[2]}


def test_no_file_ends_a_run(caption, folder, monkeypatch):
    def fail(*_):
        raise ZeroDivisionError("division by zero")

    (folder / "0.pdf").write_bytes(drawn_pdf(100, 100, page_keys=b"/CropBox [100 0 200 100]"))
    assert "4 captioned, 0 had a caption, 0 skipped" in caption()
    for step in "images.pdf_page", "pdf.count_pdf_pages":
        monkeypatch.setattr(f"mllama_gguf.processing.{step}", fail)
        printed = caption("--overwrite", status=1)
        assert "It cannot be read: ZeroDivisionError" in printed
        assert "3 captioned, 0 had a caption, 1 skipped" in printed


@each_kind
def test_one_page(caption, tmp_path, name):
    path = write_document(tmp_path / name)
    assert "1 captioned, 0 had a caption" in caption(images=f"{path}#page=2")
    assert texts(tmp_path) == {"scan.page-0002.txt": ANSWERS[1]}
    assert "are gone" not in caption("--overwrite", images=f"{path}#page=1")
    assert "has no page 4: it has 3" in caption(images=f"{path}#page=4", status=1)


def test_a_file_named_alone_does_not_take_a_pages_caption(caption, tmp_path):
    caption(images=(path := write_document(tmp_path / "scan.pdf")))
    (image := tmp_path / "scan.page-0001.png").write_bytes(scene("yellow square"))
    for named, other in (image, "scan.pdf#page=1"), (f"{path}#page=1", image.name):
        for flags in [], ["--overwrite"], ["--append"]:
            assert f"It would share scan.page-0001.txt with {other}" in caption(*flags, images=named, status=1)
    assert list(texts(tmp_path).values()) == ANSWERS


def test_names_collide_in_any_case_on_a_disk_that_ignores_it(caption, folder, monkeypatch):
    monkeypatch.setattr(Path, "samefile", lambda one, other: str(one).lower() == str(other).lower())
    (folder / "A.webp").write_bytes(scene("yellow square"))
    for images in folder, folder / "a.png":
        assert "a.png: It would share a.txt with A.webp" in caption("--overwrite", images=images, status=1)


def test_pages_that_are_put_in_order_stay_whole_without_a_final_newline(caption, tmp_path):
    path, flags = write_document(tmp_path / "scan.tif"), ("--jsonl", out := tmp_path / "out.jsonl")
    caption(*flags, images=path)
    first, second, third = (whole := out.read_bytes()).splitlines()
    for edited in [first, third], [third, second, first]:
        out.write_bytes(b"\n".join(edited))
        caption(*flags, images=path)
        assert out.read_bytes() == whole


def test_ocr_may_fill_the_context_and_a_page_that_is_still_cut_fails(caption, tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "ocr", QUESTION)
    path, flags = write_document(tmp_path / "scan.tif", ["red circle"]), ("--preset", "ocr")
    printed = caption(*flags, "--max-new-tokens", 2, images=path, prompt=None, status=1)
    assert "Skipped scan.tif: Its text was cut off after 2 tokens. Raise --max-new-tokens" in printed
    endless = "--logit-bias", '{"0": 100}', "--max-length", 600
    printed = caption(*flags, *endless, images=path, prompt=None, status=1)
    assert 512 < int(re.search(r"cut off after (\d+) tokens. Raise --max-length", printed)[1]) < 600
    assert not texts(tmp_path)
    caption(*flags, images=path, prompt=None)
    assert texts(tmp_path) == {"scan.txt": ANSWERS[0]}


@each_kind
@pytest.mark.parametrize("as_lines", [False, True])
def test_overwriting_names_the_pages_that_are_gone(caption, tmp_path, monkeypatch, name, as_lines):
    monkeypatch.setattr("mllama_gguf.apps.captioning.run.warn_of_loss", (warned := []).append)
    flags = ["--overwrite", *["--jsonl", tmp_path / "out.jsonl"] * as_lines]
    caption(*flags, images=write_document(tmp_path / name))
    caption(*flags, images=write_document(tmp_path / name, ["red circle"]))
    (warning,) = warned
    assert [f"{name}#page={page}" in warning for page in (1, 2, 3, 4)] == [False, True, True, False]
