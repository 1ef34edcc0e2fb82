"""An adapter from llama.cpp's converter: by its path, and stored with a model in Ollama."""

import numpy as np
import pytest

from mllama_gguf import GGUFError, MllamaModel, convert_checkpoint
from support import gguf_adapter, llama, relative_error, tiny
from support.files import rewrite
from support.store import add_model


@pytest.fixture
def error_of(tmp_path, monkeypatch):
    """Against peft's own model. The base is at base.gguf, and both are ollama:tuned."""
    oracle = gguf_adapter.oracle(tmp_path / "base.gguf")
    add_model(tmp_path / "store", "tuned/latest", model=tmp_path / "base.gguf", adapter=gguf_adapter.FILE)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))

    def error(pipe):
        inputs = pipe.processor(llama.TEXT)
        return relative_error(pipe.model(**inputs).logits, oracle(**inputs).logits)

    return error


def test_by_its_path(load, error_of, tmp_path):
    pipe = load(tmp_path / "base.gguf", kernels="torch")
    assert error_of(pipe) > 0.1
    pipe.load_lora_weights(gguf_adapter.FILE)
    assert error_of(pipe) < 2e-5


def test_in_ollamas_store(load, error_of, tmp_path):
    assert error_of(load("ollama:tuned", kernels="torch")) < 2e-5
    merged = convert_checkpoint("ollama:tuned", tmp_path / "merged.gguf")
    assert error_of(load(merged, kernels="torch")) < 2e-3  # It is rounded to F16.
    with pytest.raises(GGUFError, match="has a LoRA adapter, which only the pipeline"):
        MllamaModel.from_single_file("ollama:tuned")
    with pytest.raises(ValueError, match="an adapter of its own"):
        convert_checkpoint("ollama:tuned", tmp_path / "both.gguf", lora=gguf_adapter.FILE)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.type": "model"}, {}, "not a LoRA adapter"),
        ({"general.architecture": "gemma2"}, {}, "its architecture is 'gemma2', not 'llama'"),
        ({"llama.attention.head_count": 6}, {}, "Ollama converted this adapter"),
        ({"adapter.alora.invocation_tokens": [1]}, {}, "activated LoRA"),
        ({}, {"blk.0.attn_q.weight.lora_b": None}, "not a pair"),
        ({}, {"blk.0.attn_q.weight.lora_b": np.full((96, 2), np.nan, "f4")}, "NaN"),
        ({}, {"blk.0.attn_q.weight.lora_b": np.ones((64, 2), "f4")}, "has the shape"),
        ({}, {"blk.0.attn_norm.weight": np.ones(96, "f4")}, "also changes"),
    ],
)
def test_what_does_not_fit(load, tmp_path, keys, tensors, message):
    llama.make(tmp_path / "base.gguf")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "base.gguf").load_lora_weights(rewrite(gguf_adapter.FILE, tmp_path / "a.gguf", keys, tensors))


def test_a_llamas_adapter_is_not_mllamas(load):
    with pytest.raises(ValueError, match="its architecture is 'llama', not 'mllama'"):
        load(tiny.F16).load_lora_weights(gguf_adapter.FILE)
