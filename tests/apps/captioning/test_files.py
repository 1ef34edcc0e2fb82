"""`mllama-gguf caption` on one machine."""

import errno
import importlib.util
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from unittest import mock

import pytest

from mllama_gguf.apps.captioning import JsonLines
from mllama_gguf.apps.captioning.prompts import PRESETS, Template
from support import tiny
from support.scenes import scene
from support.system import WINDOWS, needs_links, posix_only

WANT = {"a": "A red circle.", "b.v2": "A blue square.", "deep/er/ç d": "A green triangle."}


def captions(folder, extension=".txt"):
    found = (path for path in folder.rglob(f"*{extension}") if path.is_file())
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path.read_text("utf-8").removesuffix("\n")
        for path in found
    }


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_it_resumes_and_overwrites_only_when_asked(folder, caption):
    (folder / "a.txt").write_text("Mine")
    assert "2 captioned, 1 had a caption, 0 skipped." in caption("--batch-size", 1)
    assert captions(folder) == WANT | {"a": "Mine"}
    assert "0 captioned, 3 had" in caption(source="absent.gguf")  # No model is needed.
    caption("--overwrite", "--prefix", "ohwx,")
    assert captions(folder) == {name: f"ohwx, {text}" for name, text in WANT.items()}


def test_another_folder_and_extension(folder, caption, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()  # It is no model.
    caption("--out", tmp_path / "out", "--extension", "caption")
    assert captions(tmp_path / "out", ".caption") == WANT
    assert not captions(folder)


@needs_links
def test_links_are_followed(folder, caption, tmp_path):
    (folder / "loop").symlink_to(folder)
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "e.png").write_bytes(scene("yellow circle"))
    (folder / "linked").symlink_to(tmp_path / "more")
    caption("--out", tmp_path / "out", "--extension", "caption")
    assert captions(tmp_path / "out", ".caption") == WANT | {"linked/e": "A yellow circle."}
    assert not captions(folder)


def test_bad_images_and_clashes_are_listed_and_skipped(folder, caption, tmp_path):
    (folder / "a.webp").write_bytes(scene("blue circle"))
    (folder / "cut.png").write_bytes(scene("blue circle")[:100])
    printed = caption(status=1)
    assert captions(folder) == {name: WANT[name] for name in list(WANT)[1:]}
    for line in (
        "a.png: It would share a.txt with a.webp",
        "a.webp: It would",
        "cut.png: It cannot be read",
    ):
        assert printed.count(f"Skipped {line}") == 1
    assert "4 captioned, 0 had a caption, 1 skipped" in caption("--jsonl", tmp_path / "all.jsonl", status=1)


@posix_only
def test_a_broken_link_and_a_pipe_are_listed_and_skipped(folder, caption):
    (folder / "gone.png").symlink_to("absent")
    os.mkfifo(folder / "pipe.png")
    printed = caption(status=1)
    assert captions(folder) == WANT
    assert printed.count("Skipped gone.png: No such") == printed.count("Skipped pipe.png: It is not") == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=["stop", "full"])
def test_a_failed_write_leaves_whole_files(folder, caption, error):
    before = set(folder.rglob("*"))
    with mock.patch("os.fsync", side_effect=[None, error]):
        caption(status=1 if isinstance(error, OSError) else 130)
    assert set(folder.rglob("*")) - before == {folder / "a.txt"}
    caption()
    assert captions(folder) == WANT


def test_json_lines(folder, caption, tmp_path):
    path, odd = tmp_path / "new" / "metadata.jsonl", "\xff.png" if WINDOWS else os.fsdecode(b"\xff.png")
    (folder / odd).write_bytes(scene("red circle"))
    caption("--jsonl", path)
    whole, records = path.read_bytes(), lines(path)
    assert [record["file_name"] for record in records] == ["a.png", "b.v2.JPG", odd, "deep/er/ç d.png"]
    assert records[0] == {"file_name": "a.png", "text": "A red circle.", "finish_reason": "stop", "version": 1}

    for cut in 1, 20, len(whole) - 3:  # As a kill would leave it.
        path.write_bytes(whole[:-cut])
        caption("--jsonl", path)
        assert path.read_bytes() == whole

    path.write_text('{"file_name": "a.png", "text": "Mine", "stars": 5}\n{"file_name": "other.png", "text": "Kept"}')
    assert "4 cut off" in caption("--jsonl", path, "--overwrite", "--max-new-tokens", 2)
    assert [record["text"] for record in lines(path)] == ["Kept", "A red", "A blue", "A red", "A green"]
    assert lines(path)[1]["stars"] == 5


def test_lines_that_it_was_not_asked_to_replace_stay(caption, tmp_path):
    (path := tmp_path / "mine.jsonl").write_text(
        "".join(json.dumps({"file_name": name, "text": text}) + "\n" for name in ("a.png", "x.png") for text in "12")
    )
    path.chmod(0o600)
    caption("--jsonl", path)
    assert [record["text"] for record in lines(path)][:4] == ["1", "2", "1", "2"]
    caption("--jsonl", path, "--overwrite")
    assert [record["text"] for record in lines(path)] == ["1", "2", *WANT.values()]
    assert path.stat().st_mode & 0o777 == (0o666 if WINDOWS else 0o600)


