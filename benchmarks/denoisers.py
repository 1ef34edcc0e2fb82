"""Diffusion transformers at full width with three blocks, and a step of each.

A previous release runs this too, so it uses nothing of the package but `load_transformer`.
"""

import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import diffusers
import torch

from harness import Stopwatch
from mllama_gguf import load_transformer

Family = Literal["flux", "z-image", "qwen-image", "wan"]


class Denoiser(NamedTuple):
    class_name: str
    config: dict[str, Any]  # What differs from the class's defaults.


DENOISERS: dict[Family, Denoiser] = {
    "flux": Denoiser("FluxTransformer2DModel", {"num_layers": 1, "num_single_layers": 2}),
    "z-image": Denoiser(
        "ZImageTransformer2DModel", {"n_layers": 2, "n_refiner_layers": 1, "axes_lens": [1536, 512, 512]}
    ),
    "qwen-image": Denoiser("QwenImageTransformer2DModel", {"num_layers": 3}),
    "wan": Denoiser(  # Wan 2.2's 5B.
        "WanTransformer3DModel",
        {"num_layers": 3, "num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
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


@torch.no_grad()
def time_step(side: str, family: Family, file: str, dtype_name: str, inputs: str, out: str) -> float:
    """`inputs` is a file of the step's keywords. The output is saved in `out`."""
    dtype = getattr(torch, dtype_name)
    model, given, watch = _loaded(side, family, file, dtype), torch.load(inputs), Stopwatch()
    output = model(**given)[0][0]
    spent = watch.elapsed()
    if not output.isfinite().all():
        raise ArithmeticError(f"The output of {side} is not finite.")
    torch.save(output.float(), out)
    return spent
