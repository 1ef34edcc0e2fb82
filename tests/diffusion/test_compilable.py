"""`make_compilable` against diffusers' own eager model, from the same file."""

import copy
import gc
import pickle
import weakref

import diffusers
import pytest
import torch
from accelerate import cpu_offload
from diffusers.models.transformers import transformer_hidream_image as hidream
from diffusers.quantizers.gguf import utils as stock_gguf
from gguf import GGMLQuantizationType as Q

from mllama_gguf import make_compilable
from mllama_gguf.diffusion.breaks.hidream import route
from mllama_gguf.quant import QuantEmbedding, QuantLinear
from support import diffusion, relative_error
from support.blocks import random_matrix
from support.diffusion import TOLERANCE, error, inputs

each_model = pytest.mark.parametrize("name", diffusion.MODELS)


def packed(model):
    return {name: (p.data_ptr(), p.nbytes) for name, p in model.named_parameters() if p.dtype == torch.uint8}


@pytest.mark.slow
@each_model
def test_compiles_whole_under_inductor(stock, name, dynamo):
    reference, model = stock(name), stock(name)
    before = packed(model)
    compiled = torch.compile(make_compilable(model), fullgraph=True, dynamic=False)
    # The example of a whole pipeline compiles HiDream for a square.
    for shape in [(2, 4, 12)] + [(1, 8, 8)] * (name == "flux"):
        graphs = dynamo()
        for seed in 0, 1:  # Other counts for each expert.
            assert error(compiled, reference, inputs(name, *shape, seed=seed)) < TOLERANCE
        assert dynamo() == graphs + 1
    assert packed(model) == before
    assert len({layer.qtype for layer in model.modules() if isinstance(layer, QuantLinear)}) == 8


@each_model
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_no_break_without_fullgraph(stock, name, kernels, dynamo):
    compiled = torch.compile(make_compilable(stock(name), kernels), backend="eager")
    assert error(compiled, stock(name), inputs(name, batch=2, height=10, width=6)) < TOLERANCE
    assert dynamo() == 1


@each_model
def test_plain_operators_differ_only_by_diffusers_rounding(stock, name):
    model = make_compilable(stock(name), kernels="torch")
    assert error(model, stock(name), inputs(name, batch=3, height=6, width=8)) < TOLERANCE / 10


@each_model
def test_bfloat16(stock, name):
    exact, given = stock(name)(**inputs(name)).sample, inputs(name, dtype=torch.bfloat16)
    theirs = stock(name, torch.bfloat16)(**given).sample
    for model in make_compilable(stock(name, torch.bfloat16)), make_compilable(stock(name)).to(torch.bfloat16):
        ours = model(**given).sample
        assert ours.dtype == torch.bfloat16
        assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


@each_model
def test_with_stronger_layers_rounding_costs_no_more_than_bfloat16(name, tmp_path):
    file, given = diffusion.make(name, tmp_path, gain=1), inputs(name, batch=2, height=4, width=12)
    reference, narrow = diffusion.load(name, file), diffusion.load(name, file, torch.bfloat16)
    in_bfloat16 = relative_error(narrow(**inputs(name, 2, 4, 12, torch.bfloat16)).sample, reference(**given).sample)
    assert error(make_compilable(diffusion.load(name, file)), reference, given) < in_bfloat16
    assert error(make_compilable(diffusion.load(name, file), "torch"), reference, given) < TOLERANCE


def test_hidreams_batch_size_is_not_compiled_in(stock, dynamo):
    reference, compiled = (
        stock("hidream"),
        torch.compile(make_compilable(stock("hidream")), fullgraph=True, backend="eager"),
    )
    for batch in 2, 3, 4, 6, 7:
        assert error(compiled, reference, inputs("hidream", batch)) < TOLERANCE
    assert dynamo() == 2


def test_hidream_still_takes_patches_and_trains(stock):
    reference, model, given = stock("hidream"), make_compilable(stock("hidream")), inputs("hidream", 2, 4, 12)
    names = "hidden_states", "hidden_states_masks", "img_sizes", "img_ids"
    assert (
        error(model, reference, given | dict(zip(names, reference.patchify(given[names[0]]), strict=True))) < TOLERANCE
    )
    assert error(model.train(), reference.train(), given) < TOLERANCE


