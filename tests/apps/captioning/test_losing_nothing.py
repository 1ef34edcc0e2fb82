"""No caption is lost, taken for another image's, or left out in silence."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from mllama_gguf.apps.captioning import Captioner, JsonLines
from mllama_gguf.loaders import atomic
from support import tiny
from support.scenes import scene
from support.system import needs_links, posix_only

MINE = ['{"file_name": "a.png", "text": "Mine"}', '{"file_name": "x.png", "text": "Mine too"}']


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("flag", ["--jsonl", "--out"])
def test_another_folders_images_of_the_same_names(folder, caption, tmp_path, flag):
    out = tmp_path / "all" / "captions"
    caption(flag, out)
    before = visible(out.parent)

    def elsewhere(name, *flags, **options):
        return caption(flag, out, *flags, images=tmp_path / name, **options)

    shutil.copytree(folder, tmp_path / "moved")
    assert elsewhere("moved") == "0 captioned, 3 had a caption, 0 skipped.\n"
    (tmp_path / "dogs").mkdir()
    (tmp_path / "dogs" / "a.png").write_bytes(scene("yellow square"))
    for flags in [], ["--overwrite"]:
        assert f"holds the caption of another image, from {folder}" in elsewhere("dogs", *flags, status=1)
    assert visible(out.parent) == before

    (folder / "a.png").write_bytes(scene("yellow square"))
    (folder / "b.v2.JPG").write_bytes(scene("yellow square"))
    for _ in range(2):
        assert "only --overwrite replaces those: a.png, b.v2.JPG." in caption(flag, out)

    next(out.parent.rglob(".*.images")).unlink()  # As the first release leaves it.
    for _ in range(2):
        printed = caption(flag, out)
        assert "do not record their images" in printed
        assert "0 captioned, 3 had a caption" in printed
    assert "warning" not in caption(flag, out, "--overwrite")


def test_json_that_was_cut_off_is_a_failure_and_is_done_again(folder, caption):
    flags = "--json-schema", '{"const": {"shape": "round"}}'
    assert caption(*flags, "--max-new-tokens", 5, status=1, source=tiny.F16).count("Its JSON was cut off") == 3
    assert not list(folder.rglob("*.txt"))
    assert "3 captioned" in caption(*flags, source=tiny.F16)
    assert json.loads((folder / "a.txt").read_bytes()) == {"shape": "round"}


def test_a_caption_is_not_cut_off_by_a_limit_that_nobody_set(folder, caption):
    printed = caption("--logit-bias", '{"0": 100}', images=folder / "a.png", status=1)
    assert "Skipped a.png: Its text was cut off after 512 tokens. Raise --max-new-tokens" in printed
    assert not (folder / "a.txt").exists()


def test_every_image_without_its_tags_is_named(folder, caption):
    (folder / "a.txt").write_text("tags")
    printed = caption("--extension", "caption", "--max-new-tokens", 1, prompt="{tags}")
    assert [f"{name}.txt, so its image gets an empty" in printed for name in ("a", "b.v2", "ç d")] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("flags", [[], ["--append"]])
def test_what_a_kill_left_is_removed_even_where_all_is_done(folder, caption, flags):
    for _ in range(2):
        for directory in folder, folder / "deep" / "er":
            (directory / ".writing-0123abcd").mkdir()
            (directory / ".writing-0123abcd" / "draft").touch()
            (directory / ".writing-0123abcd.lock").touch()
        caption(*flags, "--dry-run")
        assert len(list(folder.rglob(".writing-*"))) == 4
        caption(*flags)
        assert not list(folder.rglob(".writing-*"))


@posix_only
def test_a_lock_whose_file_was_replaced_meanwhile_is_not_held(tmp_path):
    def after_another_took_it(*args, **options):
        (path,) = tmp_path.iterdir()
        path.unlink()
        path.touch()
        return lock(*args, **options)

    lock = atomic.lock_descriptor
    with mock.patch.object(atomic, "lock_descriptor", after_another_took_it):
        with atomic.lock_beside(tmp_path / "a") as held:
            assert not held
        atomic.sweep(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_files_that_are_left_out_are_reported(folder, caption):
    (folder / "deep/paper.DJVU").touch()
    assert "0 skipped. Left out, as kinds of file that are not read: deep/paper.DJVU." in caption()


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("final", [True, False])
def test_lines_as_editors_save_them(caption, tmp_path, start, end, final):
    (path := tmp_path / "c.jsonl").write_bytes(mine := (start + end.join(MINE) + end * final).encode())
    assert "2 captioned, 1 had a caption" in caption("--jsonl", path)
    assert path.read_bytes().startswith(mine)
    caption("--jsonl", path, "--overwrite")
    assert [json.loads(line)["text"] for line in path.read_bytes().splitlines()][:2] == ["Mine too", "A red circle."]


@pytest.mark.parametrize(
    ("data", "line"),
    [
        ("".join(MINE).encode(), 1),
        ("".join(MINE).encode()[:-3], 1),
        (f'{MINE[0]}\n{{"file_name": "x.png", "text": "A "good" one"}}'.encode(), 2),
        (MINE[0].encode("utf-16"), 1),
        ('{"file_name": "a.png", "text": "Café"}'.encode("cp1252"), 1),
    ],
)
def test_lines_that_cannot_be_read_are_refused_and_kept(caption, tmp_path, data, line):
    (path := tmp_path / "c.jsonl").write_bytes(data)
    assert f"Line {line} of {path} is not a caption" in caption("--jsonl", path, status=1)
    assert path.read_bytes() == data


def test_a_last_line_that_is_cut_short_is_set_aside(caption, tmp_path):
    for times in 1, 2:
        (path := tmp_path / "c.jsonl").write_bytes(f"{MINE[0]}\n{MINE[1][:-1]}".encode())
        assert f"Line 2 of {path} was cut short, and has been moved to {path}.cut-off" in caption("--jsonl", path)
        assert Path(f"{path}.cut-off").read_text() == f"{MINE[1][:-1]}\n" * times


@pytest.mark.parametrize("in_place", [True, pytest.param(False, marks=posix_only)])
@pytest.mark.parametrize("when", [1, 3])
def test_the_file_may_be_edited_during_a_run(caption, tmp_path, in_place, when):
    (path := tmp_path / "c.jsonl").write_text(MINE[1] + "\n")
    caption("--jsonl", path, "--prefix", "Old")
    write, written = JsonLines.write, []

    def write_and_edit(lines, outcome):
        written.append(write(lines, outcome))
        if len(written) == when:
            saved = path if in_place else tmp_path / "saved"
            saved.write_bytes(path.read_bytes().replace(b"Mine too", b"Mine, and longer"))
            if not in_place:
                saved.replace(path)
        return True

    with mock.patch.object(JsonLines, "write", write_and_edit):
        caption("--jsonl", path, "--overwrite")
    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    assert texts == ["Mine, and longer", "A red circle.", "A blue square.", "A green triangle."]


def test_two_runs_on_one_folder_both_finish(folder, caption):
    def other_run_comes_first(*_):
        with mock.patch("os.fsync"):
            assert "3 captioned" in caption()

    with mock.patch("os.fsync", other_run_comes_first):  # While this one's first draft is open.
        assert "0 skipped" in caption("--batch-size", 3)
    assert (folder / "a.txt").read_text() == "A red circle.\n"
    assert not list(folder.rglob(".writing-*"))


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_read_only_subfolder_is_listed_and_skipped(folder, caption, foreseen):
    """Modes do not bind root, so the system's refusals are played."""
    locked, opening = folder / "deep" / "er", Path.open

    def refusing(path, mode="r", *args, **kwargs):
        if path.parent == locked and "r" not in mode:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return opening(path, mode, *args, **kwargs)

    (folder / "z").mkdir()
    (folder / "z" / "later.png").write_bytes(scene("red circle"))
    with (
        mock.patch.object(Path, "open", refusing),
        mock.patch("os.access", lambda path, _: not foreseen or path != locked),
    ):
        printed = caption("--batch-size", 1, status=1)
    assert "Skipped deep/er/ç d.png" in printed
    assert "3 captioned, 0 had a caption, 1 skipped." in printed


@needs_links
@pytest.mark.parametrize("flag", ["--out", "--jsonl", "--report"])
def test_a_loop_of_links_gives_one_message(caption, tmp_path, flag):
    (loop := tmp_path / "loop").symlink_to("loop")
    assert caption(flag, loop, status=1) == f"mllama-gguf: error: {loop}: {os.strerror(errno.ELOOP)}.\n"


@posix_only
def test_a_full_disk_names_the_file_and_leaves_whole_lines(caption, tmp_path):
    import resource

    (path := tmp_path / "c.jsonl").write_text(mine := json.dumps({"file_name": "x.png", "text": "a" * 10**6}) + "\n")
    before, answer = resource.getrlimit(resource.RLIMIT_FSIZE), Captioner._answer

    def fill_the_disk(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(mine) + 20, before[1]))
        return answer(*args)

    try:
        with mock.patch.object(Captioner, "_answer", fill_the_disk):
            printed = caption("--jsonl", path, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert printed.endswith(f"error: {path}: {os.strerror(errno.EFBIG)}.\n")
    assert path.read_text() == mine
