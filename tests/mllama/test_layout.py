import contextlib

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.apps.cli import main
from support import logits, relative_error, tiny
from support.files import arrays, rewrite, text_half

NO_KEY = {"tokenizer.ggml.eos_token_ids": None}
pytestmark = pytest.mark.filterwarnings("error:.*does not show which version")


def warning_if(guessed):
    return pytest.warns(UserWarning, match="layout=") if guessed else contextlib.nullcontext()


def stored_as(*, raw_gates, plain_rows):
    changed = {}
    for name, array in arrays(tiny.F16).items():
        if raw_gates and name.startswith("v.global") and name.endswith("_gate"):
            changed[name] = np.arctanh(array).astype(np.float16).astype(np.float32)
        elif plain_rows and name.endswith(("q_proj.weight", "k_proj.weight")):
            changed[name] = array.reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(array.shape)
    return changed


@pytest.mark.parametrize(
    ("raw_gates", "plain_rows", "keys"),
    [(True, True, NO_KEY), (True, False, {}), (False, False, NO_KEY)],
    ids=["0.7.0", "the builds after it", "0.7.1 without the key"],
)
def test_each_kind_is_detected(load, tmp_path, pipe, raw_gates, plain_rows, keys):
    path = rewrite(tiny.F16, tmp_path / "m", keys, stored_as(raw_gates=raw_gates, plain_rows=plain_rows))
    with warning_if(raw_gates and keys):
        assert relative_error(logits(load(path, kernels="torch")), logits(pipe)) < 1e-5


@pytest.mark.parametrize(
    ("raw_gates", "plain_rows", "keys", "layout"),
    [
        (True, False, NO_KEY, "interleaved-rows"),
        (True, False, NO_KEY, "ollama-0.7.0, interleaved-rows"),
        (True, True, {}, "ollama-0.7.0"),
        (False, True, {}, "tanh-gates,plain-rows"),
    ],
)
def test_an_override_mends_what_cannot_be_detected(load, tmp_path, pipe, raw_gates, plain_rows, keys, layout):
    path = rewrite(tiny.F16, tmp_path / "m", keys, stored_as(raw_gates=raw_gates, plain_rows=plain_rows))
    with warning_if(raw_gates and keys):
        assert relative_error(logits(load(path, kernels="torch")), logits(pipe)) > 1e-2
    assert relative_error(logits(load(path, kernels="torch", layout=layout)), logits(pipe)) < 1e-5


def test_raw_gates_that_fill_float32_need_the_override(load, tmp_path, pipe):
    gates = {name: gate * np.float32(1.000001) for name, gate in stored_as(raw_gates=True, plain_rows=False).items()}
    path = rewrite(tiny.F16, tmp_path / "m", tensors=gates)
    assert relative_error(logits(load(path, kernels="torch")), logits(pipe)) > 1e-3
    assert relative_error(logits(load(path, kernels="torch", layout="raw-gates")), logits(pipe)) < 1e-5


def test_two_files_take_an_override(load, tmp_path, tiny_logits, halves):
    text = text_half(tiny.F16, tmp_path / "m", tensors=stored_as(raw_gates=False, plain_rows=True))
    assert relative_error(logits(load(text, projector=halves[1], layout="plain-rows")), tiny_logits) < 1e-5


def test_bfloat16_vectors_are_not_taken_for_raw_gates(load, tmp_path):
    vectors = {name: array for name, array in arrays(tiny.F16).items() if array.ndim == 1}
    packed = {name: (gguf.quantize(array, Q.BF16), Q.BF16) for name, array in vectors.items()}
    widened = {name: gguf.dequantize(*entry) for name, entry in packed.items()}
    want = logits(load(rewrite(tiny.F16, tmp_path / "widened", tensors=widened), layout="ollama-0.7.1"))
    assert torch.equal(logits(load(rewrite(tiny.F16, tmp_path / "packed", tensors=packed))), want)
    assert torch.equal(logits(load(tmp_path / "widened")), want)

    with pytest.warns(UserWarning, match="read as 0.7.0's.*layout="):
        load(rewrite(tiny.F16, tmp_path / "unclear", NO_KEY, packed))


def test_raw_gates_without_the_later_key_leave_the_rows_to_a_guess(load, tmp_path, capsys, recwarn):
    path = rewrite(tiny.F16, tmp_path / "m", NO_KEY, stored_as(raw_gates=True, plain_rows=True))
    for layout in "ollama-0.7.0", "plain-rows":
        load(path, layout=layout)
    assert not recwarn
    load(path)
    assert ["layout='raw-gates,interleaved-rows'" in str(each.message) for each in recwarn] == [True]
    for flags, guess in ([], True), (["--layout", "ollama-0.7.0"], False):
        assert main(["inspect", str(path), *flags]) == 0
        assert ("plain-rows), a guess" in capsys.readouterr().out) == guess