def test_the_tolerance_shows_wrong_routing(stock):
    model = make_compilable(stock("hidream"))
    experts = model.single_stream_blocks[0].block.ff_i.experts
    experts[0], experts[1] = experts[1], experts[0]
    assert error(model, stock("hidream"), inputs("hidream")) > 2 * TOLERANCE


def test_each_token_goes_to_two_experts_of_four(stock):
    model, rows = stock("hidream"), []
    for expert in model.double_stream_blocks[0].block.ff_i.experts:
        expert.w1.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))  # Hooks carry over.
    make_compilable(model)(**inputs("hidream"))
    assert (len(rows), sum(rows)) == (4, 2 * 16)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.slow
def test_experts_without_a_token(stock, kernels, dynamo):
    reference, mixture = (
        model.double_stream_blocks[0].block.ff_i
        for model in (stock("hidream"), make_compilable(stock("hidream"), kernels))
    )
    x = torch.randn(1, 1, diffusion.WIDTH).repeat(1, 3, 1)
    eager = mixture(x)
    assert (eager - reference(x)).norm() < 0.03 * eager.norm()
    if kernels == "auto":
        assert (torch.compile(mixture, fullgraph=True)(x) - eager).norm() < 0.01 * eager.norm()


def test_routing_is_a_sound_operator():
    choices = torch.tensor([2, 0, 2, 3, 0])
    assert [places.tolist() for places in torch.ops.mllama_gguf.route(choices, 4)] == [[1, 4], [], [0, 2], [3]]
    torch.library.opcheck(route, (choices, 4))


@each_model
def test_repeated_blocks_compile_once_for_each_mix_of_types(name, tmp_path, dynamo):
    settings = {"num_layers": 2, "num_single_layers": 2} | ({"llama_layers": [0, 1, 1, 0]} if name == "hidream" else {})
    file = diffusion.make(name, tmp_path, types=[Q.Q8_0], **settings)
    model = make_compilable(diffusion.load(name, file))
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1):  # The blocks must make their own room.
        assert error(model, diffusion.load(name, file), inputs(name)) < TOLERANCE
        assert dynamo() <= 3
        assert error(model, diffusion.load(name, file), inputs(name, 2, 4, 12)) < TOLERANCE
        assert torch._dynamo.config.recompile_limit == 1


