"""A prefill's attention in the form that torch's flash kernel takes, which is without a mask."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's kernel, which torch prefers on some GPUs, is left out. It plans anew for each length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@functools.lru_cache(maxsize=1)
def _causal_mask(queries: int, keys: int) -> Tensor:
    """It is never filled in, but torch allocates it, so the layers share one."""
    from torch.nn.attention.bias import causal_lower_right  # It imports dynamo.

    return causal_lower_right(queries, keys)


@torch.library.custom_op("mllama_gguf::prefill_attention", mutates_args=())
def prefill_attention(q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, causal: bool) -> Tensor:
    """`q` `[1, S, H, E]` attends to the `slots` `[1, W]` of pools `[1, K, capacity, E]`.

    If `causal`, the queries are those of the last S keys. It is an operator since dynamo cannot trace torch's mask.
    """
    # Each key head is a batch entry, since only the flash kernel takes fewer key heads than query heads.
    rows = q[0].unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)  # [K, H / K, S, E]
    k, v = (pool[0].index_select(1, slots[0])[:, None].expand(-1, rows.shape[1], -1, -1) for pool in (keys, values))
    mask = _causal_mask(q.shape[1], slots.shape[1]) if causal else None
    with sdpa_kernel(_BACKENDS):
        out = F.scaled_dot_product_attention(rows, k, v, mask)
    return out.permute(2, 0, 1, 3).contiguous().view(q.shape)


@prefill_attention.register_fake
def _(q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, causal: bool) -> Tensor:
    return q.new_empty(q.shape)
