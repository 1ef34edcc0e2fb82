"""Encoders with no model keys, alone and in whole checkpoints, against transformers' dense models."""

import functools
import re

import gguf
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Q

from mllama_gguf import GGUFError, load_text_encoder
from mllama_gguf.loaders import open_model
from mllama_gguf.loaders.parts import parts_of
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.transformers.encoders import load_part
from support.files import contents, rewrite, write

IDS = torch.randint(3, 70, (2, 12), generator=torch.Generator().manual_seed(0))
DECODER = {"vocab_size": 96, "intermediate_size": 96, "num_hidden_layers": 2, "num_key_value_heads": 1}
DECODER |= {"hidden_size": 256, "num_attention_heads": 2, "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2}
TOWER = {"hidden_size": 64, "intermediate_size": 32, "num_heads": 16, "out_hidden_size": 256, "patch_size": 2}


def empty(family):
    """Small, but with the published values of whatever no shape shows."""
    if family.endswith("t5"):
        kind = transformers.UMT5EncoderModel if family == "umt5" else transformers.T5EncoderModel
        sizes = {"vocab_size": 96, "d_model": 64, "d_ff": 96, "d_kv": 32, "num_heads": 3, "num_layers": 2}
        return kind(kind.config_class(**sizes, feed_forward_proj="gated-gelu"))
    if family.startswith("clip"):
        sizes = {"vocab_size": 96, "intermediate_size": 96, "num_hidden_layers": 2, "eos_token_id": 2}
        if family == "clip_l":
            config = transformers.CLIPTextConfig(**sizes, hidden_size=128, num_attention_heads=2)
            return transformers.CLIPTextModel(config)
        sizes |= {"hidden_size": 832, "num_attention_heads": 13, "projection_dim": 832, "hidden_act": "gelu"}
        return transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**sizes))
    rope = {"rope_type": "default", "rope_theta": 1e6}
    if family == "qwen3":
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**DECODER, head_dim=32, rope_parameters=rope))
    if family == "qwen2vl":
        text = DECODER | {"rope_parameters": rope | {"mrope_section": [16, 24, 24]}}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=TOWER | {"depth": 8})
        return transformers.Qwen2_5_VLForConditionalGeneration(config)
    rope |= {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    tower = TOWER | {"depth": 24, "deepstack_visual_indexes": [5, 11, 17], "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(text_config=DECODER | {"rope_parameters": rope}, vision_config=tower)
    return transformers.Qwen3VLForConditionalGeneration(config)


def stored(tensor):
    if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
        return gguf.quantize(tensor.numpy(), Q.Q8_0), Q.Q8_0
    return (tensor.flatten(0, 1) if tensor.ndim == 5 else tensor).numpy()


@functools.cache
def dense(family):
    torch.manual_seed(0)
    model = empty(family).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2
        weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), scale / (4 if ".q." in name else 1))
        if isinstance(entry := stored(weight), tuple):
            weight.copy_(torch.from_numpy(gguf.dequantize(*entry)))
    return model


def tensors(family, prefix=""):
    return {prefix + name: stored(tensor) for name, tensor in dense(family).state_dict().items()}


def pig(folder, entries):
    return write(folder / "encoder.gguf", {"general.architecture": "pig"}, entries)


def load(file, **options):
    return load_text_encoder(file, kernels="torch", **options)[0]


def assert_same(got, want, ids=IDS, **inputs):
    got, want = (model(input_ids=ids, output_hidden_states=True, **inputs) for model in (got, want))
    for name in "hidden_states", "pooler_output", "text_embeds":
        torch.testing.assert_close(got.get(name), want.get(name), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["t5", "umt5", "qwen3", "qwen2vl", "qwen3vl", "clip_l", "clip_g"])
def test_it_equals_transformers_stays_packed_and_saves(family, tmp_path):
    encoder, tokenizer = load_text_encoder(pig(tmp_path, tensors(family)), kernels="torch")
    assert tokenizer is None
    assert isinstance(encoder, type(dense(family)))
    assert not any(type(module) is torch.nn.Linear for module in encoder.modules())
    encoder.save_pretrained(saved := tmp_path / "saved")
    for each in encoder, load(saved), type(encoder).from_pretrained(saved, kernels="torch"):
        assert type(each) is type(encoder)
        assert_same(each, dense(family))


