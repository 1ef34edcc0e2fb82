"""A compiled pipeline follows each change of its LoRAs, and compiles nothing for one that keeps their shapes."""

import pytest
import torch

from mllama_gguf.quant import int8
from support import adapters, logits_of_each_step, relative_error, tiny

TOWER = r".*vision_model.*(q_proj|fc2)|multi_modal_projector"
DECODER = r".*language_model.*\.[01]\..*(q_proj|down_proj)|.*embed_tokens|lm_head"


def changes(pipe, folders):
    pipe.load_lora_weights(folders[0], "a", scale=0.5)
    yield
    pipe.set_adapters("a", 2.0)
    yield
    pipe.unload_lora_weights()
    pipe.load_lora_weights(folders[1], "b", scale=-1)
    yield
    pipe.load_lora_weights(folders[0], "c")
    pipe.set_adapters("c", 1.5)
    yield
    pipe.set_adapters("b")
    yield
    pipe.delete_adapters(["b", "c"])
    pipe.load_lora_weights(folders[0])
    yield


@pytest.mark.parametrize(
    ("kernels", "targets", "is_whole"),
    [
        ("auto", TOWER, False),
        ("auto", r".*language_model.*(q_proj|down_proj)", True),
        pytest.param("auto", TOWER, True, marks=pytest.mark.slow),
        pytest.param("torch", DECODER, True, marks=pytest.mark.slow),
        pytest.param("torch", DECODER, False, marks=pytest.mark.slow),
    ],
)
def test_scales_and_swaps_compile_nothing(load, tmp_path, dynamo, kernels, targets, is_whole):
    if kernels == "auto" and not int8.is_available():
        pytest.skip("this CPU has no int8 kernels")
    folders = [tmp_path / "0", tmp_path / "1"]
    for seed, folder in enumerate(folders):
        adapters.make(folder, seed=seed, target_modules=targets)
    pipe, eager = load(tiny.F16, kernels=kernels), load(tiny.F16, kernels=kernels)
    if is_whole:
        pipe.model = torch.compile(pipe.model, fullgraph=True, backend="eager")
    else:
        pipe.compile(backend="eager")
    image, counts, before = adapters.IMAGE if targets is TOWER else None, [], None
    for _ in zip(changes(pipe, folders), changes(eager, folders), strict=True):
        got, want = (logits_of_each_step(each, "Hello there", image) for each in (pipe, eager))
        assert relative_error(got, want) < 1e-5
        assert before is None or relative_error(want, before) > 1e-3
        before = want
        counts.append(dynamo())
    assert counts[0] > 0
    assert counts == counts[:1] * len(counts)
