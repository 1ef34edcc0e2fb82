"""What converters do to a transformer's tensors, and the models that only resemble a published one."""

import re

import diffusers
import numpy as np
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf import GGUFError, load_transformer
from mllama_gguf.diffusion.key_converters import tensors_of
from mllama_gguf.diffusion.layers import UnalignedLinear
from mllama_gguf.diffusion.loader import checked_model
from mllama_gguf.loaders import FileOptions, open_model
from mllama_gguf.loaders.parts import parts_of
from mllama_gguf.quant import dequantize, quantize
from support import relative_error
from support.families import FAMILIES, PUBLISHED
from support.files import rewrite
from support.transformer_files import config_of, dense, output, write_hollow, write_model

FLUX, QWEN, UNET = "FluxTransformer2DModel", "QwenImageTransformer2DModel", "UNet2DConditionModel"
PREFIX, MARKER = "model.diffusion_model.", "__index_timestep_zero__"
TOLERANCE = 1e-4


def load(name, file, **settings):
    return load_transformer(file, config=config_of(name) | settings, kernels="torch")


def hollow(path, shapes):
    return open_model(write_hollow(path, shapes), FileOptions())


def shapes_of(published, **settings):
    name, config = PUBLISHED[published]
    with torch.device("meta"):
        state = getattr(diffusers, name)(**config | settings).state_dict()
    return {key: tuple(each.shape) for key, each in state.items()}


@pytest.mark.parametrize(("comfy", "marker"), [(False, ""), (True, PREFIX), (True, ""), (False, PREFIX)])
def test_the_editing_marker_counts_with_a_config(tmp_path, monkeypatch, comfy, marker):
    plain, config = dense(QWEN), config_of(QWEN) | {"zero_cond_t": False}
    monkeypatch.setitem(FAMILIES[QWEN].config, "zero_cond_t", True)
    file = write_model(
        tmp_path / "a.gguf", plain.state_dict(), comfy=comfy, tensors={marker + MARKER: np.ones(0, "f4")}
    )
    given = FAMILIES[QWEN].inputs() | {"img_shapes": [[(1, 1, 3), (1, 1, 3)]]}
    want, model = dense(QWEN)(**given)[0], load(QWEN, file, **config)
    assert relative_error(model(**given)[0], want) < TOLERANCE < relative_error(plain(**given)[0], want)
    model.save_pretrained(tmp_path / "saved")
    assert load_transformer(tmp_path / "saved").config.zero_cond_t


@pytest.mark.parametrize(
    ("published", "variant"),
    [
        ("Qwen-Image", {"use_additional_t_cond": True, "use_layer3d_rope": True}),
        ("Wan2.1-I2V-14B", {"pos_embed_seq_len": 514}),
    ],
)
def test_a_variants_own_tensor_counts_with_and_without_a_config(tmp_path, published, variant):
    (name, config), file = (
        PUBLISHED[published],
        hollow(tmp_path / "a.gguf", shapes_of(published, num_layers=1, **variant)),
    )
    for given in None, config | {"_class_name": name, "num_layers": 1}:
        assert variant.items() <= dict(checked_model(file, given)[0].config).items()


def test_a_marker_that_we_do_not_know_is_refused(tmp_path):
    file = write_model(tmp_path / "a.gguf", dense(QWEN).state_dict(), comfy=True, tensors={"__x0__": np.ones(0, "f4")})
    with pytest.raises(GGUFError, match="__x0__ has no place"):
        load(QWEN, file)


@pytest.mark.parametrize(
    ("published", "settings", "fault"),
    [
        ("Qwen-Image", {"patch_size": 1, "in_channels": 128, "out_channels": 128}, "in_channels is 128"),  # Mage-Flow.
        ("FLUX.2-klein-4B", {"in_channels": 64}, "in_channels is 64"),
        ("Wan2.1-T2V-1.3B", {"patch_size": (1, 1, 1)}, r"patch_size is \[1, 1, 1\]"),
    ],
)
def test_a_model_that_borrows_a_familys_layers_is_not_taken_for_it(tmp_path, published, settings, fault):
    with pytest.raises(GGUFError, match=f"this is no published .*{fault}.*Pass config="):
        checked_model(hollow(tmp_path / "a.gguf", shapes_of(published, num_layers=1, **settings)))


def test_lumina_is_not_called_z_image(tmp_path):
    name = "Lumina2Transformer2DModel"
    with pytest.raises(GGUFError, match="its tensors are not those of"):
        load_transformer(write_model(tmp_path / "a.gguf", FAMILIES[name].original(dense(name).state_dict())))


@pytest.mark.parametrize("name", [FLUX, "ChromaTransformer2DModel", "Flux2Transformer2DModel"])
def test_a_norms_scale_may_be_called_its_weight(tmp_path, name):
    reference = dense(name)
    state = FAMILIES[name].original(reference.state_dict())
    renamed = {re.sub(r"\.scale$", ".weight", key): each for key, each in state.items()}
    assert renamed.keys() != state.keys()
    model = load(name, write_model(tmp_path / "a.gguf", renamed))
    assert relative_error(output(model, name), output(reference, name)) < TOLERANCE


