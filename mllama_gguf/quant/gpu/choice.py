"""Chooses between the Triton operators and plain ones."""

import torch
from torch import Tensor

from mllama_gguf.quant import plain
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import QuantType
from mllama_gguf.quant.gpu.support import has_kernels


def linear(x: Tensor, packed: Tensor, qtype: QuantType, bias: Tensor | None = None, int8_tokens: int = 0) -> Tensor:
    """`x @ dequantize(packed).T + bias`. Its gradient is in `quant/backward.py`."""
    if not has_kernels(x.device, qtype.value):
        return plain.add_bias(plain.linear(x, packed, qtype), bias)
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return torch.ops.mllama_gguf.triton_linear.default(x, packed, qtype.value, bias, int8_tokens)


def expanded(packed: Tensor, qtype: QuantType, dtype: torch.dtype) -> Tensor:
    """`dequantize(packed, qtype, dtype)`."""
    if not packed.numel() or not has_kernels(packed.device, qtype.value):
        return dequantize(packed, qtype, dtype)
    rows = torch.ops.mllama_gguf.triton_expand(packed.reshape(-1, packed.shape[-1]), qtype.value, dtype)
    return rows.view(*packed.shape[:-1], -1)
