"""Puts other libraries' attention on faster kernels, by answering their calls of `scaled_dot_product_attention`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mllama_gguf.quant import attention, gpu, int8, library

_INT8_QUERIES = 256  # With fewer, rounding costs more than it gains.
_INT8_KEYS = 512  # A heavy key coarsens the weights of its block, which must be a small part of them all.
_FEW_SCORES = 4096  # Of one head. For so few, the way to the kernels takes longer than torch.
_MASKED_QUERIES = 1024  # At a time, so that a causal mask stays small.
_RUN = 256  # Queries that must share a row of the mask on average, since each row starts a tile of its own.


class _AttentionMode(TorchFunctionMode):
    """Within it, `attention` stands in for torch's. It holds for one thread, and dynamo traces it."""

    attention: Callable[..., Tensor]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            func = self.attention
        elif func is Tensor.unflatten:  # Within a mode, torch 2.11's dynamo cannot trace this method's `super()`.
            func = torch.unflatten
        return func(*args, **kwargs or {})


class WideAttention(_AttentionMode):
    """For a GPU whose fused kernels do not take the model's type."""

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        enable_gqa: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        dtype = gpu.attention_dtype(value.dtype, value.device)
        q, k, v = (x.to(dtype) for x in (query, key, value))
        if enable_gqa:  # The one fused kernel of such a GPU needs as many key heads as query heads.
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)
        with torch.autocast(value.device.type, enabled=False):
            return F.scaled_dot_product_attention(q, k, v, attn_mask, *args, **kwargs).to(value.dtype)


class NativeAttention(_AttentionMode):
    """Attention that the CPU kernels can do runs on them."""

    def __init__(self, with_int8: bool) -> None:
        super().__init__()
        self.with_int8 = with_int8

    def attention(self, *args: Any, **kwargs: Any) -> Tensor:
        if (taken := _taken(*args, **kwargs)) is None:
            return F.scaled_dot_product_attention(*args, **kwargs)
        return attend(*taken, self.with_int8).transpose(1, 2)


def _taken(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, bool, float | None] | None:
    """The operator's arguments, or None for a call that is left to torch."""
    if dropout_p or (is_causal and attn_mask is not None) or torch.is_autocast_enabled("cpu"):
        return None
    if not all(x.ndim == 4 and x.dtype == query.dtype and attention.takes(x) for x in (query, key, value)):
        return None
    (batch, heads, _, size), key_heads = query.shape, key.shape[1]
    fits = key.shape == value.shape and key.shape[0] == batch and key.shape[3] == size
    if not fits or not (key_heads == heads or (enable_gqa and heads % key_heads == 0)):
        return None
    if attn_mask is not None and (attn_mask.requires_grad or (attn_mask.ndim > 2 and attn_mask.shape[-3] != 1)):
        return None
    return query, key, value, attn_mask, is_causal, scale


@torch.library.custom_op("mllama_gguf::scaled_dot_product_attention", mutates_args=(), device_types="cpu")
def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, with_int8: bool
) -> Tensor:
    """torch's arguments, and a result `[B, S, H, E]`. It chooses by the sizes, so a graph needs no guard on them."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    # Whoever turns flash attention off wants torch's plain arithmetic.
    if q.numel() and queries * keys > _FEW_SCORES and torch.backends.cuda.flash_sdp_enabled():
        grouped = None if is_causal else _grouped(mask, batch, queries, keys)
        if grouped and with_int8 and queries >= _INT8_QUERIES and keys >= _INT8_KEYS:
            return int8.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *grouped, scale)
        if library.multiplies_floats_best():
            scaled = attention.with_scale(q, scale).transpose(1, 2)
            if grouped and grouped[0].shape[1] == 1:
                return attention.attention(scaled, k, v, None, grouped[0][:, 0]).to(q.dtype)
            if is_causal or (mask is not None and mask.dtype == torch.bool):
                return _masked(scaled, k, v, mask).to(q.dtype)
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).contiguous()


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """In floats, for `q` `[B, S, H, E]` and a bool mask. With none, it is causal."""
    (batch, queries), keys, parts = q.shape[:2], k.shape[2], []
    for first in range(0, queries, _MASKED_QUERIES):
        last = min(first + _MASKED_QUERIES, queries)
        if mask is None:
            visible = q.new_ones(last - first, min(last, keys), dtype=torch.bool).tril_(first).expand(batch, -1, -1)
        else:
            visible = mask.expand(batch, 1, queries, keys)[:, 0, first:last]
        seen = visible.shape[-1]
        parts.append(attention.attention(q[:, first:last], k[:, :, :seen], v[:, :, :seen], visible, None))
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


@attend.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.transpose(1, 2).shape)


def _grouped(mask: Tensor | None, batch: int, queries: int, keys: int) -> tuple[Tensor, Tensor] | None:
    """A mask as `int8.attention` takes it, unless too few queries share each of its rows."""
    starts = torch.zeros(queries, dtype=torch.bool, device="cpu")
    if mask is None:
        return torch.zeros(batch, 1, keys, dtype=torch.float32, device="cpu"), starts.long()
    rows = mask.expand(batch, 1, queries, keys)[:, 0]
    for first in range(1, queries if rows.stride(1) else 0, _RUN):
        some = rows[:, first - 1 : first + _RUN]
        starts[first : first + _RUN] = (some[:, 1:] != some[:, :-1]).view(torch.uint8).amax((0, 2))
        if starts.sum() > queries // _RUN:
            return None
    group_of, starts[0] = starts.cumsum(0), True
    if (bias := rows[:, starts]).dtype == torch.bool:
        return torch.zeros_like(bias, dtype=torch.float32).masked_fill_(~bias, -torch.inf), group_of
    # A row that hides every key by a huge number leaves torch's scores all equal, and the kernels' all -inf.
    return None if (bias.amax(-1).nan_to_num(neginf=0) < -1e6).any() else (bias.float(), group_of)
