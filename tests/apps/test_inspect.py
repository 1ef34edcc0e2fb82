import json
import re

import gguf
import pytest
import torch

from mllama_gguf.apps.cli import main
from support import llama, noise_for, tiny
from support.files import rewrite


@pytest.fixture(autouse=True)
def no_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        """The report as JSON and as text."""
        assert main(["inspect", *map(str, arguments), "--json"]) == status
        report = json.loads(capsys.readouterr().out)
        assert main(["inspect", *map(str, arguments)]) == status
        return report, capsys.readouterr().out

    return run


def test_shapes_types_and_sizes_are_the_gguf_packages(inspect):
    report, text = inspect(tiny.Q4_K_M)
    tensors = gguf.GGUFReader(tiny.Q4_K_M).tensors
    assert report["tensors"] == [
        {"name": t.name, "shape": t.shape[::-1].tolist(), "type": t.tensor_type.name, "bytes": t.n_bytes}
        for t in tensors
    ]
    for row in report["types"]:
        sizes = [t.n_bytes for t in tensors if t.tensor_type.name == row["type"]]
        assert (row["tensors"], row["bytes"]) == (len(sizes), sum(sizes))
    assert (report["version"], report["missing"], report["errors"]) == (1, [], [])
    for line in "Layout +ollama-0.7.1", r"Text +5 layers \(2 cross-attention\), width 256", "Missing +Nothing":
        assert re.search(line, text)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_memory_is_what_the_model_allocates(inspect, load, kernels):
    memory = inspect(tiny.Q4_K_M, "--max-length", 100, "--kernels", kernels)[0]["memory"]
    pipe = load(tiny.Q4_K_M, kernels=kernels)
    pipe("Hi", noise_for(2, 2), max_new_tokens=1)
    worker = pipe._engine.worker
    cache = [layer.map(lambda pool: pool[:, :, :100]) for layer in worker.kv_cache.pool.layers]
    image = [
        layer.map(lambda pool: pool[:, :, : worker.image_cache.pool.used]) for layer in worker.image_cache.pool.layers
    ]
    assert [memory["cache"], memory["image"]] == [sum(x.nbytes for kv in part for x in kv) for part in (cache, image)]
    assert memory["weights"] == pytest.approx(sum(p.nbytes for p in pipe.model.parameters()), 1e-3)
    assert memory["total"] == memory["weights"] + memory["cache"] + memory["image"]


@pytest.mark.parametrize(("flag", "kernel"), [("auto", "native"), ("torch", "torch")])
def test_kernels(inspect, flag, kernel):
    found = {row["type"]: row["kernel"] for row in inspect(tiny.Q4_K_M, "--kernels", flag)[0]["types"]}
    assert found == {"Q4_K": kernel, "Q6_K": kernel, "F16": kernel, "F32": "dense"}


def test_two_files_with_and_without_the_projector(inspect, halves):
    report, text = inspect(halves[0])
    assert (report["layout"]["name"], report["vision"]) == ("two-files", None)
    assert re.search(r"Missing +A projector.*mmproj", text)
    report, _ = inspect(halves[0], "--projector", halves[1], "--layout", "plain-rows")
    assert [(file["role"], file["path"]) for file in report["files"]] == [
        ("model", str(halves[0])),
        ("projector", str(halves[1])),
    ]
    assert (report["layout"]["rows"], report["missing"]) == ("plain-rows", [])


def test_a_broken_template_is_reported(inspect, tmp_path):
    report, _ = inspect(rewrite(tiny.F16, tmp_path / "m", {"tokenizer.chat_template": "{% if %}"}))
    assert "the chat template failed" in report["missing"][0]


def test_a_text_only_file(inspect, tmp_path):
    llama.make(tmp_path / "m", {"general.name": "\x1b[2J"}, tie_word_embeddings=True)
    report, text = inspect(tmp_path / "m")
    assert (report["architecture"], report["layout"], report["memory"]["image"]) == ("llama", None, 0)
    assert "tied output" in text
    assert "\x1b" not in text


def test_a_file_that_cannot_load_is_still_described(inspect, tmp_path):
    gone = {"blk.0.attn_q.weight": None, "v.class_embd": None}
    report, text = inspect(rewrite(tiny.F16, tmp_path / "m", {"tokenizer.chat_template": None}, gone), status=1)
    assert len(report["errors"]) == 2
    assert all(f"{name} is missing" in text for name in gone)
    assert "chat template" in report["missing"][0]
    report, text = inspect(rewrite(tiny.F16, tmp_path / "n", {"mllama.block_count": None}), status=1)
    assert report["text"] is None
    assert "block_count is missing" in text
