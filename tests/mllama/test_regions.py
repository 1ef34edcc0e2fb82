"""Whole-model compiling by kind of layer."""

from collections import Counter

import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.dynamo import room_for_variants
from mllama_gguf.mllama.backends.regions import REUSES_REGIONS
from mllama_gguf.mllama.text import rotations
from mllama_gguf.quant import QuantLinear
from support import adapters, logits_of_each_step, noise_for, relative_error, tiny
from support.allocations import allocations, peak_bytes
from support.blocks import random_matrix

with_regions = pytest.mark.skipif(not REUSES_REGIONS, reason="this torch gets a flat graph")
QUESTION = "What is this?", noise_for(1, 2)


def region_calls(graph):
    """How often each is called, most first."""
    nodes = graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
    return sorted(Counter(node.args[1] for node in nodes).values(), reverse=True)


@torch.no_grad()
def assert_logits_as_eager(pipe, **options):
    """Called directly, the model takes its whole tower in one graph."""
    inputs = pipe.processor(text="<|image|>Hi", images=QUESTION[1])
    want = pipe.model(**inputs).logits
    with room_for_variants():
        assert relative_error(torch.compile(pipe.model, **options)(**inputs).logits, want) < 2e-5


def assert_answers_as_eager(pipe, **options):
    want = logits_of_each_step(pipe, *QUESTION)
    pipe.reset()
    pipe.model = torch.compile(pipe.model, **options)
    assert relative_error(logits_of_each_step(pipe, *QUESTION), want) < 2e-5


@with_regions
def test_layers_of_a_kind_share_their_regions(pipe, graphs):
    assert_logits_as_eager(pipe, fullgraph=True)
    assert_answers_as_eager(pipe, fullgraph=True)
    text, vision = pipe.model.text_config, pipe.model.v.config
    cross = len(text.cross_layers)
    direct, *_, prefill, decode = map(region_calls, graphs)
    assert direct == sorted([vision.layers + vision.global_layers, cross, *prefill], reverse=True)
    assert prefill == decode == [text.layers - cross, text.layers - cross, cross]


@pytest.mark.parametrize("kernels", ["torch", "auto"])
@with_regions
@pytest.mark.slow
def test_types_of_one_size_stay_apart(load, graphs, kernels):
    pipe = load(kernels=kernels)
    for layer, qtype in zip(pipe.model.v.blk, [Q.Q4_0, Q.IQ4_NL, Q.Q4_0], strict=True):
        layer.attn_k = QuantLinear(random_matrix(qtype, 64, 64)[0], qtype, kernels=kernels)
    assert_logits_as_eager(pipe, fullgraph=True)
    assert region_calls(graphs[0]).count(2) == 3  # The Q4_0 layers, and cross-attention's two regions.
    assert_answers_as_eager(pipe, fullgraph=True)


@pytest.mark.slow
def test_every_size_dynamic(pipe, graphs):
    assert_answers_as_eager(pipe, fullgraph=True, dynamic=True)
    assert all(map(region_calls, graphs[-2:])) == (torch.__version__ >= "2.14.1")


@pytest.mark.slow
def test_models_with_different_epsilons(load, graphs):
    for eps in 1e-5, 0.1:
        pipe = load()
        for layer in pipe.model.v.blk:
            layer.attn_norm.eps = eps
        assert_logits_as_eager(pipe, fullgraph=True)
        assert_answers_as_eager(pipe, fullgraph=True)
    assert not torch._dynamo.config.specialize_float


def test_layers_compiled_one_by_one_tell_those_types_apart_too(dynamo):
    for qtype in Q.Q4_0, Q.IQ4_NL, Q.Q4_K:
        (packed, weight), x = random_matrix(qtype, 8, 256), torch.randn(1, 256)
        layer = torch.compile(QuantLinear(packed, qtype, kernels="torch"), fullgraph=True, backend="eager")
        assert relative_error(layer(x), x @ weight.T) < 1e-6


@pytest.mark.parametrize("options", [{"options": {"cpp_wrapper": True}}, {"mode": "reduce-overhead"}])
def test_settings_that_take_no_regions_get_a_flat_graph(load, graphs, options):
    with pytest.warns(UserWarning, match="compiling every layer under"):
        assert_logits_as_eager(load(), fullgraph=True, **options)
    assert list(map(region_calls, graphs)) == [[]]


@with_regions
@pytest.mark.slow
def test_a_hook_may_still_break_the_graph(load, graphs):
    pipe, seen = load(), []
    hook = torch.compiler.disable(lambda *_: seen.append(1))
    for layer in pipe.model.v.blk:
        layer.ffn_up.register_forward_hook(hook)
    with pytest.warns(UserWarning, match="compiling each layer with hooks"):
        assert_logits_as_eager(pipe)
    assert_answers_as_eager(pipe)
    seen.clear()
    pipe("And this?", noise_for(1, 1), max_new_tokens=1)
    assert len(seen) == 2 * len(pipe.model.v.blk)  # For its tile, and for an empty one.
    torch._dynamo.utils.counters["graph_break"].clear()


@pytest.mark.slow
@torch.no_grad()
def test_a_decoding_step_copies_no_kv_pool(load, dynamo):
    pipe, steps = load(kernels="torch"), []
    pipe("x" * 2000, raw=True, max_new_tokens=1)
    pipe.model.register_forward_pre_hook(lambda _, __, kwargs: steps.append(kwargs["batch"]), with_kwargs=True)
    pipe("y", raw=True, max_new_tokens=2)
    pool = steps[-1].text.layers[0].keys
    assert 0 < max(allocations(torch.compile(pipe.model.decoder, fullgraph=True), steps[-1])) < pool.nbytes / 4


@pytest.mark.slow
@torch.no_grad()
def test_prefill_expands_one_matrix_at_a_time(load, dynamo):
    model = load(tiny.Q4_K_M, kernels="torch").model
    config, positions = model.text_config, torch.arange(2)[None]
    x, rotation = torch.randn(1, 2, config.width), rotations(positions, config)
    visible = torch.ones(1, 2, 2, dtype=torch.bool)
    for tensor in x, positions, rotation, visible:
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    peak = peak_bytes(torch.compile(model.blk[0], fullgraph=True), x, positions, rotation, visible, None)
    assert 1 < peak / (4 * config.width * config.ffn_width) < 2  # Five of its seven matrices are of that size.


@pytest.mark.slow
def test_adapters_and_gradients(load, dynamo, tmp_path):
    pipe = load(kernels="torch")
    adapters.make(tmp_path, target_modules=["q_proj", "down_proj"])
    pipe.load_lora_weights(tmp_path)
    trained = [weight.requires_grad_() for name, weight in pipe.model.named_parameters() if "lora_" in name]
    inputs, compiled = pipe.processor(text="Hello"), torch.compile(pipe.model, fullgraph=True)
    got, want = (
        torch.autograd.grad(model(**inputs).logits.square().mean(), trained, materialize_grads=True)
        for model in (compiled, pipe.model)
    )
    assert relative_error(*(torch.cat([each.flatten() for each in side]) for side in (got, want))) < 2e-5
