"""A packed weight that knows its format, for other libraries' code that reads a layer's `weight` itself."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mllama_gguf.internals import as_subclass, parse_to
from mllama_gguf.quant.formats import dequantize, row_length
from mllama_gguf.quant.ggml_types import QuantType

_SLICE = 1 << 21  # Weights expanded at a time.


class PackedParameter(nn.Parameter):
    """It has no `__torch_function__`, so it traces like any other parameter, and its shape is that of its bytes.

    Flux's LoRA loader goes by the class's name, and uses `quant_type`, `quant_shape` and `as_tensor`. TRL's trainers
    multiply by `weight[start:end].to(dtype)` of the output layer. Each format has a subclass, since copying and
    offloading rebuild a parameter from its class and drop its attributes.
    """

    quant_type: ClassVar[QuantType]

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "PackedParameter":
        return as_subclass(cls, data, requires_grad)  # Parameter's own refuses a subclass as `data`.

    @property
    def quant_shape(self) -> tuple[int, int]:
        return len(self), row_length(self, self.quant_type)

    def as_tensor(self) -> Tensor:
        return self.data

    def __getitem__(self, index: Any) -> Tensor:
        part = super().__getitem__(index)
        return packed_parameter(part, self.quant_type) if isinstance(index, slice) else part

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """In a floating-point type, it is the weights' values. A module's own `to` never asks for one."""
        device, dtype, _ = parse_to(*args, **kwargs)
        if dtype is not None and dtype.is_floating_point:
            return expanded(self.data.to(device), self.quant_type, dtype)
        moved = super().to(*args, **kwargs)
        return moved if moved is self or moved.dtype != self.dtype else packed_parameter(moved, self.quant_type)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return packed_parameter, (self.data, self.quant_type)


@functools.cache
def _parameter_class(qtype: QuantType) -> type[PackedParameter]:
    return type("GGUFParameter", (PackedParameter,), {"quant_type": qtype})


def packed_parameter(packed: Tensor, qtype: QuantType) -> PackedParameter:
    return _parameter_class(qtype)(packed)


def traceable(packed: Tensor) -> Tensor:
    """Within a function mode, as in an attention module, dynamo can read no attribute of a `PackedParameter`."""
    return torch.detach(packed) if isinstance(packed, PackedParameter) else packed


def expanded(packed: Tensor, qtype: QuantType, dtype: torch.dtype) -> Tensor:
    """`dequantize` for a large matrix, whose temporaries would be several times the result."""
    values = packed.new_empty(len(packed), row_length(packed, qtype), dtype=dtype)
    step = max(_SLICE // values.shape[1], 1)
    for rows, out in zip(packed.split(step), values.split(step), strict=True):
        out.copy_(dequantize(rows, qtype, dtype))
    return values
