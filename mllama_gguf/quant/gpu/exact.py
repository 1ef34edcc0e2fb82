"""What the Triton operators compute, in plain ones. Each writes to `out`, and none waits for the GPU.

They check a kernel on first use, and stand in for one that fails.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import quant_type

Multiply = Callable[[Tensor, Tensor, int], Tensor]  # Tokens by a packed matrix of a type.

_SLICE = 1 << 22  # Weights at a time.


def in_float64(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    """A `Multiply` that shares no code with the kernels, and that TF32 does not round."""
    slices = packed.split(max(_SLICE // x.shape[-1], 1))
    return torch.cat([F.linear(x.double(), dequantize(rows, quant_type(qtype)).double()) for rows in slices], dim=-1)


def project(
    out: Tensor,
    x: Tensor,
    packed: Tensor,
    qtype: int,
    added: Tensor | None,
    gate: Tensor | None,
    lengths: Tensor | None,
    multiply: Multiply,
) -> None:
    product = multiply(x, packed, qtype)
    if gate is not None and lengths is not None:
        product = (gate * product).where(lengths[..., None] > 0, 0)
    out.copy_(product if added is None else product + added)


def swiglu(out: Tensor, x: Tensor, gate: Tensor, up: Tensor, qtype: int, multiply: Multiply) -> None:
    out.copy_(F.silu(multiply(x, gate, qtype)) * multiply(x, up, qtype))


def qkv(
    out: Tensor,
    x: Tensor,
    matrices: Sequence[Tensor],
    qtypes: Sequence[int],
    rotation: Tensor,
    slots: Tensor,
    pools: Sequence[Tensor],
    multiply: Multiply,
) -> None:
    """`slots` has one for each row."""
    q, k, v = (multiply(x, *each).unflatten(-1, (-1, out.shape[-1])) for each in zip(matrices, qtypes, strict=True))
    cos, sin = rotation.chunk(2, dim=2)
    q, k = (
        (pairs * cos + pairs.flip(-1) * sin).flatten(-2) for pairs in (each.unflatten(-1, (-1, 2)) for each in (q, k))
    )
    out.copy_(q)
    for pool, new in zip(pools, (k, v), strict=True):
        pool.index_copy_(2, slots, new.permute(1, 2, 0, 3).to(pool.dtype))


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.double(), weight.shape, weight.double(), eps)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out.copy_(_normed(x, weight, eps))


def attention(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    slots: Tensor,
    norm: Tensor | None,
    eps: float,
) -> None:
    queries = (q if norm is None else _normed(q, norm, eps)).to(keys.dtype).double()
    visible = torch.arange(slots.shape[1], device=q.device) < lengths
    for own, query, seen, places in zip(out, queries, visible, slots, strict=True):
        k, v = (pool[0].index_select(1, places).where(seen[:, None], 0).double() for pool in (keys, values))
        scores = query.view(len(k), -1, k.shape[-1]) @ k.mT * k.shape[-1] ** -0.5
        own.copy_((scores.where(seen, -1e300).softmax(-1) @ v).view(own.shape))