def test_the_prompt_modulation_of_ltx_2_3(tmp_path, monkeypatch):
    name = "LTX2VideoTransformer3DModel"
    for setting in "gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod":
        monkeypatch.setitem(FAMILIES[name].config, setting, True)
    reference = dense(name)
    state = FAMILIES[name].original(reference.state_dict())
    state = {key.replace("prompt_adaln.", "prompt_adaln_single."): each for key, each in state.items()}
    model, sigma = load(name, write_model(tmp_path / "a.gguf", state)), torch.tensor([400.0])
    assert relative_error(output(model, name, sigma=sigma), output(reference, name, sigma=sigma)) < TOLERANCE


@pytest.mark.parametrize("name", ["HunyuanVideoTransformer3DModel", "WanVACETransformer3DModel"])
def test_five_dimensions_that_are_folded_to_four(tmp_path, name):
    reference = dense(name)
    state = FAMILIES[name].original(reference.state_dict())
    folded = {key: each.flatten(0, 1) for key, each in state.items() if each.ndim == 5}
    model = load(name, write_model(tmp_path / "a.gguf", state | folded))
    assert folded
    assert relative_error(output(model, name), output(reference, name)) < TOLERANCE


@pytest.mark.parametrize("published", ["Wan2.2-I2V-A14B", "Wan2.2-TI2V-5B"])
def test_a_folded_wan_is_recognised(tmp_path, published):
    shapes = shapes_of(published, num_layers=1, text_dim=32)
    width, channels, *patch = shapes["patch_embedding.weight"]
    file = hollow(tmp_path / "a.gguf", shapes | {"patch_embedding.weight": (width * channels, *patch)})
    assert checked_model(file)[0].config.in_channels == channels


def test_a_whole_checkpoint_gives_each_part_its_tensors(tmp_path):
    others = {
        "first_stage_model.decoder.conv_in.bias": ("vae", "decoder.conv_in.bias"),
        "cond_stage_model.transformer.text_model.bias": ("clip_l", "text_model.bias"),
        "cond_stage_model.1.transformer.text_model.bias": ("clip_g", "text_model.bias"),
        "text_encoders.t5xxl.transformer.shared.weight": ("t5xxl", "shared.weight"),
        "text_encoders.llm.model.norm.weight": ("llm", "model.norm.weight"),
        "model.high_noise_diffusion_model.head.bias": ("high_noise", "head.bias"),
        "model_sampling.sigmas": ("", "model_sampling.sigmas"),
    }
    reference, tensors = dense(FLUX), dict.fromkeys(others, np.ones(4, "f4"))
    file = write_model(
        tmp_path / "a.gguf", FAMILIES[FLUX].original(reference.state_dict()), comfy=True, tensors=tensors
    )
    parts = parts_of(open_model(file, FileOptions()))
    assert {(part, *each.tensors) for part, each in parts.items() if part != "transformer"} == set(others.values())
    assert relative_error(output(load(FLUX, file), FLUX), output(reference, FLUX)) < TOLERANCE


@pytest.mark.parametrize("prefix", ["", PREFIX, "diffusion_model.", "model.high_noise_diffusion_model."])
def test_a_transformers_prefixes(tmp_path, prefix):
    assert [*tensors_of(hollow(tmp_path / "a.gguf", {f"{prefix}head.bias": (4,), "vae.bias": (4,)}))] == ["head.bias"]


@pytest.fixture
def unaligned(tmp_path):
    """A UNet, and its file with the matrices in rows of 256, as ComfyUI-GGUF stores them for the K types."""
    reference, stored, keys = dense(UNET), {}, {}
    state = FAMILIES[UNET].original(reference.state_dict())
    for name, weight in state.items():
        if weight.ndim == 2 and weight.shape[1] % 256:
            packed = quantize(weight.reshape(-1, 256), Q.Q4_K)
            weight.copy_(dequantize(packed, Q.Q4_K).view_as(weight))
            stored[name], keys[f"comfy.gguf.orig_shape.{name}"] = (packed.numpy(), Q.Q4_K), list(weight.shape)
    return reference, rewrite(write_model(tmp_path / "a.gguf", state, tensors=stored), tmp_path / "b.gguf", keys)


def test_blocks_that_cross_rows_stay_packed(unaligned, tmp_path):
    reference, file = unaligned
    want, model = output(reference, UNET), load(UNET, file)
    model.save_pretrained(tmp_path / "saved")
    for each in model, load_transformer(tmp_path / "saved", kernels="torch"):
        layers = [layer for layer in each.modules() if isinstance(layer, torch.nn.Linear)]
        assert all(layer.weight.dtype == torch.uint8 for layer in layers)
        assert any(isinstance(layer, UnalignedLinear) for layer in layers)
        assert relative_error(output(each, UNET), want) < TOLERANCE
    model.fuse_qkv_projections()
    assert relative_error(output(model, UNET), want) < TOLERANCE
    assert relative_error(output(model.dequantize(), UNET), want) < TOLERANCE


def test_blocks_that_cross_rows_take_a_lora_and_compile(unaligned):
    reference, file = unaligned
    model = load(UNET, file)
    for each in reference, model:
        torch.manual_seed(0)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    assert relative_error(output(model, UNET), output(reference, UNET)) < TOLERANCE
    ours, theirs = (each.mid_block.attentions[0].transformer_blocks[0].attn1 for each in (model, reference))
    x = torch.randn(1, 5, 64)
    assert relative_error(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), theirs(x)) < TOLERANCE


@pytest.mark.slow
def test_blocks_that_cross_rows_compile_whole(unaligned):
    reference, file = unaligned
    compiled = torch.compile(load(UNET, file), fullgraph=True, backend="eager")
    assert relative_error(output(compiled, UNET), output(reference, UNET)) < TOLERANCE
