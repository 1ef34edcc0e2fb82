"""A prefill's attention in the form that torch's flash kernel takes, which is without a mask."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from mllama_gguf.internals import efficient_attention, flash_attention
from mllama_gguf.quant.gpu.support import attention_dtype


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Left to choose, torch takes cuDNN's kernel on some GPUs, which plans anew for each length."""
    params = cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    if q.shape[-1] % 8 == 0 and cuda.can_use_flash_attention(params):  # The kernel itself pads no head.
        return flash_attention(q, k, v, causal)
    if cuda.can_use_efficient_attention(params):
        return efficient_attention(q, k, v, causal)
    queries, keys = q.shape[2], k.shape[2]
    mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal else None
    return F.scaled_dot_product_attention(q, k, v, mask)


@torch.library.custom_op("mllama_gguf::prefill_attention", mutates_args=())
def prefill_attention(q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, causal: bool) -> Tensor:
    """`q` `[1, S, H, E]` attends to the `slots` `[1, W]` of pools `[1, K, capacity, E]`.

    If `causal`, the queries are those of the last S keys. As an operator, it chooses its kernel when it runs.
    """
    # Each key head is a batch entry, since only the flash kernel takes fewer key heads than query heads.
    dtype = attention_dtype(q.dtype, q.device)
    rows = q[0].to(dtype).unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)  # [K, H / K, S, E]
    k, v = (pool[0].index_select(1, slots[0]).to(dtype)[:, None] for pool in (keys, values))
    k, v = (each.expand(-1, rows.shape[1], -1, -1) for each in (k, v))
    return _attention(rows, k, v, causal).permute(2, 0, 1, 3).to(q.dtype).contiguous().view(q.shape)


@prefill_attention.register_fake
def _(q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, causal: bool) -> Tensor:
    return q.new_empty(q.shape)
