"""A compiled model follows each change of its LoRAs, and compiles nothing for one that keeps their shapes."""

import copy
import gc
import inspect
import pickle
import weakref

import diffusers
import peft
import pytest
import torch

from mllama_gguf import load_transformer, make_compilable
from support import relative_error
from support.diffusion import inputs
from support.families import FAMILIES
from support.sized_inputs import FORMS
from support.transformer_files import config_of, dense, output, write_model

TARGETS = "to_q", "proj_mlp", "context_embedder", "x_embedder"


def around(model):
    parts = dict.fromkeys(inspect.signature(diffusers.FluxPipeline).parameters)
    return diffusers.FluxPipeline(**parts | {"transformer": model})


def lora(model, seed, rank=4):
    generator, weights = torch.Generator().manual_seed(seed), {}
    for path, layer in model.named_modules():
        if path.endswith(TARGETS):
            for part, shape in ("A", (rank, layer.in_features)), ("B", (layer.out_features, rank)):
                weights[f"transformer.{path}.lora_{part}.weight"] = torch.randn(shape, generator=generator) * 0.1
    return weights


def changes(pipe, loras, *, prepared):
    """Each step yields the keywords of the call that follows it."""
    if prepared:
        pipe.enable_lora_hotswap(target_rank=4, check_compiled="ignore")
    pipe.load_lora_weights(dict(loras[0]), "a")
    yield {}
    pipe.load_lora_weights(dict(loras[3 if prepared else 1]), "a", hotswap=True)
    yield {}
    for scale in 0.5, 0.0, -1:
        pipe.set_adapters("a", scale)
        yield {}
    for scale in 0.3, 1.0, 0.0, 2.0:
        yield {"joint_attention_kwargs": {"scale": scale}}
    yield {"joint_attention_kwargs": None}
    pipe.unload_lora_weights()
    pipe.load_lora_weights(dict(loras[2]), "b")
    yield {}
    pipe.load_lora_weights(dict(loras[0]), "c")
    pipe.set_adapters("c", 0.7)
    yield {}
    pipe.set_adapters("b")
    yield {}
    pipe.delete_adapters("b")
    pipe.set_adapters("c")
    yield {}


@pytest.mark.parametrize(
    ("form", "prepared", "backend"),
    [
        ("whole", False, "eager"),
        pytest.param("blocks", True, "eager", marks=pytest.mark.slow),
        pytest.param("in place", True, "aot_eager", marks=pytest.mark.slow),
        pytest.param("blocks", False, "inductor", marks=pytest.mark.slow),
    ],
)
def test_scales_and_swaps_compile_nothing(stock, dynamo, form, prepared, backend):
    model, reference = make_compilable(stock("flux")), make_compilable(stock("flux"))
    loras = [*(lora(model, seed) for seed in range(3)), lora(model, 3, rank=2)]
    compiled, counts, before = FORMS[form](model, fullgraph=True, backend=backend), [], None
    steps = (changes(around(each), loras, prepared=prepared) for each in (model, reference))
    for keywords, _ in zip(*steps, strict=True):
        got, want = (each(**inputs("flux"), **keywords).sample for each in (compiled, reference))
        assert relative_error(got, want) <= (5e-3 if backend == "inductor" else 0)  # Activations are rounded to 8 bits.
        assert before is None or relative_error(want, before) > 0.02
        before = want
        counts.append(dynamo())
    assert counts == [2 if form == "blocks" else 1] * len(counts)


def adapted(name, folder, **settings):
    """Our model, and the dense one with the same adapters under peft's own layers."""
    reference = dense(name)
    model = load_transformer(write_model(folder / "a.gguf", reference.state_dict()), config=config_of(name))
    for each in model, reference:
        torch.manual_seed(0)
        for adapter in "ab":
            each.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, **settings), adapter)
    return model, reference


