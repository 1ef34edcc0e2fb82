"""Matmuls with a packed matrix, in plain operators."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mllama_gguf.quant.formats import dequantize, operands
from mllama_gguf.quant.formats.bits import materialized
from mllama_gguf.quant.ggml_types import QuantType
from mllama_gguf.quant.parameter import traceable

_FEW_TOKENS = 16  # A fused GEMV unpacks the matrix once for each.

# Weights at a time.
_CPU_SLICE = 1 << 21  # Their floats stay in the last cache.
_ACCELERATOR_SLICE = 1 << 25
_TRACED_SLICE = 1 << 26  # A traced loop unrolls. All of the 11B's matrices but the output fit in one.


def has_few_tokens(x: Tensor, limit: int) -> bool:
    """Comparing a size that varies would compile a variant for each side. A decoding step counts at any batch size."""
    if statically_known_true(x.numel() <= limit * x.shape[-1]):
        return True
    return torch.compiler.is_compiling() and x.ndim > 2 and statically_known_true(x.shape[-2] == 1)


def linear(x: Tensor, packed: Tensor, qtype: QuantType) -> Tensor:
    """`x @ dequantize(packed).T`."""
    if not torch.compiler.is_compiling():
        return _by_slices(x, packed, qtype)
    packed = traceable(packed)
    if has_few_tokens(x, _FEW_TOKENS):
        return _gemv(x, packed, qtype)
    parts = [_gemm(x, rows, qtype) for rows in packed.split(max(_TRACED_SLICE // x.shape[-1], 1))]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return out
    return (out + bias).to(out.dtype) if out.requires_grad else out.add_(bias)


def _gemm(x: Tensor, packed: Tensor, qtype: QuantType) -> Tensor:
    return F.linear(x, dequantize(packed, qtype, x.dtype))


def _gemv(x: Tensor, packed: Tensor, qtype: QuantType) -> Tensor:
    """A compiler fuses unpacking into a sum, though not into a matmul, so here no weight is written out.

    Each weight is scaled, so that a row adds up in one vector. To sum a group first and scale that takes a sum across
    lanes for every group, which is slower, and loses digits where the mins cancel.
    """
    weights, inputs = operands(x.float().reshape(-1, x.shape[-1]), packed, qtype)
    # Left to Inductor, whatever computes `x`, such as a norm, would run again for each row. Negating makes it a tensor
    # of its own, as `materialized` needs.
    terms = weights * materialized(-inputs.flatten()).view(-1, 1, *weights.shape[1:])
    # A block's groups get an axis for each bit of their index, so that the loops over them unroll with fixed shifts.
    if terms.ndim > 4:
        terms = terms.unflatten(3, [1, *[2] * (terms.shape[3].bit_length() - 1)])
    out = -terms.sum(list(range(2, terms.ndim))).view(*x.shape[:-1], len(packed))
    autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return out.to(torch.get_autocast_dtype(x.device.type) if autocast else x.dtype)


def _by_slices(x: Tensor, packed: Tensor, qtype: QuantType) -> Tensor:
    # Each slice reads all of `x`, so a slice is never the smaller of the two.
    step = max(max(_CPU_SLICE if x.is_cpu else _ACCELERATOR_SLICE, x.numel()) // x.shape[-1], 1)
    first = _gemm(x, packed[:step], qtype)
    if step >= len(packed):
        return first
    out = first.new_empty(*x.shape[:-1], len(packed))
    out[..., :step] = first
    del first
    for start in range(step, len(packed), step):
        out[..., start : start + step] = _gemm(x, packed[start : start + step], qtype)
    return out
