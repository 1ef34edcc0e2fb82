"""Integers and floats from the bytes that hold them.

Nothing here reinterprets a tensor with `Tensor.view(dtype)`, which breaks tracing and is suspected in wrong
compiled results (PyTorch issues 151589 and 172747). Floats are looked up or built from their fields, exactly.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mllama_gguf.internals import is_fake

LANES = 16  # The weights in the shortest group, and the floats in a CPU's widest vector.

# By their bits.
_EVERY_F16 = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32))
_EVERY_BF16 = torch.from_numpy((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32))


def integer(data: Tensor) -> Tensor:
    """Little-endian bytes `[..., n]` as int32 `[..., 1]`, for n up to 3."""
    value = data[..., :1].int()
    for index in range(1, data.shape[-1]):
        value = value.add(data[..., index : index + 1].int(), alpha=256**index)
    return value


def words(data: Tensor) -> Tensor:
    """Bytes `[..., 2n]` as unsigned 16-bit values, int32 `[..., n]`."""
    return integer(data.unflatten(-1, (-1, 2))).squeeze(-1)


def signed(data: Tensor) -> Tensor:
    """Bytes as signed integers, in the type that is quickest to work on.

    A compiled loop wants them as wide as the floats that they will become. Eager operators want them narrow.
    """
    return (data.int() ^ 128) - 128 if torch.compiler.is_compiling() else data.to(torch.int8)


def fields(data: Tensor, bits: int, axis: int = -2) -> Tensor:
    """The `bits`-wide fields of bytes, lowest first, along a new `axis` of `8 // bits`."""
    if torch.compiler.is_compiling():  # Inductor would write out the stack below.
        shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=data.device)
        return (data.int().unsqueeze(axis) >> shifts.view(-1, *[1] * (-1 - axis))) & (2**bits - 1)
    data = signed(data)  # On a CPU, shifting these adjacent bytes by a number is five times as quick as by a tensor.
    return torch.stack([data, *(data >> shift for shift in range(bits, 8, bits))], axis).bitwise_and_(2**bits - 1)


def planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Every field of bytes `[..., n]`, where each `run` of bytes gives all its lowest fields first.

    They come as `[..., m, LANES]`, or with a shorter run for the last axis. Were it flattened, a compiler could not
    tell that its bytes are adjacent, and would load them one by one.
    """
    lanes = min(run, LANES)
    return fields(data.unflatten(-1, (-1, run // lanes, lanes)), bits, axis=-3).flatten(-4, -2)


def in_order(data: Tensor, bits: int) -> Tensor:
    """Every field of bytes `[..., n]`, byte after byte."""
    return fields(data, bits, axis=-1).flatten(-2)


def _not_finite(fraction: Tensor) -> Tensor:
    """What a float with the highest exponent means."""
    return torch.where(fraction == 0, torch.inf, torch.nan).float()


def materialized(tensor: Tensor) -> Tensor:
    """The same tensor. Inductor can give strides only to one in memory, so it computes this one ahead of its uses.

    Left alone, it writes out whichever expression first grows too long, and that may be all of a matrix's weights.
    """
    return tensor.as_strided(tensor.shape, tensor.stride())


def needs_own_table(codes: Tensor) -> bool:
    """Whether a table that the module holds is of no use, so that the graph must make one."""
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return not codes.is_cpu  # A copy from the host would not fit in a CUDA graph.
    return is_fake(codes)  # Other tracers, such as that of a backward pass, take in no real tensor.


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """`table[codes]`, on the device of the codes."""
    if torch.compiler.is_compiling():
        return table.to(codes.device)[codes.int()]
    if table.device != codes.device:
        table = _copy_on(codes.device, table)
    return table.index_select(0, codes.int().flatten()).view(*codes.shape, *table.shape[1:])  # Several times as quick.


@functools.cache
def _copy_on(device: torch.device, table: Tensor) -> Tensor:
    """It is kept, since a CUDA graph can hold no copy from the host."""
    with torch.inference_mode(False):
        return table.to(device)


def _small_float(bits: Tensor, width: int, table: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Looking one up is far quicker than computing it, and takes far fewer operators to trace."""
    if needs_own_table(bits):
        table = materialized(compute(torch.arange(1 << width, dtype=torch.int32, device=bits.device)))
    return look_up(table, bits)


def _computed_half(bits: Tensor) -> Tensor:
    """1 bit of sign, 5 of exponent, 10 of fraction."""
    exponent, fraction = (bits >> 10) & 31, bits & 1023
    significand = fraction + (exponent.clamp(max=1) << 10)
    size = significand.float() * (1 << (exponent - 1).clamp(min=0)).float() * 2.0**-24
    size = torch.where(exponent == 31, _not_finite(fraction), size)
    return torch.where(bits >= 32768, -size, size)


def half(bits: Tensor) -> Tensor:
    """A half-precision float from its bits in an int32."""
    return _small_float(bits, 16, _EVERY_F16, _computed_half)


def scaled(value: Tensor | float, power: Tensor) -> Tensor:
    """`value * 2 ** (power - 128)` for an int32 `power` of 0 to 255.

    That power of two overflows a shift, so it is applied as three factors.
    """
    root = (1 << (power >> 3).long()).float() * 2.0**-16
    factor = (root * root) * (root * root)
    return value * (1 << (power & 7)).float() * factor * factor


def _single(bits: Tensor, low_bits: Tensor | int = 0) -> Tensor:
    """A float32 from its top 16 bits and its low 16: 1 bit of sign, 8 of exponent, 23 of fraction."""
    exponent, fraction = (bits >> 7) & 255, ((bits & 127) << 16) | low_bits
    significand = fraction + (exponent.clamp(max=1) << 23)
    size = scaled(significand.float() * 2.0**-22, exponent.clamp(min=1))
    size = torch.where(exponent == 255, _not_finite(fraction), size)
    return torch.where(bits >= 32768, -size, size)


def f16(data: Tensor) -> Tensor:
    return half(integer(data))


def bf16(data: Tensor) -> Tensor:
    """The top half of a float32."""
    return _small_float(integer(data), 16, _EVERY_BF16, _single)


def f32(data: Tensor) -> Tensor:
    return _single(integer(data[..., 2:]), integer(data[..., :2]))


def _computed_e4m3(bits: Tensor) -> Tensor:
    """In the places of a half's, its fields mean 256 times less."""
    size = bits & 127
    return torch.where(size == 127, torch.nan, 256 * _computed_half((bits >> 7 << 15) | (size << 7)))


_EVERY_F8_E4M3 = _computed_e4m3(torch.from_numpy(np.arange(1 << 8, dtype=np.int32)))


def f8_e4m3(data: Tensor) -> Tensor:
    """1 bit of sign, 4 of exponent, 3 of fraction. It has no infinity, and is NaN where the last seven are all set."""
    return _small_float(integer(data), 8, _EVERY_F8_E4M3, _computed_e4m3)
