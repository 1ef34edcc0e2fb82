"""Tensors as the keys of a cache, which must not keep their memory alive.

Whatever depends only on where some tensors lie, and not on their values, holds for any tensors with equal `layouts`.
"""

import ctypes
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

Layouts = tuple[tuple[Any, ...], ...]

_FIELDS = Tensor.data_ptr, attrgetter("shape"), Tensor.stride, attrgetter("dtype")


def layouts(tensors: Sequence[Tensor]) -> Layouts:
    """The addresses, shapes, strides and dtypes of CPU tensors."""
    return tuple(tuple(map(field, tensors)) for field in _FIELDS)


def borrowed(described: Layouts) -> list[Tensor]:
    """Tensors over the same memory. Read them only while some tensors with those layouts are alive."""
    return [_borrow(*fields) for fields in zip(*described, strict=True)]


def _borrow(address: int, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not shape.numel():
        return torch.empty(shape, dtype=dtype, device="cpu")
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_uint8 * ((last + 1) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
