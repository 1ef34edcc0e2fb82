import re

import pytest
import torch

from mllama_gguf.apps.warmup import warm_up
from mllama_gguf.mllama.vision import VisionLayer
from mllama_gguf.pipeline import client_of
from support import noise_for, tiny

ASKED = ["What is this?", "Hi", "And these?"], [noise_for(1, 2), None, [noise_for(2, 2), noise_for(1, 1)]]


@pytest.mark.parametrize("kernels", ["auto", pytest.param("torch", marks=pytest.mark.slow)])
def test_nothing_is_left_to_compile_and_no_trace_remains(load, dynamo, capsys, kernels):
    pipe = load(tiny.Q4_K_M, kernels=kernels)
    questions = [ASKED, *zip(*ASKED, strict=True), (["", "Two"], None)]
    black = "What is this?", torch.zeros(3, 1, 1)  # The image that warming up encodes, with layers left out.
    want = [pipe(*each, temperature=0, max_new_tokens=4).sequences for each in (black, *questions)]
    pipe.reset()
    modules = dict(pipe.model.named_modules())

    warm_up(client_of(pipe.compile(backend="eager")), images=True, batches=True)
    said, graphs = capsys.readouterr().err, dynamo()
    assert "This time is spent once" in said
    assert re.findall(r"Warming up for .* \((\d) of 4\)\.\.\.\n  [\d.]+ s", said) == list("1234")
    assert dict(pipe.model.named_modules()) == modules
    assert [pipe(*each, temperature=0, max_new_tokens=4).sequences for each in (black, *questions)] == want
    assert dynamo() == graphs > 0


def test_the_image_passes_one_layer_of_each_kind(load, dynamo):
    pipe, calls = load(tiny.F16).compile(backend="eager"), []
    layers = [layer for layer in pipe.model.modules() if isinstance(layer, VisionLayer)]
    for layer in layers:
        layer._compiled_call_impl = lambda x, *_: calls.append(x) or x
    warm_up(client_of(pipe), images=True, batches=False)
    assert len(layers) > len(calls) == 1


def test_text_only_models_and_the_shortest_lengths(load, halves, capsys):
    warm_up(client_of(load(halves[0], projector=False).compile()), images=True, batches=False)
    assert "text (1 of 1)" in capsys.readouterr().err
    for length in range(1, 7):
        warm_up(client_of(load(max_length=length)), images=True, batches=True)
