"""These tests run on the GPU if there is one, and otherwise on the CPU, under Triton's interpreter."""

import pytest
import torch

from mllama_gguf.engine import runner
from mllama_gguf.quant import gpu, native
from mllama_gguf.quant.gpu import trial


@pytest.fixture
def device(monkeypatch):
    """Where the Triton kernels run. None has been tried yet."""
    operators = pytest.importorskip("mllama_gguf.quant.gpu.operators", exc_type=ImportError)
    trial._verdict.cache_clear()
    if not torch.cuda.is_available():
        monkeypatch.setattr(trial, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(operators, "wrap_triton", lambda kernel: kernel)  # torch 2.11's refuses interpreted ones.
    yield torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    trial._verdict.cache_clear()


@pytest.fixture
def fixed(monkeypatch):
    """Call it, and the pipeline lays out its tensors as for CUDA graphs on any device."""
    return lambda: monkeypatch.setattr(runner, "GRAPH_DEVICES", ("cuda", "cpu", "meta"))


@pytest.fixture
def through_triton(monkeypatch):
    """Call it, and packed layers on the CPU take the GPU's path."""

    def linear(x, packed, qtype):
        return gpu.linear(x, packed, native._TYPES[qtype])

    return lambda: monkeypatch.setattr(native, "linear", linear)
