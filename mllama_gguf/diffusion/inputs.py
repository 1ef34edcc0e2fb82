"""Made-up inputs for one denoising step, in the shapes that a model's pipeline would give it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TOKEN_PIXELS = 16  # The side of the square that one of an image's tokens stands for.
TEXT_TOKENS = 512

Inputs = dict[str, Any]


class _Tensors:
    """Makes the same values on every device."""

    def __init__(self, side: int, text_tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self.side, self.text_tokens, self.device, self.dtype = side, text_tokens, device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)

    def text(self, width: int) -> Tensor:
        return self.normal(1, self.text_tokens, width)

    def scalar(self, value: float) -> Tensor:
        return torch.tensor([value], device=self.device, dtype=self.dtype)

    def ids(self, *sizes: int) -> Tensor:
        """`[places, axes]`: the coordinates of every place of a grid."""
        return torch.cartesian_prod(*map(torch.arange, sizes)).to(self.device, torch.float32)


def _sequences(config: Any, make: _Tensors) -> Inputs:
    return {
        "hidden_states": make.normal(1, make.side**2, config.in_channels),
        "encoder_hidden_states": make.text(config.joint_attention_dim),
        "timestep": make.scalar(0.5),
    } | ({"guidance": make.scalar(3.5)} if config.get("guidance_embeds") else {})


def _chroma(config: Any, make: _Tensors) -> Inputs:
    ids = {"img_ids": make.ids(1, make.side, make.side), "txt_ids": make.ids(make.text_tokens, 1, 1).zero_()}
    return _sequences(config, make) | ids


def _flux(config: Any, make: _Tensors) -> Inputs:
    return _chroma(config, make) | {"pooled_projections": make.normal(1, config.pooled_projection_dim)}


def _flux_2(config: Any, make: _Tensors) -> Inputs:
    ids = {"img_ids": make.ids(1, make.side, make.side, 1), "txt_ids": make.ids(1, 1, 1, make.text_tokens)}
    return _sequences(config, make) | ids


def _qwen_image(config: Any, make: _Tensors) -> Inputs:
    layered = {"additional_t_cond": make.scalar(0).long()} if config.get("use_additional_t_cond") else {}
    return _sequences(config, make) | {"img_shapes": [[(1, make.side, make.side)]]} | layered


def _z_image(config: Any, make: _Tensors) -> Inputs:
    image = make.normal(config.in_channels, 1, 2 * make.side, 2 * make.side)
    return {"x": [image], "t": make.scalar(0.5), "cap_feats": list(make.text(config.cap_feat_dim))}


def _sd3(config: Any, make: _Tensors) -> Inputs:
    return {
        "hidden_states": make.normal(1, config.in_channels, 2 * make.side, 2 * make.side),
        "encoder_hidden_states": make.text(config.joint_attention_dim),
        "pooled_projections": make.normal(1, config.pooled_projection_dim),
        "timestep": make.scalar(500),
    }


def _hidream(config: Any, make: _Tensors) -> Inputs:
    t5_width, llama_width = config.caption_channels
    return {
        "hidden_states": make.normal(1, config.in_channels, 2 * make.side, 2 * make.side),
        "encoder_hidden_states_t5": make.text(t5_width),
        "encoder_hidden_states_llama3": make.normal(max(config.llama_layers) + 1, 1, make.text_tokens, llama_width),
        "pooled_embeds": make.normal(1, config.text_emb_dim),
        "timesteps": make.scalar(500),
    }


def _wan(config: Any, make: _Tensors) -> Inputs:
    """One frame."""
    inputs = {
        "hidden_states": make.normal(1, config.in_channels, 1, 2 * make.side, 2 * make.side),
        "encoder_hidden_states": make.text(config.text_dim),
        "timestep": make.scalar(500),
    }
    if config.image_dim:  # CLIP's tokens of the first frame, or of the first and the last.
        inputs["encoder_hidden_states_image"] = make.normal(2 if config.pos_embed_seq_len else 1, 257, config.image_dim)
    return inputs


FAMILIES: dict[str, Callable[[Any, _Tensors], Inputs]] = {
    "FluxTransformer2DModel": _flux,
    "Flux2Transformer2DModel": _flux_2,
    "ChromaTransformer2DModel": _chroma,
    "ZImageTransformer2DModel": _z_image,
    "QwenImageTransformer2DModel": _qwen_image,
    "SD3Transformer2DModel": _sd3,
    "HiDreamImageTransformer2DModel": _hidream,
    "WanTransformer3DModel": _wan,
}


def step_inputs(
    model: Any, pixels: int, device: torch.device, dtype: torch.dtype, text_tokens: int = TEXT_TOKENS
) -> Inputs:
    """The keywords of the model's `forward`, for a square image. Only its class and its configuration are read."""
    if (name := type(model).__name__) not in FAMILIES:
        known = ", ".join(each.partition("Transformer")[0] for each in FAMILIES)
        raise ValueError(f"A step of a {name} cannot be timed. Inputs can be made up only for {known}.")
    make = _Tensors(pixels // TOKEN_PIXELS, text_tokens, device, dtype)
    return FAMILIES[name](model.config, make) | {"return_dict": False}
