"""Where we replace a model's `forward` in order to compile it, each of its ways of being called equals diffusers'."""

import copy
import inspect
import warnings
from functools import partial

import pytest
import torch
from accelerate import cpu_offload
from diffusers.models.transformers import transformer_qwenimage21 as qwen
from diffusers.models.transformers import transformer_wan_animate_2 as wan
from torch.nn.attention.flex_attention import create_block_mask

from mllama_gguf import make_compilable
from support import relative_error
from support.families import FAMILIES
from support.transformer_files import dense

QWEN, WAN, IDEOGRAM = "QwenImage21Transformer2DModel", "WanAnimate2Transformer3DModel", "Ideogram46Transformer2DModel"
TOLERANCE = 1e-5
normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
whole = partial(torch.compile, fullgraph=True, backend="eager")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.mark.parametrize("name", [QWEN, WAN])
def test_pipelines_can_read_which_keywords_it_takes(name):
    ours = copy.deepcopy(make_compilable(dense(name)))
    for model in ours, cpu_offload(make_compilable(dense(name)), "cpu"):
        assert inspect.signature(model.forward) == inspect.signature(dense(name).forward)


def test_it_says_when_the_breaks_stay():
    class Subclass(wan.WanAnimate2Transformer3DModel):
        def forward(self, *args, **kwargs):
            return "its own"

    with pytest.warns(UserWarning, match="a forward of its own"):
        assert make_compilable(Subclass(**FAMILIES[WAN].config))() == "its own"
    with pytest.warns(UserWarning, match="it has a hook"):
        make_compilable(cpu_offload(dense(QWEN), "cpu"))
    with warnings.catch_warnings(action="error"):
        make_compilable(cpu_offload(make_compilable(dense(QWEN)), "cpu"))


def qwen_inputs(slots, shapes):
    """`slots` has an `i` for each image token of the prompt. The second prompt is padded."""
    prompt, target = [kind == "i" for kind in slots], shapes[-1][0] * shapes[-1][1] // 4
    return {
        "hidden_states": normal((2, sum(height * width for height, width in shapes), 32)),
        "encoder_hidden_states": normal((2, len(prompt), 96)),
        "encoder_hidden_states_mask": torch.arange(len(prompt)) < torch.tensor([[len(prompt)], [len(prompt) - 2]]),
        "timestep": torch.tensor([0.4, 0.7]),
        "img_shapes": [[(1, *shape) for shape in shapes]] * 2,
        "img_mask": torch.tensor([prompt + [True] * target] * 2),
    }


def qwen_steps(model, inputs):
    cache = qwen.QwenImage21KVCache(1)
    steps = [model(**inputs, kv_cache=cache, kv_cache_mode=mode).sample for mode in ("extract", "cached")]
    return torch.cat(steps, dim=1)


@pytest.mark.parametrize("flex", [False, True])
def test_qwen_image_edits_with_its_cache_wherever_the_images_lie(flex, dynamo):
    theirs, ours = dense(QWEN), make_compilable(dense(QWEN))
    if flex:
        ours.set_attn_processor(qwen.QwenImage21FlexAttnProcessor())
    for slots in "ttiiitiittt", "tiiiiittttt":
        inputs = qwen_inputs(slots, [(3, 4), (4, 2), (2, 6)])
        assert relative_error(qwen_steps(whole(ours), inputs), qwen_steps(theirs, inputs)) < TOLERANCE
    assert dynamo() == 2
    inputs["img_mask"][:, 0] = True
    with pytest.raises(RuntimeError, match="img_mask does not mark"):
        qwen_steps(whole(ours), inputs)


def test_qwen_image_draws_from_padded_prompts_of_any_length(dynamo):
    theirs, ours = dense(QWEN), whole(make_compilable(dense(QWEN)), dynamic=True)
    for prompt, size in ("t" * 5, (4, 3)), ("t" * 7, (6, 4)):
        inputs = qwen_inputs(prompt, [size])
        assert relative_error(qwen_steps(ours, inputs), qwen_steps(theirs, inputs)) < TOLERANCE
    assert dynamo() == 2


def wan_step(model, grid=(2, 2, 3), steps=1):
    """A segment that is shorter and smaller than the whole video."""
    inputs = FAMILIES[WAN].inputs()
    model(**inputs)
    inputs |= {name: [inputs[name][0][:, [0, 1, 0]]] for name in ("hidden_states", "condition_latents")}
    inputs |= {"kv_cache_mode": "cached", "seq_len": 18, "origin_len": 9, "origin_area": [32, 64]}
    return torch.cat([model(**inputs, reference_grid_sizes=torch.tensor([grid]))[0][0] for _ in range(steps)])


@pytest.fixture
def plain_masks(monkeypatch):
    """diffusers would give its mask to Inductor, which takes long."""
    monkeypatch.setattr(wan, "create_block_mask", lambda *args, _compile, **kwargs: create_block_mask(*args, **kwargs))


def test_wan_animate_denoises_against_its_reference(plain_masks, dynamo):
    want, ours = wan_step(dense(WAN), steps=2), make_compilable(dense(WAN))
    before = dynamo()
    assert relative_error(wan_step(whole(ours), steps=2), want) < TOLERANCE
    assert dynamo() == before + 2
    with pytest.raises(RuntimeError, match="not those of the reference"):
        wan_step(whole(ours), grid=(2, 3, 2))


def test_wan_animate_compiles_by_the_block_and_offloads(plain_masks, dynamo):
    want, ours = wan_step(dense(WAN)), make_compilable(dense(WAN))
    ours.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert relative_error(wan_step(ours), want) < TOLERANCE
    assert relative_error(wan_step(cpu_offload(make_compilable(dense(WAN)), "cpu")), want) < TOLERANCE


@pytest.mark.skipif(IDEOGRAM not in FAMILIES, reason="needs diffusers 0.44")
def test_ideogram_takes_a_reference_and_misses_one_that_is_marked(dynamo):
    ours, inputs = whole(make_compilable(dense(IDEOGRAM))), FAMILIES[IDEOGRAM].inputs()
    inputs["indicator"][:, 5:7] = 5
    with pytest.raises(RuntimeError, match="marks a reference image"):
        ours(**inputs)
    inputs["reference_hidden_states"] = normal((1, 7, 64))
    assert relative_error(ours(**inputs)[0], dense(IDEOGRAM)(**inputs)[0]) < TOLERANCE
