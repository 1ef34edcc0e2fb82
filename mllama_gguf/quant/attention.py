"""Attention on the CPU kernels, as one operator that compiles with no graph break.

Unlike torch's, it reads 16-bit keys and values at full speed, and skips the keys that are hidden.
"""

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.quant import library

_TYPES = {
    torch.float32: GGMLQuantizationType.F32,
    torch.float16: GGMLQuantizationType.F16,
    torch.bfloat16: GGMLQuantizationType.BF16,
}
_FEW_QUERIES = 32  # Up to here, widening the keys for torch's attention costs more than it can gain.


def takes(*tensors: Tensor) -> bool:
    """Whether the operator suits these tensors. It has no gradient."""
    return all(tensor.is_cpu and tensor.dtype in _TYPES and not tensor.requires_grad for tensor in tensors)


def _check(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None) -> None:
    """Native code trusts its arguments, so every one is checked here."""
    if q.ndim == k.ndim == 4:
        (batch, queries, heads, size), (_, key_heads, keys, _) = q.shape, k.shape
        if (
            k.shape == v.shape == (batch, key_heads, keys, size)
            and key_heads > 0
            and heads % key_heads == 0
            and q.dtype in _TYPES
            and k.dtype in _TYPES
            and k.dtype == v.dtype
            and (visible is None or (visible.shape == (batch, queries, keys) and visible.dtype == torch.bool))
            and (bias is None or (bias.shape == (batch, keys) and bias.dtype in _TYPES))
            and all(tensor is None or tensor.device == q.device for tensor in (k, v, visible, bias))
        ):
            return
    given = (None if x is None else f"{x.dtype} {tuple(x.shape)} on {x.device}" for x in (q, k, v, visible, bias))
    raise ValueError(
        "Attention takes queries [B, S, H, E], keys and values [B, K, M, E] with K dividing H, a bool mask [B, S, M] "
        f"and a bias [B, M], on one device. It got {', '.join(map(str, given))}."
    )


def _with_torch(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    """Row by row, each without the keys at its end that the bias hides."""
    for row in range(len(q)):
        keys, mask = k.shape[2], None if visible is None else visible[row]
        if bias is not None:
            keys -= int((bias[row] != -torch.inf).flip(0).byte().argmax())
            mask = bias[row, None, :keys] if mask is None else bias[row, :keys].where(mask[:, :keys], -torch.inf)
        qkv = q[row, None].transpose(1, 2), k[row, None, :, :keys].float(), v[row, None, :, :keys].float()
        out[row] = F.scaled_dot_product_attention(*qkv, mask, enable_gqa=True)[0].transpose(0, 1)


@torch.library.custom_op("mllama_gguf::attention", mutates_args=(), device_types="cpu")
def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None) -> Tensor:
    _check(q, k, v, visible, bias)
    if reason := library.why_unavailable():
        raise RuntimeError(f"The native kernels cannot run: {reason}.")

    (batch, queries, heads, size), (_, key_heads, keys, _) = q.shape, k.shape
    wide, bias = q.float(), None if bias is None else bias.float()
    out = wide.new_empty(q.shape)
    if queries > _FEW_QUERIES and keys and not library.multiplies_floats_best():
        _with_torch(wide, k, v, visible, bias, out)
    elif out.numel():
        masks = (0 if mask is None else mask.contiguous() for mask in (visible, bias))
        tensors = *library.heads(wide, 1), *library.heads(k, 2), *library.heads(v, 2), _TYPES[k.dtype], *masks, out
        library.run("mllama_attend", *tensors, batch, queries, keys, heads, key_heads, size)
    return out if wide is q else out.to(q.dtype)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None) -> Tensor:
    _check(q, k, v, visible, bias)
    return q.new_empty(q.shape)
