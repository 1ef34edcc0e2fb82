"""Finds a transformer's class and configuration from its tensors' names and shapes.

Shapes do not show a rotary embedding's axes, or always the number of heads. So only a model of a published width is
recognised, and it gets the published values of those. Its depth and its channels may be any.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mllama_gguf.diffusion.key_converters import Tensors, namings
from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders import Metadata

ASK = "Pass config=, with the folder or repository of its diffusers model, or a dict that has its _class_name"
ZERO_TIMESTEP = "__index_timestep_zero__"  # An empty tensor, by which ComfyUI marks Qwen-Image-Edit-2511.


class _Shapes:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return f"{name}.weight" in self._tensors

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
    (width, channels, *patch), images = shapes["patch_embedding"], "condition_embedder.image_embedder"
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
    widths: tuple[int, ...]  # The published ones.
    config: Callable[[_Shapes], dict[str, Any]]  # What differs from the class's defaults.


_FAMILIES = (
    _Family("HiDreamImageTransformer2DModel", ("caption_projection.0.linear",), "x_embedder.proj", (2560,), _hidream),
    _Family("ChromaTransformer2DModel", ("distilled_guidance_layer.in_proj",), "x_embedder", (3072,), _chroma),
    _Family(
        "Flux2Transformer2DModel",
        ("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
        "x_embedder",
        (3072, 4096, 6144),
        _flux_2,
    ),
    _Family(
        "FluxTransformer2DModel",
        ("single_blocks.0.modulation.lin", "single_transformer_blocks.0.proj_mlp"),
        "x_embedder",
        (3072,),
        _flux,
    ),
    _Family("SD3Transformer2DModel", ("y_embedder.mlp.0", "pos_embed.proj"), "context_embedder", (1536, 2432), _sd3),
    _Family("QwenImageTransformer2DModel", ("transformer_blocks.0.img_mod.1",), "img_in", (3072,), _qwen_image),
    _Family("ZImageTransformer2DModel", ("cap_embedder.1",), "all_x_embedder.2-1", (3840,), _z_image),
    _Family(
        "WanTransformer3DModel",
        ("time_projection.1", "condition_embedder.time_proj"),
        "patch_embedding",
        (1536, 3072, 5120),
        _wan,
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
        if width not in family.widths:
            raise keys.error(
                f"this is a {family.class_name} of width {width}, whose shapes do not settle its heads. {ASK}"
            )
        return {"_class_name": family.class_name} | config | _marked(family.class_name, keys, named)
    raise keys.error(f"this looks like a {family.class_name}, but {fault}. If it is another model: {ASK}")


def _marked(class_name: str, keys: Metadata, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """What the variants of one family show by a tensor that the others lack."""
    if places := tensors.get("condition_embedder.image_embedder.pos_embed"):
        return {"pos_embed_seq_len": places.shape[-2]}
    guess = "{} is read as {}. {} has the same shapes, and needs its config=."
    if class_name.startswith("Qwen") and ZERO_TIMESTEP not in tensors:
        warn_of_loss(guess.format(keys.path, "Qwen-Image", "Qwen-Image-Edit-2511"))
    if "condition_embedder.image_embedder.norm1.weight" in tensors:
        warn_of_loss(guess.format(keys.path, "Wan 2.1's image-to-video model", "ChronoEdit"))
    return {"zero_cond_t": True} if ZERO_TIMESTEP in tensors else {}
