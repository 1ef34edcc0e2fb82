"""`vision_precision`: an image's way through the int8 operators, against the same model in floats."""

import warnings

import pytest
import torch

from mllama_gguf import MllamaPipeline
from mllama_gguf.quant import int8, library
from support import SIZES, Operators, adapters, logits, noise_for, relative_error, tiny

pytestmark = pytest.mark.skipif(not int8.is_available(), reason="needs AVX2 or NEON dot products")


def features(pipe, *images):
    inputs = pipe.processor(text="<|image|>" * len(images), images=list(images))
    pixels, aspect_ids, real = (inputs[name][0] for name in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask"))
    return pipe.model.v(pixels, aspect_ids, real.bool())


def int8_calls(pipe):
    with Operators() as called:
        pipe("Hello", noise_for(1, 2), max_new_tokens=2)
    return called["int8_linear"]


def calls_for_all(pipe):
    """Three in each vision layer, the projector, and each cross-attention layer's keys and values."""
    tower = pipe.model.v
    return 3 * (len(tower.blk) + len(tower.global_blk)) + 1 + 2 * len(pipe.model.text_config.cross_layers)


@pytest.mark.parametrize("grid", SIZES, ids=str)
def test_the_tower_is_within_twice_the_error_of_bfloat16(load, grid):
    image = noise_for(*grid)
    want, in_bfloat16 = (features(load(kernels="torch", dtype=d), image) for d in (torch.float32, torch.bfloat16))
    assert 1e-4 < relative_error(features(load(), image), want) < 2 * relative_error(in_bfloat16, want)


def test_full_precision_rounds_nothing_of_an_image(load):
    full, exact = load(vision_precision="full"), load(kernels="torch", vision_precision="auto")
    assert int8_calls(full) == int8_calls(exact) == 0
    assert relative_error(logits(full), logits(exact)) < 2e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_all_of_an_image_is_rounded_by_default(load, dtype):
    pipe = load(dtype=dtype)
    assert int8_calls(pipe) == calls_for_all(pipe)


def test_an_image_has_the_same_bits_beside_another(load):
    pipe, image = load(), noise_for(2, 2)
    assert torch.equal(features(pipe, noise_for(1, 4), image)[1], features(pipe, image)[0])


def test_a_later_image_does_not_change_earlier_logits(load):
    pipe, image = load(), noise_for(2, 2)
    alone = pipe.model(**pipe.processor(text="<|image|>Hello", images=image)).logits
    both = pipe.model(**pipe.processor(text="<|image|>Hello<|image|>", images=[image, noise_for(1, 4)])).logits
    assert relative_error(both[:, :-1], alone) < 1e-5


def test_a_model_that_is_given_keeps_its_own_precision(load):
    with pytest.raises(ValueError, match="vision_precision or a model"):
        MllamaPipeline.from_pretrained(tiny.F16.parent, model=load().model, vision_precision="full")


def test_a_lora_keeps_the_fast_path(load, tmp_path):
    pipe, want = load(), adapters.make(tmp_path, target_modules=r".*(vision_model.*(_proj|fc\d)|projector)")
    without = relative_error(logits(pipe), want)
    pipe.load_lora_weights(tmp_path)
    assert int8_calls(pipe) == calls_for_all(pipe)
    assert relative_error(logits(pipe), want) < min(5e-2, without / 4)


def test_a_hook_gets_its_layer_in_full_precision_and_a_warning(load):
    pipe, seen = load(), []
    pipe.model.v.blk[1].ffn_up.register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="full precision") as caught:
        assert int8_calls(pipe) == calls_for_all(pipe) - 3
    assert seen
    assert len(caught) == 1


def test_gradients_reach_the_pixels(load):
    gradients = []
    for pipe in load(), load(kernels="torch"):
        inputs = pipe.processor(text="<|image|>Hello", images=noise_for(1, 1))
        with warnings.catch_warnings(action="ignore"):
            loss = (
                pipe.model(**inputs | {"pixel_values": inputs["pixel_values"].requires_grad_()}).logits.square().sum()
            )
        gradients += torch.autograd.grad(loss, inputs["pixel_values"])
    assert relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "by layer"])
def test_it_is_traced_with_no_break_and_once_for_all_sizes(load, graphs, whole):
    eager, pipe = load(tiny.Q4_K_M), load(tiny.Q4_K_M)
    pipe.model = torch.compile(pipe.model, fullgraph=True) if whole else pipe.compile().model
    counts = []
    for grid in (1, 1), (2, 2), (2, 1):
        got, want = (
            each("Hi", noise_for(*grid), max_new_tokens=1, temperature=0, logprobs=3) for each in (pipe, eager)
        )
        assert got.logprobs == want.logprobs
        counts.append(len(graphs))
    assert len(set(counts)) == 1
    assert any("int8_attention" in graph.print_readable(print_output=False) for graph in graphs)


def test_the_portable_kernels_keep_floats(load, monkeypatch):
    monkeypatch.setattr(library, "instruction_set", lambda: "portable")
    with pytest.warns(UserWarning, match="portable"):
        assert int8_calls(load()) == 0


def test_another_precision_is_refused(load):
    with pytest.raises(ValueError, match="vision_precision must be 'auto' or 'full', got 'int8'"):
        load("no such file", vision_precision="int8")


def test_the_other_loaders_keyword_is_refused(load):
    with pytest.raises(ValueError, match="follows vision_precision"):
        load("no such file", precision="full")
