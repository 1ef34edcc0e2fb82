"""The order of the cross-attention's rows, as the trained demo shows it and as random weights do not."""

import json
import warnings

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf import GGUFError, convert_checkpoint
from mllama_gguf.apps.cli import main
from mllama_gguf.loaders import FileOptions, StoredTensor
from mllama_gguf.loaders.sources import DEMO
from mllama_gguf.mllama import row_order
from mllama_gguf.mllama.checkpoint import load_checkpoint
from support import logits, relative_error, tiny
from support.files import arrays, projector_half, rewrite, text_half

NO_KEY = {"tokenizer.ggml.eos_token_ids": None}


@pytest.fixture(scope="module")
def want(load):
    return logits(load("demo", kernels="torch", layout="ollama-0.7.1"))


@pytest.fixture(scope="module")
def plain_rows():
    """The demo's packed q and k rows, back in the order that they were trained in."""
    stored = arrays(DEMO)
    half = len(stored["blk.1.cross_attn_q_norm.weight"]) // 2
    return {
        each.name: (rows.reshape(-1, half, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape), each.tensor_type)
        for each in gguf.GGUFReader(DEMO).tensors
        if each.name.endswith(("q_proj.weight", "k_proj.weight")) and (rows := stored[each.name]).ndim == 2
    }


@pytest.mark.parametrize("is_interleaved", [True, False])
@pytest.mark.parametrize("kind", ["raw gates", "tanh gates", "two files"])
def test_the_demos_order_is_found(load, tmp_path, want, plain_rows, kind, is_interleaved):
    changed, path = {} if is_interleaved else dict(plain_rows), tmp_path / "demo.gguf"
    if kind == "raw gates":
        gates = {name: gate for name, gate in arrays(DEMO).items() if name.startswith("v.global") and "_gate" in name}
        changed |= {name: np.arctanh(gate).astype("f2").astype("f4") for name, gate in gates.items()}
    if kind == "two files":
        text_half(DEMO, path, tensors=changed)
        projector_half(DEMO, tmp_path / "demo-mmproj.gguf")
    else:
        rewrite(DEMO, path, NO_KEY, changed)
    with warnings.catch_warnings(action="error", category=UserWarning):
        layout = load_checkpoint(path).layout
    assert (layout.interleaved_rows, layout.guessed) == (is_interleaved, False)
    assert relative_error(logits(load(path, kernels="torch")), want) < 1e-5


def test_what_was_found_is_converted_and_can_be_overridden(load, tmp_path, want, plain_rows):
    path = rewrite(DEMO, tmp_path / "plain.gguf", NO_KEY, plain_rows)
    assert relative_error(logits(load(convert_checkpoint(path, tmp_path / "out"), kernels="torch")), want) < 1e-5
    assert load_checkpoint(path, FileOptions(layout="interleaved-rows")).layout.interleaved_rows


def test_random_weights_keep_the_tables_order_as_a_guess(halves, capsys):
    assert main(["inspect", str(halves[0]), "--projector", str(halves[1]), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["layout"]["rows"], report["layout_is_a_guess"]) == ("interleaved-rows", True)


def cross_layers(count, norm, matrix):
    tensors = {}
    for prefix in (f"blk.{layer}.cross_attn_{x}" for layer in range(count) for x in "qk"):
        for name, values in (f"{prefix}_norm.weight", norm()), (f"{prefix}_proj.weight", matrix()):
            tensors[name] = StoredTensor.computed(values.detach, tuple(values.shape))
    return tensors


def test_chance_outliers_and_even_norms_show_no_order():
    def heavy(*shape):
        return torch.randn(shape).mul(2).exp()

    for _ in range(40):
        assert row_order.rows_are_interleaved(cross_layers(2, lambda: heavy(64), lambda: heavy(128, 4))) is None
    rising = torch.arange(128.0)[:, None].repeat(1, 4)
    assert row_order.rows_are_interleaved(cross_layers(8, lambda: torch.ones(128), lambda: rising)) is None


def test_only_a_corner_of_the_11bs_matrices_is_expanded(monkeypatch):
    packed, expanded = torch.zeros(4096 * 2304, dtype=torch.uint8), []
    tensors = cross_layers(1, lambda: torch.ones(128), lambda: torch.ones(1))
    tensors |= {name: StoredTensor(packed.detach, Q.Q4_K, (4096, 4096)) for name in tensors if "proj" in name}
    dequantize = row_order.dequantize
    monkeypatch.setattr(row_order, "dequantize", lambda rows, qtype: expanded.append(rows) or dequantize(rows, qtype))
    row_order.rows_are_interleaved(tensors)
    assert [rows.numel() / packed.numel() for rows in expanded] == [1 / 16] * 2


@pytest.mark.parametrize("shape", [(1,), (7,), (6,), (2, 8), (4096,)])
def test_a_norm_that_does_not_fit_is_named(load, tmp_path, shape):
    name = "blk.1.cross_attn_q_norm.weight"
    with pytest.raises(GGUFError, match=f"{name} has the shape"):
        load(rewrite(tiny.F16, tmp_path / "m", NO_KEY, {name: np.ones(shape, "f4")}))
