"""Finds a transformer's class and configuration from its tensors' names and shapes.

Shapes do not show a rotary embedding's axes, or always the number of heads. Nor do names tell a model from another
that borrows its layers. So only one with a published width, patch and latent channels is recognised, and it gets the
published values of the rest. Its depth and its text encoder's width may be any.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mllama_gguf.diffusion.key_converters import Tensors, namings
from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders import Metadata

ASK = (
    "Pass config= or --config, with the folder or repository of its diffusers model. "
    "config= also takes a dict that has its _class_name"
)
ZERO_TIMESTEP = "__index_timestep_zero__"  # An empty tensor, by which ComfyUI marks Qwen-Image-Edit-2511.
_QWEN_IMAGE = "QwenImageTransformer2DModel"


class _Shapes:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or f"{name}.weight" in self._tensors

    def __getitem__(self, name: str) -> tuple[int, ...]:
        return self._tensors[name if name in self._tensors else f"{name}.weight"].shape

    def count(self, layers: str) -> int:
        numbers = (name.removeprefix(layers).split(".")[1] for name in self._tensors if name.startswith(f"{layers}."))
        return len(set(numbers))


def _flux_like(shapes: _Shapes) -> dict[str, Any]:
    width, channels = shapes["x_embedder"]
    return {
        "in_channels": channels,
        "out_channels": shapes["proj_out"][0],
        "num_layers": shapes.count("transformer_blocks"),
        "num_single_layers": shapes.count("single_transformer_blocks"),
        "num_attention_heads": width // 128,
        "joint_attention_dim": shapes["context_embedder"][1],
    }


def _flux(shapes: _Shapes) -> dict[str, Any]:
    return _flux_like(shapes) | {
        "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1"][1],
        "guidance_embeds": "time_text_embed.guidance_embedder.linear_1" in shapes,
    }


def _chroma(shapes: _Shapes) -> dict[str, Any]:
    hidden, channels = shapes["distilled_guidance_layer.in_proj"]
    return _flux_like(shapes) | {
        "approximator_num_channels": channels,
        "approximator_hidden_dim": hidden,
        "approximator_layers": shapes.count("distilled_guidance_layer.layers"),
    }


def _flux_2(shapes: _Shapes) -> dict[str, Any]:
    width, inner = shapes["transformer_blocks.0.ff.linear_out"]
    return _flux_like(shapes) | {
        "mlp_ratio": inner / width,
        "guidance_embeds": "time_guidance_embed.guidance_embedder.linear_1" in shapes,
    }


def _sd3(shapes: _Shapes) -> dict[str, Any]:
    (width, channels, patch, _), layers = shapes["pos_embed.proj"], shapes.count("transformer_blocks")
    return {
        "patch_size": patch,
        "in_channels": channels,
        "out_channels": shapes["proj_out"][0] // patch**2,
        "num_layers": layers,
        "num_attention_heads": width // 64,
        "joint_attention_dim": shapes["context_embedder"][1],
        "caption_projection_dim": width,
        "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1"][1],
        "pos_embed_max_size": math.isqrt(shapes["pos_embed.pos_embed"][-2]),
        "dual_attention_layers": [at for at in range(layers) if f"transformer_blocks.{at}.attn2.to_q" in shapes],
        "qk_norm": "rms_norm" if "transformer_blocks.0.attn.norm_q" in shapes else None,
    }


def _qwen_image(shapes: _Shapes) -> dict[str, Any]:
    return {
        "in_channels": shapes["img_in"][1],
        "out_channels": shapes["proj_out"][0] // 4,
        "num_layers": shapes.count("transformer_blocks"),
        "joint_attention_dim": shapes["txt_in"][1],
    }


def _z_image(shapes: _Shapes) -> dict[str, Any]:
    return {
        "in_channels": shapes["all_x_embedder.2-1"][1] // 4,
        "n_layers": shapes.count("layers"),
        "n_refiner_layers": shapes.count("noise_refiner"),
        "cap_feat_dim": shapes["cap_embedder.1"][1],
        "axes_lens": [1536, 512, 512],
    }


def _wan(shapes: _Shapes) -> dict[str, Any]:
    # The convolution's first two dimensions may be folded into one.
    width, patch = shapes["patch_embedding.bias"][0], list(shapes["patch_embedding"][-3:])
    channels, images = math.prod(shapes["patch_embedding"][:-3]) // width, "condition_embedder.image_embedder"
    config = {
        "patch_size": patch,
        "num_attention_heads": width // 128,
        "in_channels": channels,
        "out_channels": shapes["proj_out"][0] // math.prod(patch),
        "text_dim": shapes["condition_embedder.text_embedder.linear_1"][1],
        "ffn_dim": shapes["blocks.0.ffn.net.2"][1],
        "num_layers": shapes.count("blocks"),
    }
    if f"{images}.norm1" in shapes:
        config |= {"image_dim": shapes[f"{images}.norm1"][0], "added_kv_proj_dim": width}
    return config


def _hidream(shapes: _Shapes) -> dict[str, Any]:
    double, single = shapes.count("double_stream_blocks"), shapes.count("single_stream_blocks")
    return {
        "patch_size": 2,
        "in_channels": shapes["x_embedder.proj"][1] // 4,
        "out_channels": shapes["final_layer.linear"][0] // 4,
        "num_layers": double,
        "num_single_layers": single,
        "caption_channels": [shapes[f"caption_projection.{at}.linear"][1] for at in (double + single, 0)],
        "axes_dims_rope": [64, 32, 32],
        "llama_layers": [min(layer, 31) for layer in range(double + single)],
    }


class _Family(NamedTuple):
    class_name: str
    marks: tuple[str, ...]  # A tensor that only it has among these, under each of its names.
    first: str  # A tensor whose rows are as many as the model is wide.
    config: Callable[[_Shapes], dict[str, Any]]  # What differs from the class's defaults.
    published: Mapping[str, tuple[Any, ...]]  # The values that the width and some settings have.


_FAMILIES = (
    _Family(
        "HiDreamImageTransformer2DModel",
        ("caption_projection.0.linear",),
        "x_embedder.proj",
        _hidream,
        {"width": (2560,), "in_channels": (16,), "out_channels": (16,)},
    ),
    _Family(
        "ChromaTransformer2DModel",
        ("distilled_guidance_layer.in_proj",),
        "x_embedder",
        _chroma,
        {"width": (3072,), "in_channels": (64,), "out_channels": (64,)},
    ),
    _Family(
        "Flux2Transformer2DModel",
        ("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
        "x_embedder",
        _flux_2,
        {"width": (3072, 4096, 6144), "in_channels": (128,), "out_channels": (128,)},
    ),
    _Family(
        "FluxTransformer2DModel",
        ("single_blocks.0.modulation.lin", "single_transformer_blocks.0.proj_mlp"),
        "x_embedder",
        _flux,
        {"width": (3072,), "in_channels": (64, 128, 384), "out_channels": (64,)},  # Also Canny and Depth, and Fill.
    ),
    _Family(
        "SD3Transformer2DModel",
        ("y_embedder.mlp.0", "pos_embed.proj"),
        "context_embedder",
        _sd3,
        {"width": (1536, 2432), "patch_size": (2,), "in_channels": (16,), "out_channels": (16,)},
    ),
    _Family(
        _QWEN_IMAGE,
        ("transformer_blocks.0.img_mod.1",),
        "img_in",
        _qwen_image,
        {"width": (3072,), "in_channels": (64,), "out_channels": (16,)},
    ),
    _Family(
        "ZImageTransformer2DModel",
        ("cap_pad_token",),
        "all_x_embedder.2-1",
        _z_image,
        {"width": (3840,), "in_channels": (16,)},
    ),
    _Family(
        "WanTransformer3DModel",
        ("time_projection.1", "condition_embedder.time_proj"),
        "patch_embedding.bias",
        _wan,
        {
            "width": (1536, 3072, 5120),
            "patch_size": ([1, 2, 2],),
            "in_channels": (16, 36, 48),
            "out_channels": (16, 48),
        },
    ),
)


def recognize(keys: Metadata, tensors: Tensors) -> dict[str, Any]:
    """The configuration, with its `_class_name`. The tensors may still not fit it."""
    family = next((each for each in _FAMILIES if any(mark in _Shapes(tensors) for mark in each.marks)), None)
    if family is None:
        known = ", ".join(each.class_name.partition("Transformer")[0] for each in _FAMILIES)
        architecture = keys.values.get("general.architecture")
        raise keys.error(f"its architecture is {architecture!r:.80}, and its tensors are not those of {known}. {ASK}")

    fault = ""
    for named in namings(family.class_name, tensors, {}):
        try:
            if isinstance(named, Exception):
                raise named
            config, width = family.config(shapes := _Shapes(named)), shapes[family.first][0]
        except Exception as error:  # Also a converter's.
            fault = f"it lacks {error}" if isinstance(error, KeyError) else f"its shapes are odd ({error!s:.200})"
            continue
        found = config | {"width": width}
        if odd := [name for name, values in family.published.items() if found[name] not in values]:
            fault = f"its {odd[0]} is {found[odd[0]]}, and not {' or '.join(map(str, family.published[odd[0]]))}"
            break
        _warn_of_twins(keys, config := with_markers({"_class_name": family.class_name} | config, tensors))
        return config
    raise keys.error(f"this is no published {family.class_name}, though it shares tensor names: {fault}. {ASK}")


def with_markers(config: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
    """With the settings that a family's variants show by a tensor that the others lack. The file knows best."""
    marked = dict(config)
    if places := tensors.get("condition_embedder.image_embedder.pos_embed"):
        marked["pos_embed_seq_len"] = math.prod(places.shape[:-1])
    if config.get("_class_name") == _QWEN_IMAGE:
        if ZERO_TIMESTEP in tensors:
            marked["zero_cond_t"] = True
        if "time_text_embed.addition_t_embedding.weight" in tensors and not config.get("use_additional_t_cond"):
            marked |= {"use_additional_t_cond": True, "use_layer3d_rope": True}  # Qwen-Image-Layered.
    return marked


def _warn_of_twins(keys: Metadata, config: Mapping[str, Any]) -> None:
    guess = "{} is read as {}. {} has the same shapes, and needs its config= or --config."
    if config["_class_name"] == _QWEN_IMAGE and not config.keys() & {"zero_cond_t", "use_additional_t_cond"}:
        warn_of_loss(guess.format(keys.path, "Qwen-Image", "Qwen-Image-Edit-2511"))
    if "image_dim" in config and "pos_embed_seq_len" not in config:
        warn_of_loss(guess.format(keys.path, "Wan 2.1's image-to-video model", "ChronoEdit"))
