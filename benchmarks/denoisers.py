"""Diffusion transformers at full width with three blocks, and a step of each.

A previous release runs this too, so it uses nothing of the package but `load_transformer`.
"""

import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import diffusers
import torch

from harness import Stopwatch
from mllama_gguf import load_transformer

Family = Literal["flux", "z-image", "qwen-image", "wan"]

TEXT_TOKENS = 256
PATCH_PIXELS = 16


def _flux(side: int) -> dict[str, Any]:
    return {
        "hidden_states": torch.randn(1, side**2, 64),
        "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2),
        "txt_ids": torch.zeros(TEXT_TOKENS, 3),
    }


def _z_image(side: int) -> dict[str, Any]:
    image, text = torch.randn(16, 1, 2 * side, 2 * side), torch.randn(TEXT_TOKENS, 2560)
    return {"x": [image], "t": torch.tensor([0.5]), "cap_feats": [text]}


def _qwen_image(side: int) -> dict[str, Any]:
    return {
        "hidden_states": torch.randn(1, side**2, 64),
        "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, 3584),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, side, side)]],
    }


def _wan(side: int) -> dict[str, Any]:
    return {
        "hidden_states": torch.randn(1, 48, 1, 2 * side, 2 * side),
        "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, 4096),
        "timestep": torch.tensor([500.0]),
    }


class Denoiser(NamedTuple):
    class_name: str
    config: dict[str, Any]  # What differs from the class's defaults.
    inputs: Callable[[int], dict[str, Any]]  # For a square of that many tokens a side.


DENOISERS: dict[Family, Denoiser] = {
    "flux": Denoiser("FluxTransformer2DModel", {"num_layers": 1, "num_single_layers": 2}, _flux),
    "z-image": Denoiser(
        "ZImageTransformer2DModel", {"n_layers": 2, "n_refiner_layers": 1, "axes_lens": [1536, 512, 512]}, _z_image
    ),
    "qwen-image": Denoiser("QwenImageTransformer2DModel", {"num_layers": 3}, _qwen_image),
    "wan": Denoiser(  # Wan 2.2's 5B.
        "WanTransformer3DModel",
        {"num_layers": 3, "num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
        _wan,
    ),
}


def stock(class_name: str, file: str, config: str, dtype: torch.dtype) -> torch.nn.Module:
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
    kind = getattr(diffusers, class_name)
    return kind.from_single_file(file, config=config, quantization_config=settings, dtype=dtype)


@lru_cache(1)
def _loaded(side: str, family: Family, file: str, dtype: torch.dtype) -> torch.nn.Module:
    if side == "diffusers":
        return stock(DENOISERS[family].class_name, file, str(Path(file).parent), dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has the same shapes")
        model = load_transformer(file, device="cpu", dtype=dtype, **{"precision": "full"} if side == "full" else {})
    return torch.compile(model, fullgraph=True, dynamic=False) if side == "compiled" else model


@cache
def _inputs(family: Family, pixels: int, dtype: torch.dtype) -> dict[str, Any]:
    torch.manual_seed(0)
    given = DENOISERS[family].inputs(pixels // PATCH_PIXELS)
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), given)


@torch.no_grad()
def time_step(side: str, family: Family, file: str, dtype_name: str, pixels: int, out: str) -> float:
    """The output is saved in `out`."""
    dtype = getattr(torch, dtype_name)
    model, given, watch = _loaded(side, family, file, dtype), _inputs(family, pixels, dtype), Stopwatch()
    output = model(**given, return_dict=False)[0][0]
    spent = watch.elapsed()
    if not output.isfinite().all():
        raise ArithmeticError(f"The output of {side} is not finite.")
    torch.save(output.float(), out)
    return spent
