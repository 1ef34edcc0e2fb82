"""Chooses among the fused matmul, an expansion for cuBLAS, and plain operators."""

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.quant import plain
from mllama_gguf.quant.gpu import trial

_FEW_TOKENS = 32  # The fused matmul unpacks the matrix once for every 16 tokens.
_SLICE = 1 << 26  # Weights expanded at a time. All of the 11B's matrices but the output fit.


def linear(x: Tensor, packed: Tensor, qtype: GGMLQuantizationType) -> Tensor:
    """`x @ dequantize(packed).T`."""
    few = plain.has_few_tokens(x, _FEW_TOKENS)
    if few and not x.requires_grad and trial.works("product", qtype.value, x.dtype, x.device):
        return torch.ops.mllama_gguf.triton_product(x, packed, qtype.value)
    if not trial.works("expand", qtype.value, x.dtype, x.device):
        return plain.linear(x, packed, qtype)
    slices = packed.split(max(_SLICE // x.shape[-1], 1))
    parts = [F.linear(x, torch.ops.mllama_gguf.triton_expand(rows, qtype.value, x.dtype)) for rows in slices]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