@pytest.mark.parametrize("family", ["qwen2vl", "qwen3vl"])
def test_a_tower_in_the_same_file(family, tmp_path):
    published = {
        re.sub(r"model\.(?=visual)|language_model\.", "", name): each for name, each in tensors(family).items()
    }
    file = pig(tmp_path, {f"text_encoders.llm.{name}": entry for name, entry in published.items()})
    load(file).save_pretrained(tmp_path / "saved")
    ids = torch.tensor([[5, 7, *[90] * 30, 8, 9]])
    image = {"pixel_values": torch.randn(120, 24), "image_grid_thw": torch.tensor([[1, 2, 60]])}  # Wider than a window.
    for encoder in load(file), load(tmp_path / "saved"):
        assert encoder.config.image_token_id == type(encoder.config)().image_token_id
        for model in encoder, dense(family):
            model.config.image_token_id = 90
        assert_same(encoder, dense(family), ids, mm_token_type_ids=(ids == 90).int(), **image)
    assert not hasattr(load(file, projector=False).model, "visual")


@pytest.mark.parametrize("family", ["umt5", "qwen3"])
def test_llama_cpps_names_and_a_vocabulary(made, family, tmp_path):
    keys, entries = contents(made(family)[0])
    vocabulary = {key: value for key, value in keys.items() if key.startswith("tokenizer.")}
    file = write(tmp_path / "bare.gguf", vocabulary | {"general.architecture": "pig"}, entries)
    encoder, tokenizer = load_text_encoder(file, kernels="torch")
    want, own = load_text_encoder(
        rewrite(made(family)[0], tmp_path / "own.gguf", {"qwen3.rope.freq_base": 1e6}), kernels="torch"
    )
    assert_same(encoder, want)
    assert tokenizer("a cat") == own("a cat")


def test_a_whole_checkpoint_gives_each_part(tmp_path):
    ones = torch.ones(4).numpy()
    others = dict.fromkeys(["model.diffusion_model.x", "vae.x", "stray", "text_encoders.t5.logit_scale"], ones)
    parts = {family: tensors(family, f"text_encoders.{family}.transformer.") for family in ("clip_l", "t5", "qwen3")}
    file = pig(tmp_path, others | parts["clip_l"] | parts["t5"])
    assert_same(load(file), dense("t5"))
    options = LoadOptions.of_component(kernels="torch")
    assert_same(load_part(parts_of(open_model(file, options.files))["clip_l"], options)[0], dense("clip_l"))
    with pytest.raises(GGUFError, match=r"several text encoders \(clip_l, t5, qwen3\)"):
        load(
            write(
                tmp_path / "many.gguf", {"general.architecture": "pig"}, parts["clip_l"] | parts["t5"] | parts["qwen3"]
            )
        )
    with pytest.raises(GGUFError, match="no text encoder"):
        load(write(tmp_path / "none.gguf", {"general.architecture": "pig"}, others))


def open_clip():
    state = {name.removeprefix("text_model."): tensor for name, tensor in dense("clip_g").state_dict().items()}
    for name in [name for name in state if ".q_proj." in name]:
        parts = [state.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        state[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    spellings = {
        "embeddings.position_embedding.weight": "positional_embedding",
        "embeddings.": "",
        "encoder.layers": "transformer.resblocks",
        "final_layer_norm": "ln_final",
        "layer_norm": "ln_",
        "self_attn": "attn",
        "fc1": "c_fc",
        "fc2": "c_proj",
    }
    projection = state.pop("text_projection.weight").T.numpy()
    entries = {
        re.sub("|".join(spellings), lambda m: spellings[m[0]], name): stored(each) for name, each in state.items()
    }
    return entries | {"text_projection": projection}


@pytest.mark.parametrize("prefix", ["conditioner.embedders.1.model.", "cond_stage_model.1.", "text_encoders.clip_g."])
def test_open_clips_names_and_those_that_stable_diffusion_cpp_gives(prefix, tmp_path):
    entries = theirs = open_clip()
    if not prefix.endswith(".model."):
        entries = {f"transformer.{name}": entry for name, entry in tensors("clip_g").items()}
        linear = entries.pop("transformer.text_projection.weight")
        entries["transformer.text_model.text_projection"] = linear if "clip_g" in prefix else theirs["text_projection"]
    assert_same(load(pig(tmp_path, {prefix + name: entry for name, entry in entries.items()})), dense("clip_g"))


@pytest.mark.parametrize(
    ("family", "left_out", "cause"),
    [
        ("qwen3", "_norm.weight", "only a T5, UMT5, CLIP"),
        ("t5", "relative_attention_bias.weight", "attn_rel_b.weight is missing"),
        ("qwen2vl", "patch_embed.proj.weight", "patch_embd.weight is missing"),
        ("clip_l", "layers.1.mlp.fc2.bias", "blk.1.ffn_down.bias is missing"),
    ],
)
def test_one_that_is_not_known_or_not_whole(family, left_out, cause, tmp_path):
    with pytest.raises(GGUFError, match=cause):
        load(pig(tmp_path, {name: entry for name, entry in tensors(family).items() if not name.endswith(left_out)}))
