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


def affine(linear: nn.Module, x: Tensor, dtype: torch.dtype, call: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """`linear(x)`, for a layer with a bias that computes in `dtype`. `call` is another way to run it."""
    call = linear if call is None else call
    if dtype != torch.float16:
        return call(x)
    scale = token_scale(x)
    x = (x / scale).half()
    if isinstance(linear, nn.Linear) and linear.bias is not None and linear.bias.device == x.device:
        out, bias = call(x), linear.bias
    else:  # An offloaded or adapted layer gives its bias for one more token, of zeros.
        out, bias = call(F.pad(x, (0, 0, 0, 1))).split([x.shape[-2], 1], dim=-2)
    return (out - bias.float()).mul_(scale).add_(bias)
