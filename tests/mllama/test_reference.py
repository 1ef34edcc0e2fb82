"""The model's logits against transformers, corrected to follow Meta's code."""

import numpy as np
import pytest
import torch
from transformers import MllamaConfig, MllamaForConditionalGeneration

from support import SIZES, noise_for, relative_error, tiny
from support.files import arrays, rewrite

BOS = "<|begin_of_text|>"
CASES = {
    "text only": (f"{BOS}Count: 12345, café", []),
    **{f"grid {grid}": (f"{BOS}<|image|>What is this?", [noise_for(*grid)]) for grid in SIZES},
    "text before the image": (f"{BOS}Be short.<|image|>And this?", [noise_for(2, 1)]),
    "adjacent images": (f"{BOS}<|image|><|image|>And these?", [noise_for(1, 1), noise_for(1, 2)]),
    "a later image": (f"{BOS}<|image|>One?<|eot_id|><|image|>Two?", [noise_for(2, 2), noise_for(3, 1)]),
    "long": (f"{BOS}{'the other one ' * 60}<|image|>What?", [noise_for(1, 1)]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("kernels", "limit"), [("torch", 2e-5), ("auto", 5e-2)])
@pytest.mark.parametrize("file", tiny.CONFIGS, ids=lambda file: file.stem)
def test_logits(load, oracles, file, kernels, limit, case):
    pipe, (text, images) = load(file, kernels=kernels), CASES[case]
    logits = pipe.model(**pipe.processor(text=text, images=images)).logits
    assert relative_error(logits, tiny.oracle_logits(oracles[file], text, images)) < limit


@pytest.mark.parametrize("case", CASES)
def test_greedy_tokens(load, oracles, case):
    text, images = CASES[case]
    result = load(tiny.Q4_K_M, kernels="torch")(text, images, raw=True, temperature=0, max_new_tokens=5)
    assert result.sequences == [tiny.oracle_greedy(oracles[tiny.Q4_K_M], text, images, 5)]


def test_the_corrections_matter_only_where_meta_differs(oracles):
    """With the image token first, lowering the tap indices is the whole correction."""
    oracle, images = oracles[tiny.F16], [noise_for(1, 2)]
    stock = MllamaForConditionalGeneration(MllamaConfig(**oracle.config.to_dict())).requires_grad_(False).eval()
    stock.load_state_dict(oracle.state_dict())
    first, later = "<|image|>Hello", "Hello<|image|>"
    assert torch.equal(tiny.oracle_logits(stock, first, images), tiny.oracle_logits(oracle, first, images))
    assert relative_error(tiny.oracle_logits(stock, later, images), tiny.oracle_logits(oracle, later, images)) > 0.05


def test_inputs_from_transformers_with_all_four_tiles(pipe, oracles):
    inputs = tiny.oracle_inputs(tiny.TOKENIZER.encode("<|image|>Hello").ids, [noise_for(1, 1)])
    assert relative_error(pipe.model(**inputs).logits, oracles[tiny.F16](**inputs).logits) < 2e-5


def test_text_before_an_image_does_not_depend_on_it(pipe):
    alone = pipe.model(**pipe.processor(text="Hello")).logits
    before = pipe.model(**pipe.processor(text="Hello<|image|>", images=noise_for(1, 1))).logits[:, :-1]
    assert relative_error(before, alone) < 1e-6


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-5), (torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
def test_each_row_of_an_uneven_batch(load, oracles, dtype, limit):
    pipe = load(kernels="torch", dtype=dtype)
    texts, images = zip(CASES["text only"], CASES["adjacent images"], CASES["text before the image"], strict=True)
    inputs = pipe.processor(text=texts, images=images)
    logits = pipe.model(**inputs).logits
    assert logits.isfinite().all()
    for row, present, text, own in zip(logits, inputs["attention_mask"], texts, images, strict=True):
        assert relative_error(row[present.bool()], tiny.oracle_logits(oracles[tiny.F16], text, own)[0]) < limit


def test_a_fine_tune_whose_empty_tiles_differ(load, tmp_path):
    name = "v.pre_tile_position_embd.weight"
    table = np.random.RandomState(0).randn(*arrays(tiny.F16)[name].shape).astype(np.float32)
    oracle = tiny.oracle(tiny.F16)
    oracle.model.vision_model.pre_tile_positional_embedding.embedding.weight.copy_(torch.from_numpy(table))
    with pytest.warns(UserWarning, match="empty tile"):
        pipe = load(rewrite(tiny.F16, tmp_path / "tuned", tensors={name: table}), kernels="torch")
    text, images = CASES["grid (1, 1)"]
    logits = pipe.model(**pipe.processor(text=text, images=images)).logits
    assert relative_error(logits, tiny.oracle_logits(oracle, text, images)) < 2e-5
