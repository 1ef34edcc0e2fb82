"""The flags that shape captions for training, adding to tags, and the dry run."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from mllama_gguf.apps.captioning import AppendedFiles, Captioner
from mllama_gguf.apps.captioning.banned_words import BannedWords
from mllama_gguf.apps.captioning.outcome import Outcome
from mllama_gguf.engine.answer import Answer
from mllama_gguf.loaders import Metadata
from mllama_gguf.processing.tokenizer import Tokenizer
from support import llama, tiny
from support.scenes import scene
from toy.vocabulary import train_tokenizer


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("flags", "want"),
    [
        (["--suffix", "ohwx"], "A red circle. ohwx"),
        (["--prefix", "x,", "--suffix", ", y"], "x, A red circle., y"),
        (["--begin-with", "A blue "], "A blue circle."),
        (["--begin-with", "A\nred", "--one-line", "--max-new-tokens", 1, "--logit-bias", '{"0": 100}'], "A red!"),
    ],
)
def test_the_text(caption, folder, flags, want):
    caption(*flags)
    assert (folder / "a.txt").read_text() == f"{want}\n"


def test_banned_words(caption, folder):
    caption("--ban", "RED, green", "--ban", "squ")
    assert not re.search(r"\bred\b", (folder / "a.txt").read_text(), re.IGNORECASE)
    assert (folder / "b.v2.txt").read_text() == "A blue square.\n"


@pytest.mark.parametrize(
    ("pieces", "allowed"),
    [
        (["A", " cat"], False),
        (["Cat"], False),
        (["A", " c", "A", "t"], False),
        (["A", " ", "cat"], False),
        (["“", "cat"], False),
        (["A", " cathedral"], True),
        (["bob", "cat"], True),
        (["é", "cat"], True),
        (["the", " image"], False),
        (["an", " image"], True),
        (["É", "T", "É"], False),
        (["只", "猫"], False),
    ],
)
def test_a_word_is_banned_however_it_is_split(pieces, allowed):
    bpe = train_tokenizer([" cat", "cat", "Cat", " cathedral", " image"])
    keys = llama.vocabulary_keys(bpe) | {"tokenizer.ggml.pre": "llama-bpe"}
    tokenizer = Tokenizer(Metadata(tiny.F16, keys))
    answer = Answer(tokenizer, 99, ())
    process = BannedWords(["cat", "the image", "été", "猫"], tokenizer).processor(answer, "")
    *earlier, last = (token for piece in pieces for token in tokenizer.encode(piece))
    for token in [*earlier, last]:
        scores = process(None, torch.zeros(1, len(tokenizer.tokens)))
        assert bool(scores[0, token].isfinite()) == (allowed or len(answer.tokens) < len(earlier))
        answer.tokens.append(token)


def test_a_word_within_a_token_is_banned_among_many():
    pieces = [b" cat", b"(Cat)", b" cats", b"bobcat", b" w1999", b" w2000"]
    tokenizer = mock.Mock(tokens=pieces, token_bytes=pieces.__getitem__)
    banned = BannedWords(["cat", *(f"w{number}" for number in range(2000))], tokenizer)
    scores = banned.processor(mock.Mock(tokens=[]), "")(None, torch.zeros(1, len(pieces)))
    assert scores[0].isfinite().tolist() == [False, False, True, True, False, True]


def test_appending_keeps_the_tags_and_happens_once(caption, folder):
    (folder / "a.txt").write_bytes(b"\xef\xbb\xbf1girl, caf\xc3\xa9\r\n")
    (folder / "b.v2.txt").write_bytes("tags".encode("utf-16"))
    assert "b.v2.txt is not in UTF-8" in caption("--append", "--one-line", status=1)
    assert (folder / "a.txt").read_bytes() == b"\xef\xbb\xbf1girl, caf\xc3\xa9, A red circle.\r\n"
    assert (folder / "deep/er/ç d.txt").read_text() == "A green triangle.\n"
    assert (folder / "b.v2.txt").read_text("utf-16") == "tags"

    (folder / "b.v2.txt").write_text("tags")
    (folder / "a.txt").write_text("A red circle. Edited since.\n")
    assert "1 captioned, 2 had a caption" in caption("--append")
    assert (folder / "b.v2.txt").read_text() == "tags\nA blue square.\n"
    assert "3 captioned" in caption("--append", "--one-line", prompt="What color is it?")
    assert (folder / "a.txt").read_text() == "A red circle. Edited since. It is red.\n"
    assert "3 captioned" in caption("--append", prompt="{tags}")  # The tags' own file may take the caption.


def test_appending_goes_by_what_the_file_holds(caption, folder):
    caption("--append", images=folder / "deep/er/ç d.png")
    caption(images=folder / "a.png")
    assert "2 captioned, 1 had a caption" in caption("--append")
    assert (folder / "a.txt").read_text() == "A red circle.\n"
    assert (folder / "deep/er/ç d.txt").read_text() == "A green triangle.\n"

    (folder / "a.txt").write_text("new, tags\n")
    assert "1 captioned, 2 had a caption" in caption("--append")
    for flags in ["--suffix", "ohwx"], ["--begin-with", "A blue"]:
        assert "3 captioned" in caption("--append", *flags)
    assert "0 captioned" in caption("--append", "--suffix", "ohwx")
    assert (folder / "a.txt").read_text() == "new, tags\nA red circle.\nA red circle. ohwx\nA blue circle.\n"


def test_a_read_only_file_is_not_added_to(caption, folder):
    (path := folder / "a.txt").write_text("tags")
    path.chmod(0o444)
    assert "a.txt is read-only" in caption("--append", status=1)
    assert path.read_text() == "tags"
    path.chmod(0o644)


def test_a_suffix_keeps_its_full_stop_among_tags(caption, folder, monkeypatch):
    monkeypatch.setattr(Captioner, "_formatted", lambda *_: "hat., v1.5, etc.")
    (folder / "a.txt").write_text("A sentence.\n")
    for printed in "3 captioned", "0 captioned":
        assert printed in caption("--append", "--preset", "tags", "--suffix", ", v1.5, etc.", prompt=None)
    assert (folder / "a.txt").read_text() == "A sentence., hat, v1.5, etc.\n"


@pytest.mark.parametrize("preset", ["tags", "caption"])
def test_a_last_tag_that_ends_in_punctuation_stays_a_tag(caption, tmp_path, monkeypatch, preset):
    monkeypatch.setattr(Captioner, "_formatted", lambda *_: "hat")
    lines = [
        "1girl, love live!",
        "c.c.",
        "1girl, ?",
        "1girl, new super mario bros.",
        "Smile, ;",
        "Zelda, Monsters Inc.",
    ]
    sentences = ["ohwx, A woman sits on a bench.", "A cat lies on a sofa, fast asleep.", "what a lovely day it is!"]
    for number, line in enumerate(lines + sentences):
        (tmp_path / f"{number}.png").write_bytes(scene("red circle"))
        (tmp_path / f"{number}.txt").write_text(f"{line}\n")
    for printed in "12 captioned", "0 captioned":
        assert printed in caption("--append", "--preset", preset, "--max-new-tokens", 1, prompt=None, images=tmp_path)
    want = [f"{line}, hat\n" for line in lines] + [f"{line}{',' * (preset == 'tags')} hat\n" for line in sentences]
    assert [path.read_text() for path in sorted(tmp_path.glob("*.txt"))] == want


def test_a_run_does_not_add_what_another_added_meanwhile(caption, folder, monkeypatch):
    def other_run_comes_first(*_):
        monkeypatch.undo()
        assert "2 captioned" in caption("--append")
        return "Sampled otherwise."

    (folder / "a.txt").write_text("tags\n")
    caption("--append", images=folder / "b.v2.JPG")
    monkeypatch.setattr(Captioner, "_formatted", other_run_comes_first)
    assert "0 captioned, 3 had a caption" in caption("--append")
    assert (folder / "a.txt").read_text() == "tags\nA red circle.\n"


def test_runs_that_add_at_once_add_each_text_once(tmp_path):
    def run(prompt):
        given = dict.fromkeys(["prefix", "beginning", "suffix", "system"], "")
        task = mock.Mock(folder=tmp_path, template=mock.Mock(text=prompt), one_line=True, **given)
        output = AppendedFiles(tmp_path, ".txt", task, as_tags=True)
        for name in names:
            together.wait(60)
            output.write(Outcome(f"{name}.png", f"{prompt} {threading.get_ident()}"))

    names, prompts = "abcde", ["hat", "hat", "sky", "sea"]
    together = threading.Barrier(len(prompts))
    with ThreadPoolExecutor(len(prompts)) as threads:
        list(threads.map(run, prompts))
    for name in names:
        assert sorted(re.findall("[a-z]+", (tmp_path / f"{name}.txt").read_text())) == ["hat", "sea", "sky"]
    assert not list(tmp_path.glob(".writing-*"))


def test_a_kill_before_the_file_changes_loses_no_addition(caption, folder):
    (folder / "a.txt").write_text("tags\n")
    with mock.patch("mllama_gguf.loaders.atomic.replace", side_effect=KeyboardInterrupt):
        caption("--append", status=130)
    assert (folder / "a.txt").read_text() == "tags\n"
    assert "3 captioned" in caption("--append")
    assert (folder / "a.txt").read_text() == "tags\nA red circle.\n"


def test_tags_that_are_there_are_not_added(caption, folder, monkeypatch):
    monkeypatch.setattr(Captioner, "_formatted", lambda *_: "Long hair, hat, sky, hat.")
    (folder / "a.txt").write_text("long_hair, sky,\n")
    (folder / "b.v2.txt").write_text("hat, sky, long hair")
    for printed in "3 captioned", "0 captioned":
        assert printed in caption("--append", "--preset", "tags", "--max-new-tokens", 1, prompt=None)
    assert (folder / "a.txt").read_text() == "long_hair, sky, hat\n"
    assert (folder / "b.v2.txt").read_text() == "hat, sky, long hair"


def test_a_dry_run_loads_and_writes_nothing(caption, folder, tmp_path):
    (folder / "a.txt").write_text("Mine.")
    (cut := tmp_path / "cut.jsonl").write_text('{"file_name": "a.png", "text": ""}\n{"file_name": "b.v')
    before = files(tmp_path), sorted(tmp_path.rglob("*"))
    for flags, count, line in [
        ([], 2, "Would caption b.v2.JPG, into b.v2.txt"),
        (["--overwrite", "--report", tmp_path / "report.html"], 3, "Would caption a.png again, into a.txt"),
        (["--append"], 3, "Would caption a.png, into a.txt"),
        (["--out", tmp_path / "new"], 3, "into deep/er/ç d.txt"),
        (["--jsonl", tmp_path / "new" / "new.jsonl"], 3, "into new.jsonl"),
        (["--jsonl", cut], 2, "1 have a caption"),
    ]:
        printed = caption("--dry-run", *flags, source="absent.gguf")
        assert (printed.count("Would caption"), line in printed, f"{count} to caption" in printed) == (
            count,
            True,
            True,
        )
    assert (files(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_the_summary_names_what_was_cut_off(caption):
    assert "3 cut off by --max-new-tokens or --max-length: a.png, b.v2.JPG, deep/er/ç d.png." in caption(
        "--max-new-tokens", 2
    )


@pytest.mark.parametrize(
    "flags", [["--append", "--overwrite"], ["--append", "--jsonl", "x"], ["--begin-with", "A", "--json-schema", "{}"]]
)
def test_flags_that_do_not_go_together(caption, flags):
    assert flags[0] in caption(*flags, status=1)
