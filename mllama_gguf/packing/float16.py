"""Float16 scaling: keeps a model from overflowing that type, whose largest value is 65,504.

Two things grow without bound: the residual stream, and the product in a feed-forward network. In float16 both are
held in float32, and each token is scaled down before a layer takes it. For the other types nothing changes.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PEAK = 64  # A matmul then overflows only if a row's weights sum to over 1,000 in magnitude.


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float16 else x


def token_scale(x: Tensor, peak: int = _PEAK) -> Tensor:
    return (x.detach().abs().amax(-1, keepdim=True) / peak).clamp(min=1)


def normed(norm: nn.RMSNorm | nn.LayerNorm, x: Tensor) -> Tensor:
    """`norm(x)` in the norm's own type. Scaling a token down first does not change its norm."""
    return norm((x / token_scale(x)).half()) if norm.weight.dtype == torch.float16 else norm(x)


def projected(linear: nn.Module, a: Tensor, b: Tensor) -> Tensor:
    """`linear(a * b)`, for a layer without a bias."""
    if a.dtype != torch.float16:
        return linear(a * b)
    x = a.float() * b
    scale = token_scale(x)
    return linear((x / scale).half()) * scale


def affine(linear: Callable[[Tensor], Tensor], x: Tensor, dtype: torch.dtype) -> Tensor:
    """`linear(x)`, for a layer with a bias that computes in `dtype`."""
    if dtype != torch.float16:
        return linear(x)
    scale = token_scale(x)
    # One more token, of zeros, gives the bias, which an offloaded or adapted layer may not have at hand.
    out = linear(F.pad((x / scale).half(), (0, 0, 0, 1)))
    bias = out[..., -1:, :].float()
    return (out[..., :-1, :] - bias).mul_(scale).add_(bias)
