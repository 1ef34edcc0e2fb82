"""What people do to a transformer in diffusers, done to a packed one and to its dense twin."""

import copy
import pickle
from functools import partial

import diffusers
import gguf
import peft
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from gguf import GGMLQuantizationType as Q
from torch.utils._pytree import tree_leaves, tree_map_only

from mllama_gguf import GGUFError, load_model, load_text_encoder, load_transformer, make_compilable
from mllama_gguf.quant import QuantLinear
from support import relative_error
from support.encoders import write_encoder, write_t5
from support.families import FAMILIES
from support.llama import make as make_llama
from support.transformer_files import config_of, dense, output, write_model

FLUX, FLUX_2, WAN = "FluxTransformer2DModel", "Flux2Transformer2DModel", "WanTransformer3DModel"
Z_IMAGE, QWEN, HIDREAM = (f"{name}Transformer2DModel" for name in ("ZImage", "QwenImage", "HiDreamImage"))
TOLERANCE, HALF_TOLERANCE = 1e-4, 5e-3
# Layers whose product then passes float16's range. A power of two leaves Q8_0 exact.
LOUD = {
    Z_IMAGE: ("w1.weight", "w3.weight"),
    QWEN: ("net.0.proj.weight", "net.2.weight", "to_v.weight", "to_out.0.weight"),
    HIDREAM: ("w1.weight", "w3.weight"),
}


@pytest.fixture
def twins(tmp_path):
    def make(name, *, loud=(), **options):
        reference = dense(name)
        for key, weight in reference.state_dict().items():
            weight.mul_(1024 if key.endswith(loud) else 1)
        file = write_model(tmp_path / "a.gguf", reference.state_dict())
        return reference, load_transformer(file, config=config_of(name), **{"kernels": "torch"} | options)

    return make


def rounded_inputs(name, dtype):
    """Rounding a timestep alone moves the result by 2%. Pipelines give those, the vectors here, in float32."""

    def rounded(x):
        return x.half().to(dtype if x.ndim > 1 else x.dtype) if x.is_floating_point() else x

    return tree_map_only(torch.Tensor, rounded, FAMILIES[name].inputs())


def full_output(model, name):
    return tree_leaves(model(**rounded_inputs(name, torch.float32)))[0].flatten()


def half_output(model, name):
    (out,) = tree_leaves(model(**rounded_inputs(name, torch.float16)))
    assert out.dtype == model.dtype == torch.float16
    return out.float().flatten()


def adapt(config, *models):
    for model in models:
        torch.manual_seed(0)
        model.add_adapter(copy.deepcopy(config))


@pytest.mark.parametrize("name", LOUD)
def test_float16_does_not_overflow(twins, name, tmp_path):
    reference, model = twins(name, loud=LOUD[name], dtype=torch.float16)
    want = full_output(reference, name)
    assert not relative_error(half_output(reference.half(), name), want) < 10 * HALF_TOLERANCE
    for each in model, copy.deepcopy(model).cpu(), pickle.loads(pickle.dumps(model)).float().to(torch.float16):
        assert relative_error(half_output(each, name), want) < HALF_TOLERANCE
    assert relative_error(full_output(model.float(), name), want) < HALF_TOLERANCE  # Its dense weights stay rounded.
    assert torch.float16 not in {weight.dtype for weight in model.parameters()}
    assert relative_error(half_output(model.half().dequantize(), name), want) < HALF_TOLERANCE
    model.save_pretrained(tmp_path / "dense")
    again = type(model).from_pretrained(tmp_path / "dense", dtype=torch.float16)
    assert relative_error(half_output(again, name), want) < HALF_TOLERANCE


def test_float16_with_a_lora_and_the_kernels(twins):
    reference, model = twins(Z_IMAGE, loud=LOUD[Z_IMAGE], kernels="auto")
    adapt(peft.LoraConfig(r=2, target_modules=["w2"], init_lora_weights=False), reference, model)
    assert relative_error(half_output(model.half(), Z_IMAGE), full_output(reference, Z_IMAGE)) < 0.05


def test_float16_in_a_model_that_diffusers_loaded(twins, tmp_path):
    reference, _ = twins(QWEN, loud=LOUD[QWEN])
    reference.save_config(tmp_path)
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float16)
    model = type(reference).from_single_file(
        str(tmp_path / "a.gguf"), config=str(tmp_path), quantization_config=settings, dtype=torch.float16
    )
    assert (
        relative_error(half_output(make_compilable(model, "torch"), QWEN), full_output(reference, QWEN))
        < HALF_TOLERANCE
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", LOUD)
def test_float16_compiles(twins, name, dynamo):
    reference, model = twins(name, loud=LOUD[name], dtype=torch.float16)
    want = full_output(reference, name)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert relative_error(half_output(compiled, name), want) < HALF_TOLERANCE
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert relative_error(half_output(model, name), want) < HALF_TOLERANCE


@pytest.mark.parametrize("how", ["outside", "compile", "compile_repeated_blocks"])
@pytest.mark.parametrize("name", [FLUX, HIDREAM])
def test_compiled_groups_of_several_blocks_are_refused(twins, name, how):
    torch.compiler.reset()
    reference, model = twins(name)
    model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=2)
    assert relative_error(output(model, name), output(reference, name)) < TOLERANCE
    if how == "outside":
        model = torch.compile(model, backend="eager")
    else:
        getattr(model, how)(backend="eager")
    for _ in range(2):
        with pytest.raises(ValueError, match="num_blocks_per_group=1"):
            output(model, name)


