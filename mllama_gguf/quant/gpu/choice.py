"""Chooses among the fused matmul, an expansion for cuBLAS, and plain operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mllama_gguf.quant import plain
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import QuantType
from mllama_gguf.quant.gpu import trial

_SLICE = 1 << 26  # Weights expanded at a time. All of the 11B's matrices but the output fit.


def most_tokens(dtype: torch.dtype) -> int:
    """For a fused matmul. It passes over the matrix once for every 8 tokens, or without tensor cores for each one.

    An expansion moves about as many bytes as 8 passes. Only bfloat16 implies a GPU with tensor cores that Triton uses.
    """
    return 64 if dtype == torch.bfloat16 else 16


def linear(x: Tensor, packed: Tensor, qtype: QuantType) -> Tensor:
    """`x @ dequantize(packed).T`. Its gradient is in `quant/backward.py`."""
    few = plain.has_few_tokens(x, most_tokens(x.dtype))
    if few and trial.works("product", x.dtype, x.device, qtype.value):
        return torch.ops.mllama_gguf.triton_product(x, packed, qtype.value)
    if not trial.works("expand", x.dtype, x.device, qtype.value):
        return plain.linear(x, packed, qtype)
    slices = packed.split(max(_SLICE // x.shape[-1] // 8, 1) * 8)  # Any 8 rows keep the next slice aligned.
    parts = [F.linear(x, torch.ops.mllama_gguf.triton_expand(rows, qtype.value, x.dtype)) for rows in slices]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def expanded(packed: Tensor, qtype: QuantType, dtype: torch.dtype) -> Tensor:
    """`dequantize(packed, qtype, dtype)`."""
    if not packed.numel() or not trial.works("expand", dtype, packed.device, qtype.value):
        return dequantize(packed, qtype, dtype)
    rows = torch.ops.mllama_gguf.triton_expand(packed.reshape(-1, packed.shape[-1]), qtype.value, dtype)
    return rows.view(*packed.shape[:-1], -1)
