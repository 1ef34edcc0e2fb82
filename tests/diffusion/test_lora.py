"""LoRA through the pipelines' own loaders, against the same LoRA on diffusers' layers."""

import inspect

import diffusers
import pytest
import torch
from accelerate import cpu_offload

from mllama_gguf import make_compilable
from support import diffusion
from support.diffusion import TOLERANCE, error, inputs

PIPELINES = {"hidream": diffusers.HiDreamImagePipeline, "flux": diffusers.FluxPipeline}
SCALE = {"hidream": "attention_kwargs", "flux": "joint_attention_kwargs"}
TARGETS = "to_q", "to_v", "experts.1.w1", "experts.2.w2", "proj_mlp", "context_embedder", "final_layer.linear"
each_model = pytest.mark.parametrize("name", diffusion.MODELS)


def around(name, model):
    """A pipeline with only its transformer."""
    kind = PIPELINES[name]
    return kind(**dict.fromkeys(inspect.signature(kind).parameters) | {"transformer": model})


def lora(model, targets=TARGETS, extra_inputs=0):
    generator, weights = torch.Generator().manual_seed(0), {}
    for path, layer in model.named_modules():
        if path.endswith(targets):
            shapes = {"A": (4, layer.in_features + extra_inputs), "B": (layer.out_features, 4)}
            for part, shape in shapes.items():
                weights[f"transformer.{path}.lora_{part}.weight"] = torch.randn(shape, generator=generator) * 0.1
    return weights


def adapted(name, model, **options):
    around(name, model).load_lora_weights(lora(model, **options), adapter_name="style")
    return model


@each_model
@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_compiles_scales_and_unloads(stock, name, order, dynamo):
    reference, given = adapted(name, stock(name)), inputs(name, batch=2)
    assert error(reference, stock(name), given) > 10 * TOLERANCE
    if order == "before":
        model = make_compilable(adapted(name, stock(name)))
    else:
        model = adapted(name, make_compilable(stock(name)))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if order == "after" else "eager")
    assert error(compiled, reference, given) < TOLERANCE
    assert error(model, reference, given, **{SCALE[name]: {"scale": 0.5}}) < TOLERANCE

    for each in model, reference:
        around(name, each).set_adapters("style", 0.25)
    assert error(model, reference, given) < TOLERANCE
    around(name, model).unload_lora_weights()
    assert error(model, make_compilable(stock(name)), given) == 0


def test_a_lora_on_the_experts_counts(stock):
    reference = adapted("hidream", stock("hidream"), targets=("w1", "w2"))
    model = adapted("hidream", make_compilable(stock("hidream")), targets=("w1", "w2"))
    assert error(model, reference, inputs("hidream")) < TOLERANCE < error(model, stock("hidream"), inputs("hidream"))


def test_an_adapter_has_the_compute_type(stock):
    model = adapted("flux", make_compilable(stock("flux")).to(torch.bfloat16))
    assert model.transformer_blocks[0].attn.to_q.lora_A["style"].weight.dtype == torch.bfloat16


def test_a_lora_after_layerwise_casting(stock):
    reference, model = stock("flux"), make_compilable(stock("flux"))
    for each in reference, model:
        each.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        adapted("flux", each, targets=("to_q", "to_v"))
    assert error(model, reference, inputs("flux")) < TOLERANCE


def test_a_control_lora_widens_a_packed_layer(stock):
    options = {"targets": ("x_embedder",), "extra_inputs": 32}
    reference, model = (adapted("flux", each, **options) for each in (stock("flux"), make_compilable(stock("flux"))))
    given = inputs("flux")
    given["hidden_states"] = given["hidden_states"].repeat(1, 1, 2)
    assert error(model, reference, given) < TOLERANCE


def test_the_marker_survives_moving_and_offloading(stock):
    model = make_compilable(stock("flux"))
    weight = model.x_embedder.weight
    assert type(weight).__torch_function__ is torch.nn.Parameter.__torch_function__
    assert weight.to("meta").quant_shape == (256, 32)
    cpu_offload(model, torch.device("cpu"))(**inputs("flux"))
    assert (type(model.x_embedder.weight).__name__, model.x_embedder.weight.quant_shape) == ("GGUFParameter", (256, 32))


@each_model
def test_fusing_is_explained_and_works_once_dequantized(stock, name):
    model = adapted(name, make_compilable(stock(name), kernels="torch"))
    pipe, want = around(name, model), model(**inputs(name)).sample
    with pytest.raises(ValueError, match=r"Cannot fuse a LoRA into \S+, whose weight is packed.*dequantize\(\)"):
        pipe.fuse_lora(lora_scale=0.5)
    assert torch.equal(model(**inputs(name)).sample, want)

    model.dequantize()
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    assert all(weight.is_floating_point() for weight in model.parameters())
    torch.testing.assert_close(model(**inputs(name)).sample, want)


def test_a_lora_on_dense_layers_alone_fuses(stock):
    model = adapted("flux", make_compilable(stock("flux"), kernels="torch"), targets=("context_embedder",))
    pipe, want = around("flux", model), model(**inputs("flux")).sample
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    torch.testing.assert_close(model(**inputs("flux")).sample, want)


def test_only_the_named_adapters_stand_in_the_way_of_fusing(stock):
    model = adapted("flux", make_compilable(stock("flux")))
    pipe = around("flux", model)
    pipe.load_lora_weights(lora(stock("flux"), ("context_embedder",)), adapter_name="dense")
    pipe.fuse_lora(adapter_names=["dense"])
    assert model.context_embedder.merged_adapters == ["dense"]
    with pytest.raises(ValueError, match="Cannot fuse"):
        pipe.fuse_lora(adapter_names=["style"])


def test_a_lora_trains(stock):
    gradients = []
    for model in stock("flux"), make_compilable(stock("flux"), kernels="torch"), make_compilable(stock("flux")):
        weight = adapted("flux", model).transformer_blocks[0].attn.to_v.lora_A["style"].weight.requires_grad_()
        with torch.enable_grad():
            gradients += torch.autograd.grad(model(**inputs("flux")).sample.square().sum(), weight)
    theirs, exact, rounded = gradients
    assert (exact - theirs).norm() < TOLERANCE * theirs.norm()
    assert (rounded - theirs).norm() < 0.02 * theirs.norm()