def test_every_way_of_writing_to_a_layer_reaches_its_graph(tmp_path, dynamo):
    name = "UNet2DConditionModel"
    model, reference = adapted(name, tmp_path, target_modules=["conv_in"])
    layer, theirs = pickle.loads(pickle.dumps(copy.deepcopy(model.conv_in))), reference.conv_in
    assert type(theirs) is peft.tuners.lora.Conv2d
    compiled, x = torch.compile(lambda x: layer(x), fullgraph=True, backend="eager"), FAMILIES[name].inputs()["sample"]
    other = torch.nn.Conv2d(2, 32, 1, bias=False)
    for write in (
        lambda each: each.scaling.update(b=0.3),
        lambda each: setattr(each, "scaling", {"a": 2.0, "b": 5.0}),
        lambda each: each.scale_layer(0.5),
        lambda each: each.set_adapter(["a"]),
        lambda each: each.set_adapter("b"),
        lambda each: each.set_submodule("lora_B.b", other),
        lambda each: each.scaling.update(b=torch.tensor(3.0)),
        lambda each: each.scaling["b"].fill_(0.1),
    ):
        before = theirs(x)
        for each in layer, theirs:
            write(each)
        assert torch.equal(compiled(x), theirs(x))
        assert not torch.equal(theirs(x), before)
        assert dynamo() == 1
    for write in lambda each: each.active_adapters.append("a"), lambda each: each.enable_adapters(False):
        for each in layer, theirs:
            write(each)
        assert torch.equal(compiled(x), theirs(x))


@pytest.mark.slow
def test_a_model_that_walks_its_layers_compiles_nothing_for_another_name(tmp_path, dynamo):
    name = "MiniMaxH3Transformer3DModel"
    model, _ = adapted(name, tmp_path, target_modules=["proj_in"])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for adapter in "ab":
        model.set_adapter(adapter)
        assert torch.equal(output(compiled, name), output(model, name))
    assert dynamo() == 1


def test_a_layer_is_freed_at_once_and_keeps_float_scales(tmp_path):
    model, _ = adapted("FluxTransformer2DModel", tmp_path, target_modules=["to_q"])
    attention = model.transformer_blocks[0].attn
    assert [type(scale) for scale in attention.to_q.scaling.values()] == [float, float]
    gc.disable()
    try:
        weight = weakref.ref(attention.to_q.lora_A["b"].weight)
        del attention.to_q
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_compiled_model_trains_at_a_calls_scale(tmp_path, dynamo):
    name, gradients = "FluxTransformer2DModel", []
    model, _ = adapted(name, tmp_path, target_modules=["to_v"])
    weight = model.transformer_blocks[0].attn.to_v.lora_A["b"].weight
    for each in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
        with torch.enable_grad():
            loss = output(each, name, joint_attention_kwargs={"scale": 0.5}).square().sum()
            gradients += torch.autograd.grad(loss, weight)
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_a_calls_scale_inside_a_larger_graph(tmp_path, dynamo):
    name = "FluxTransformer2DModel"
    model, _ = adapted(name, tmp_path, target_modules=["to_v"])
    given, plain = FAMILIES[name].inputs(), output(model, name)

    def step(scale):
        return model(**given, joint_attention_kwargs={"scale": scale})[0]

    compiled = torch.compile(step, fullgraph=True, backend="eager")
    for scale in 0.5, 0.25, 1.0:
        torch.testing.assert_close(compiled(scale), step(scale))
    assert torch.equal(output(model, name), plain)


@pytest.mark.slow
def test_a_fused_lora_comes_out_again_and_a_dense_model_still_shares_its_graph(tmp_path, dynamo):
    name = "FluxTransformer2DModel"
    model = load_transformer(write_model(tmp_path / "a.gguf", dense(name).state_dict()), config=config_of(name))
    pipe = around(model)
    pipe.load_lora_weights(lora(model, 0), "a")
    model.dequantize()
    compiled = torch.compile(model, backend="eager")
    for scale in 0.5, 0:
        pipe.set_adapters("a", scale)
        assert relative_error(output(compiled, name), base := output(model, name)) < 1e-5
    assert dynamo() == 1
    pipe.set_adapters("a", 1)
    model.fuse_lora()
    model.disable_lora()
    assert relative_error(output(compiled, name), base) < 1e-4
    model.unload_lora()
    assert relative_error(output(model, name), base) < 1e-4
    torch._dynamo.utils.counters["graph_break"].clear()
