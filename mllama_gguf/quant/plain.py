"""Matmuls with a packed matrix, in plain operators."""

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mllama_gguf.quant.formats import dequantize

# Weights expanded at a time. On a CPU the intermediate results should stay in its cache.
_CPU_SLICE = 1 << 20
_ACCELERATOR_SLICE = 1 << 24


def linear(x: Tensor, packed: Tensor, qtype: GGMLQuantizationType) -> Tensor:
    """`x @ dequantize(packed).T`."""
    if not torch.compiler.is_compiling():
        return _linear_by_slices(x, packed, qtype)
    # Traced, the loop over slices would unroll.
    if x.ndim == 1 or statically_known_true(x.shape[-2] == 1):
        # The compiler fuses dequantization into a sum, though not into a matmul, so no weight is written out.
        return (x.unsqueeze(-2).float() * dequantize(packed, qtype)).sum(-1).to(x.dtype)
    return F.linear(x, dequantize(packed, qtype, x.dtype))


def _linear_by_slices(x: Tensor, packed: Tensor, qtype: GGMLQuantizationType) -> Tensor:
    # Each slice reads all of `x`, so a slice is never the smaller of the two.
    step = max(max(_CPU_SLICE if x.is_cpu else _ACCELERATOR_SLICE, x.numel()) // x.shape[-1], 1)
    first = F.linear(x, dequantize(packed[:step], qtype, x.dtype))
    if step >= len(packed):
        return first
    out = first.new_empty(*x.shape[:-1], len(packed))
    out[..., :step] = first
    del first
    for start in range(step, len(packed), step):
        out[..., start : start + step] = F.linear(x, dequantize(packed[start : start + step], qtype, x.dtype))
    return out
