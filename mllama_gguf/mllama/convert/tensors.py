"""Brings one tensor into its new format, a slice of rows at a time."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.adapter import Update
from mllama_gguf.loaders.tensors import empty_bytes
from mllama_gguf.quant import QuantLinear, quantize
from mllama_gguf.quant.ggml_types import QuantType
from mllama_gguf.quant.quantizing import FLOATS, as_floats

_SLICE = 1 << 22  # Weights.


def encoded(
    name: str,
    tensor: StoredTensor,
    qtype: QuantType,
    update: Update | None,
    advance: Callable[[int], object],
) -> StoredTensor:
    """`name` is for errors. `advance` is told how many more weights are done."""

    def read() -> Tensor:
        try:
            return _encode(tensor, qtype, update, advance).flatten()
        except ValueError as error:
            raise ValueError(f"In the tensor {name}: {error}") from None

    return StoredTensor(read, qtype, tensor.shape)


def _encode(tensor: StoredTensor, qtype: QuantType, update: Update | None, advance: Callable[[int], object]) -> Tensor:
    packed, length = tensor.packed(), math.prod(tensor.shape[1:])
    if len(tensor.shape) == 1:
        packed, length = packed.view(1, -1), tensor.shape[0]
    if qtype == tensor.qtype and update is None:
        _check_finite(packed, qtype, length)
        advance(len(packed) * length)
        return packed
    out, step = empty_bytes(replace(tensor, qtype=qtype).nbytes).view(len(packed), -1), max(_SLICE // length, 1)
    for start in range(0, len(packed), step):
        rows = slice(start, start + step)
        values = as_floats(packed[rows], tensor.qtype)
        if update is not None:
            values = torch.addmm(values.float(), update.up[rows], update.down, alpha=update.scaling)
        out[rows] = quantize(values, qtype)
        advance(values.numel())
    return out


def _check_finite(packed: Tensor, qtype: QuantType, length: int) -> None:
    # A bad scale spoils its row's sum, which the kernels find at the speed of memory.
    values = packed.view(FLOATS[qtype]) if qtype in FLOATS else QuantLinear(packed, qtype)(torch.ones(length))
    if not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError("A weight is NaN or infinite.")