@pytest.mark.parametrize("kind", ["t5", "gemma3", "llama", "load_model"])
def test_so_are_those_of_transformers_models(tmp_path, kind):
    torch.compiler.reset()
    file = tmp_path / "a.gguf"
    make_llama(file) if kind == "llama" else write_encoder(file, "qwen3" if kind == "load_model" else kind)
    model = load_model(file, device="cpu")[0].get_decoder() if kind == "load_model" else load_text_encoder(file)[0]
    apply_group_offloading(getattr(model, "encoder", model), torch.device("cpu"), num_blocks_per_group=2)
    model(ids := torch.tensor([[3, 4]]))
    model.compile(backend="eager")
    with pytest.raises(ValueError, match="num_blocks_per_group=1"):
        model(ids)


@pytest.mark.parametrize("kind", [peft.LoKrConfig, peft.LoHaConfig])
def test_lokr_and_loha(twins, kind, dynamo):
    reference, model = twins(FLUX)
    plain = output(reference, FLUX)
    adapt(kind(r=4, target_modules=["to_q", "proj_mlp"], init_weights=False), reference, model)
    want = output(reference.eval(), FLUX)
    for each in model.eval(), pickle.loads(pickle.dumps(model)):
        assert relative_error(output(each, FLUX), want) < TOLERANCE < relative_error(plain, want) / 10
    ours, theirs = (each.single_transformer_blocks[0].proj_mlp for each in (model, reference))
    x = torch.randn(3, ours.in_features)
    assert relative_error(torch.compile(ours, fullgraph=True, backend="eager")(x), theirs(x)) < TOLERANCE
    with torch.enable_grad():
        got, wanted = (
            torch.autograd.grad(each(x).square().sum(), [p for p in each.parameters() if p.requires_grad])
            for each in (ours, theirs)
        )
    torch.testing.assert_close(got, wanted)
    for fuse in model.fuse_lora, ours.merge:
        with pytest.raises(ValueError, match="packed"):
            fuse()
    model.dequantize().fuse_lora()
    assert relative_error(output(model, FLUX), want) < TOLERANCE


def test_a_lokr_file_for_fused_projections(twins):
    reference, model = twins(FLUX_2)
    plain, width = output(reference, FLUX_2), reference.inner_dim
    factors = {"w1": torch.randn(4, 4), "w2": torch.randn(3 * width // 4, width // 4) * 0.1}
    weights = {f"diffusion_model.double_blocks.0.img_attn.qkv.lokr_{name}": each for name, each in factors.items()}
    pipes = [diffusers.Flux2Pipeline(None, None, None, None, each) for each in (reference, model)]
    for pipe in pipes:
        pipe.load_lora_weights(dict(weights))
    want = output(reference, FLUX_2)
    assert relative_error(output(model, FLUX_2), want) < TOLERANCE < relative_error(plain, want) / 10
    pipes[1].unload_lora_weights()
    assert relative_error(output(model, FLUX_2), plain) < TOLERANCE


@pytest.mark.parametrize("name", [FLUX, WAN, "SD3Transformer2DModel", "UNet2DConditionModel"])
def test_fused_projections_stay_packed(twins, name, monkeypatch):
    if name.startswith("SD3"):  # With those of SD3.5 Medium, diffusers' fused processor fails on dense weights too.
        monkeypatch.setitem(FAMILIES[name].config, "dual_attention_layers", [])
    reference, model = twins(name)
    for each in reference, model, model:
        each.fuse_qkv_projections()
    assert model.state_dict().keys() == reference.state_dict().keys()
    fused = [layer for path, layer in model.named_modules() if path.endswith("kv")]
    assert {isinstance(layer, QuantLinear) for layer in fused} == {True}
    assert relative_error(output(model, name), output(reference, name)) < TOLERANCE
    model.unfuse_qkv_projections()
    assert relative_error(output(model, name), output(reference, name)) < TOLERANCE


def test_projections_of_two_types_are_not_fused(tmp_path):
    state, name = dense(FLUX).state_dict(), "single_transformer_blocks.0.attn.to_v.weight"
    file = write_model(tmp_path / "a.gguf", state, tensors={name: (gguf.quantize(state[name].numpy(), Q.Q4_0), Q.Q4_0)})
    model = load_transformer(file, config=config_of(FLUX))
    with pytest.raises(ValueError, match="packed and differ in type"):
        model.fuse_qkv_projections()
    assert model.state_dict().keys() == state.keys()


def test_a_controlnet_needs_dense_weights(twins):
    reference, model = twins(FLUX)
    sizes = {name: reference.config[name] for name in ("attention_head_dim", "num_attention_heads")}
    sizes |= {"num_layers": 1, "num_single_layers": 1}
    with pytest.raises(ValueError, match=r"from_transformer cannot copy .* packed"):
        diffusers.FluxControlNetModel.from_transformer(model, **sizes)
    diffusers.FluxControlNetModel.from_transformer(model, **sizes, load_weights_from_transformer=False)
    controlnet = diffusers.FluxControlNetModel.from_transformer(model.dequantize(), **sizes)
    assert torch.equal(controlnet.context_embedder.weight, reference.context_embedder.weight)


def test_a_file_that_was_written_over_is_noticed(twins, tmp_path):
    _, model = twins(FLUX)
    write_t5(tmp_path / "t5.gguf")
    make_llama(tmp_path / "llama.gguf")
    calls = {"a.gguf": lambda: output(model, FLUX)}
    for name in "t5.gguf", "llama.gguf":
        calls[name] = partial(load_text_encoder(tmp_path / name)[0], torch.tensor([[3, 4]]))
    for name, call in calls.items():
        call()
        with (tmp_path / name).open("ab") as file:
            file.write(b"0")
        with pytest.raises(GGUFError, match=f"{name} has changed since it was loaded"):
            call()
