"""Attention on the CPU kernels, as operators that compile with no graph break.

Unlike torch's, it reads 16-bit keys and values at full speed, and skips the keys that are hidden.
"""

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.quant import library, structs

KV_TYPES = {
    torch.float32: GGMLQuantizationType.F32,
    torch.float16: GGMLQuantizationType.F16,
    torch.bfloat16: GGMLQuantizationType.BF16,
}
_DTYPES = tuple(KV_TYPES)  # A nested compile region cannot guard on a dict with such keys.
_FEW_QUERIES = 32  # Up to here, widening the keys for torch's attention costs more than it can gain.


def takes(*tensors: Tensor) -> bool:
    """Whether the operator suits these tensors. It has no gradient."""
    return all(tensor.is_cpu and tensor.dtype in _DTYPES and not tensor.requires_grad for tensor in tensors)


def with_scale(q: Tensor, scale: float | None) -> Tensor:
    """The queries whose usual scores are these ones' with `scale`."""
    size = q.shape[-1]
    return q if scale is None or scale == size**-0.5 else q.float() * (scale * size**0.5)


def _check(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None) -> None:
    """Native code trusts its arguments, so every one is checked here."""
    if q.ndim == k.ndim == 4:
        (batch, queries, heads, size), (_, key_heads, keys, _) = q.shape, k.shape
        if (
            k.shape == v.shape == (batch, key_heads, keys, size)
            and key_heads > 0
            and heads % key_heads == 0
            and q.dtype in KV_TYPES
            and k.dtype in KV_TYPES
            and k.dtype == v.dtype
            and (visible is None or (visible.shape == (batch, queries, keys) and visible.dtype == torch.bool))
            and (bias is None or (bias.shape == (batch, keys) and bias.dtype in KV_TYPES))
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


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None, slots: Tensor | None
) -> Tensor:
    if reason := library.why_unavailable():
        raise RuntimeError(f"The native kernels cannot run: {reason}.")
    (batch, queries, heads, size), window = q.shape, k.shape[2] if slots is None else slots.shape[1]
    wide, bias = q.float(), None if bias is None else bias.float()
    out = wide.new_empty(q.shape)
    if slots is None and queries > _FEW_QUERIES and window and not library.multiplies_floats_best():
        _with_torch(wide, k, v, visible, bias, out)
    elif out.numel():
        visible, bias, slots = (None if each is None else each.contiguous() for each in (visible, bias, slots))
        keys, values = structs.heads(k, 2), structs.heads(v, 2)
        cache = structs.KVCache(keys, values, KV_TYPES[k.dtype], slots, visible, window, k.shape[1])
        fields = structs.heads(wide, 1), cache, bias, out, batch, queries, heads, size
        library.run("mllama_attend", structs.Attention(torch.get_num_threads(), *fields))
    return out if wide is q else out.to(q.dtype)


def check_slots(slots: Tensor, visible: Tensor, capacity: int) -> None:
    if slots.shape != (len(visible), visible.shape[-1]) or slots.dtype != torch.int64 or not slots.numel():
        raise ValueError(f"slots must be int64, with one for each key, got {slots.dtype} {tuple(slots.shape)}.")
    if (ends := slots.aminmax()).min < 0 or ends.max >= capacity:
        raise ValueError(f"Some slots do not fit a cache of {capacity}.")


@torch.library.custom_op("mllama_gguf::slot_attention", mutates_args=(), device_types="cpu")
def slot_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, slots: Tensor) -> Tensor:
    """Over a pool `[1, K, capacity, E]` that all rows share. `slots` `[B, M]` says where each row's keys are."""
    if k.shape != v.shape or k.ndim != 4 or len(k) != 1 or not k.shape[2] or visible.ndim != 3:
        raise ValueError(f"Attention takes a pool [1, K, capacity, E], got {tuple(k.shape)} and {tuple(v.shape)}.")
    check_slots(slots, visible, k.shape[2])
    k_rows, v_rows = (pool[:, :, :1].expand(len(slots), -1, slots.shape[1], -1) for pool in (k, v))
    _check(q, k_rows, v_rows, visible, None)
    return _attend(q, k, v, visible, None, slots)


@slot_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, slots: Tensor) -> Tensor:
    return q.new_empty(q.shape)


@torch.library.custom_op("mllama_gguf::attention", mutates_args=(), device_types="cpu")
def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None) -> Tensor:
    _check(q, k, v, visible, bias)
    return _attend(q, k, v, visible, bias, None)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None) -> Tensor:
    _check(q, k, v, visible, bias)
    return q.new_empty(q.shape)