def test_a_file_that_is_not_ours_or_is_in_use_is_left_alone(caption, tmp_path):
    (path := tmp_path / "notes").write_text(notes := '{"file_name": "a.png", "caption": "Mine"}')
    assert "Line 1" in caption("--jsonl", path, status=1)
    assert "not a report" in caption("--report", path, "--overwrite", status=1)
    assert path.read_text() == notes
    held = JsonLines(tmp_path / "busy.jsonl")
    assert "Another run" in caption("--jsonl", tmp_path / "busy.jsonl", status=1)
    held.close()


@pytest.mark.parametrize("as_on_windows", sorted({WINDOWS, True}))
def test_a_killed_run_frees_its_lock_and_others_can_read_meanwhile(caption, tmp_path, monkeypatch, as_on_windows):
    monkeypatch.setattr("mllama_gguf.apps.captioning.json_lines._WINDOWS", as_on_windows)
    (path := tmp_path / "busy.jsonl").write_text('{"file_name": "a.png", "text": "Mine"}\n')
    program = (
        "import pathlib, sys; from mllama_gguf.apps.captioning import JsonLines, json_lines\n"
        f"json_lines._WINDOWS = {as_on_windows}\n"
        "held = JsonLines(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline()
        assert "Another run" in caption("--jsonl", path, status=1)
        assert len(lines(path)) == 1
        run.kill()
    assert "2 captioned, 1 had a caption" in caption("--jsonl", path)
    assert "3 captioned" in caption("--jsonl", path, "--overwrite")
    assert not list(tmp_path.glob(".*.lock"))


def test_variables_are_filled_once(folder):
    (folder / "a.txt").write_text("\ufeff{name}, <|image|>\n", "utf-8")
    with pytest.warns(UserWarning, match="stays as it is"):
        template = Template('{name}|{filename}|{folder}|{tags}|{other}|{"a": 1}')
    assert template.filled(folder / "a.png") == 'a|a.png|set|{name}, <|image|>|{other}|{"a": 1}'


@pytest.mark.filterwarnings("ignore:There is no file")
def test_it_asks_what_the_pipeline_would(folder, caption, load):
    (folder / "a.txt").write_text("cat, <|eot_id|>")
    (folder / "b.v2.txt").write_text("x " * 400)
    flags = "--kernels", "torch", "--max-length", 300, "--max-new-tokens", 8, "--extension"
    assert "b.v2.JPG: The prompt has" in caption(*flags, "own", source=tiny.F16, prompt="{name}: {tags}", status=1)
    caption(*flags, "tags", "--preset", "tags", source=tiny.F16, prompt=None)
    own, tags = (
        load(kernels="torch")(text, folder / "a.png", temperature=0, max_new_tokens=8).texts[0]
        for text in ("a: cat, <|eot_id|>", PRESETS["tags"])
    )
    assert (folder / "a.own").read_bytes().decode() == f"{own.strip()}\n"
    assert captions(folder, ".tags")["a"] == " ".join(tags.split())


def test_a_seed_samples_each_image_the_same_in_any_batch(caption, tmp_path):
    def sampled(name, *flags):
        caption(
            "--jsonl",
            tmp_path / name,
            "--temperature",
            1,
            "--max-new-tokens",
            8,
            "--kernels",
            "torch",
            *flags,
            source=tiny.F16,
        )
        return lines(tmp_path / name)

    assert sampled("a", "--seed", 1) == sampled("b", "--seed", 1, "--batch-size", 1) != sampled("c", "--seed", 2)


def test_the_report_shows_everything_as_text(folder, caption, tmp_path):
    hostile, page = "<script>alert(1)</script> & more", tmp_path / "report.html"
    (folder / "a.txt").write_text(hostile)
    (folder / (name := "&lt;b&gt;.png" if WINDOWS else "<img src=x>.png")).write_text("junk")
    for _ in range(2):
        caption("--report", page, status=1)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(page.read_text("utf-8"))
    assert {hostile, name, "A green triangle.", "deep/er/ç d.png"} <= set(texts)
    assert [attributes["src"][:15] for tag, attributes in tags if tag in ("img", "script")] == ["data:image/jpeg"] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset", "ocr"], "not both"),
        (["--prompt", "{tags}", "--overwrite"], "both the tags and the captions"),
        (["--extension", ".png", "--overwrite"], "cannot end in .png"),
        (["--out", __file__], "Cannot write under"),
        (["--report", f"{__file__}/report.html"], "Cannot write under"),
        (["--prefix", "ohwx", "--json-schema", "{}"], "would break the JSON"),
        (["--workers", 2], "needs --ray"),
        (["--ray", "local"], "HOST:PORT" if importlib.util.find_spec("ray") else "`ray` extra"),
        (["--top-p", 7], "top_p"),
        (["--json-schema", '{"type": "colour"}'], "colour"),
        (["--max-length", 5], "max_length=5"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(folder, caption, flags, message):
    before = set(folder.rglob("*"))
    (line,) = caption(*flags, status=1).splitlines()
    assert message in line
    assert set(folder.rglob("*")) == before