@each_model
def test_only_the_instance_changes(stock, name):
    kinds = [kind for module in (hidream, stock_gguf) for kind in vars(module).values() if isinstance(kind, type)]
    kinds.append(diffusion.MODELS[name][0])
    other, model = stock(name), stock(name)
    want, random_state = other(**inputs(name)).sample, torch.get_rng_state()
    before = [dict(vars(kind)) for kind in kinds]

    assert make_compilable(model) is model
    assert [dict(vars(kind)) for kind in kinds] == before
    assert type(model) is type(other)
    assert model.state_dict().keys() == other.state_dict().keys()
    assert not any(isinstance(module, stock_gguf.GGUFLinear) or module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(other(**inputs(name)).sample, want)


@each_model
def test_a_second_call_only_sets_the_kernels(stock, name):
    model = make_compilable(stock(name))
    modules, want = list(model.modules()), model(**inputs(name)).sample
    wrapped = torch.compile(model)
    assert make_compilable(wrapped) is wrapped
    assert list(model.modules()) == modules
    assert torch.equal(model(**inputs(name)).sample, want)
    assert error(make_compilable(model, "torch"), make_compilable(stock(name), "torch"), inputs(name)) == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_outlives_the_model_which_frees_at_once(stock, clone):
    model = make_compilable(stock("hidream"))
    want, other = model(**inputs("hidream")).sample, clone(model)
    gc.collect()
    gc.disable()
    try:
        alive = weakref.ref(model), weakref.ref(model.double_stream_blocks[0].block.ff_i)
        del model
        assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()
    assert torch.equal(other(**inputs("hidream")).sample, want)
    assert other.x_embedder.proj.weight.quant_shape == (256, 16)


@each_model
def test_offloading_afterwards(stock, name):
    want = make_compilable(stock(name))(**inputs(name)).sample
    sequential, grouped = cpu_offload(make_compilable(stock(name)), torch.device("cpu")), make_compilable(stock(name))
    grouped.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    for model in sequential, grouped:
        assert torch.equal(model(**inputs(name)).sample, want)


@pytest.mark.parametrize("kind", ["leaf_level", "block_level"])
def test_offloading_first_is_refused(stock, kind):
    model = stock("flux")
    model.enable_group_offload(torch.device("cpu"), offload_type=kind, num_blocks_per_group=1)
    with pytest.raises(ValueError, match="before enabling"):
        make_compilable(model)


def test_packed_vectors_and_routers_expand(stock, tmp_path, dynamo):
    reference, stored = stock("hidream"), {}
    for name, weight in reference.named_parameters():
        if weight.is_floating_point() and (weight.ndim == 1 or name.endswith("gate.weight")):
            stored[name] = diffusion.bf16(weight)
            weight.copy_(weight.bfloat16())
    model = make_compilable(diffusion.load("hidream", diffusion.make("hidream", tmp_path, stored)))
    assert error(torch.compile(model, backend="eager", fullgraph=True), reference, inputs("hidream")) < TOLERANCE


def test_a_packed_embedding_stays_packed(stock):
    model, (data, values) = stock("flux"), random_matrix(Q.Q8_0, 5, 32)
    model.table = torch.nn.Embedding(5, 32)
    model.table.weight = stock_gguf.GGUFParameter(data, quant_type=Q.Q8_0)
    assert isinstance(make_compilable(model).table, QuantEmbedding)
    assert torch.equal(model.table(torch.arange(5)), values)
    assert torch.equal(model.dequantize().table.weight, values)


def test_a_dense_hidream_loses_its_breaks_too(stock, dynamo):
    model = stock("hidream").dequantize()
    want = model(**inputs("hidream")).sample
    got = torch.compile(make_compilable(model), backend="eager", fullgraph=True)(**inputs("hidream")).sample
    torch.testing.assert_close(got, want)


def test_a_model_with_nothing_to_change_is_named(stock):
    with pytest.warns(UserWarning, match="no GGUF layer"):
        make_compilable(stock("flux").dequantize())


def test_bad_arguments(stock, pipe):
    with pytest.raises(TypeError, match=r"pipe\.transformer, got MllamaPipeline"):
        make_compilable(pipe)
    with pytest.raises(ValueError, match="kernels must be"):
        make_compilable(stock("flux"), kernels="fast")


_MOE_INFER = hidream.MOEFeedForwardSwiGLU.moe_infer


def _halved(self, x, flat_expert_indices, flat_expert_weights):
    return _MOE_INFER(self, x, flat_expert_indices, flat_expert_weights / 2)


@pytest.mark.parametrize(
    ("owner", "attribute", "value", "message"),
    [
        (diffusers, "__version__", "0.35.1", "too old"),
        (hidream, "MOEFeedForwardSwiGLU", None, "no MOEFeedForwardSwiGLU"),
        (hidream.MOEFeedForwardSwiGLU, "moe_infer", None, "no method moe_infer"),
        (hidream.MOEFeedForwardSwiGLU, "moe_infer", _halved, "outputs differ"),
        (hidream.HiDreamImageTransformer2DModel, "unpatchify", lambda self, x, height, width: x, "unpatchify"),
        (hidream.HiDreamImageTransformer2DModel, "patchify", lambda self, hidden_states: (1, 2), "another way"),
        (stock_gguf.GGUFParameter, "as_tensor", None, "as_tensor"),
    ],
)
def test_another_diffusers_is_refused_before_any_change(stock, monkeypatch, owner, attribute, value, message):
    model = stock("hidream")
    modules = list(model.modules())
    if value is None:
        monkeypatch.delattr(owner, attribute)
    else:
        monkeypatch.setattr(owner, attribute, value)
    with pytest.raises(RuntimeError, match=f"does not fit diffusers.*{message}.*pip install"):
        make_compilable(model)
    assert list(model.modules()) == modules
    assert "patchify" not in vars(model)
