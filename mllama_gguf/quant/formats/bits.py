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

_HAS_LONG_LOOPS = torch.__version__ >= "2.14"

EVERY_BYTE = torch.from_numpy(np.arange(1 << 8, dtype=np.int32))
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


def interleaved_words(data: Tensor) -> Tensor:
    """Bytes `[..., 32n]` as int32 `[..., n, 16]`, where each 16 words come in the order 0, 8, 1, 9 and so on.

    A compiled loop would load every second byte one by one. Here every load is of 16 adjacent bytes.
    """
    data = data.unflatten(-1, (-1, 32))
    is_odd = (torch.arange(16, dtype=torch.int32, device=data.device) & 1).bool()
    low, high = (
        torch.where(is_odd, data[..., at + 15 : at + 31].int(), data[..., at : at + 16].int()) for at in (0, 1)
    )
    return low | (high << 8)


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


def materialized(tensor: Tensor) -> Tensor:
    """The same tensor. Inductor can give strides only to one in memory, so it computes this one ahead of its uses.

    Left alone, it writes out whichever expression first grows too long, and that may be all of a matrix's weights.
    The tensor must be newly computed, since Inductor can lose the offset of a slice here.
    """
    return tensor.as_strided(tensor.shape, tensor.stride())


def in_long_loop(tensor: Tensor) -> bool:
    """Whether Inductor will keep an expression of up to 50 operations and 12 loads inside the loop that uses it.

    It does on a CPU. On a GPU, and in torch 2.11, it writes out one of over 30 operations or 8 loads.
    """
    return _HAS_LONG_LOOPS and torch.compiler.is_compiling() and tensor.is_cpu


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


def small_float(bits: Tensor, width: int, table: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Looking one up is far quicker than computing it, and takes far fewer operators to trace."""
    if needs_own_table(bits):
        table = materialized(compute(torch.arange(1 << width, dtype=torch.int32, device=bits.device)))
    return look_up(table, bits)


def in_subnormals(size: Tensor, sign: Tensor | int, fraction_bits: int) -> Tensor:
    """A float with up to 5 bits of exponent, in units of its smallest value. `size` is its bits but the `sign`."""
    power = ((size >> fraction_bits) - 1).clamp(min=0)
    return (size - (power << fraction_bits)).float() * ((1 - (sign << 1)) << power).float()


def computed_half(bits: Tensor) -> Tensor:
    """1 bit of sign, 5 of exponent, 10 of fraction."""
    size = bits & 32767
    value = in_subnormals(size, bits >> 15, 10) * 2.0**88 * 2.0**-112  # Only the highest exponent overflows.
    return torch.where(size > 31 << 10, torch.nan, value)


def half(bits: Tensor) -> Tensor:
    """A half-precision float from its bits in an int32."""
    return small_float(bits, 16, _EVERY_F16, computed_half)


def scaled(value: Tensor | float, power: Tensor, factor: Tensor | float) -> Tensor:
    """`value * factor * 2 ** (power - 70)`, for an int32 `power` of 0 to 255 whose last 3 bits count as 0.

    That power of two overflows a shift and a float, so it is applied in two halves.
    """
    root = (1 << (power >> 3)).float()
    square = root * root
    fourth = square * square
    return value * (fourth * 2.0**-70) * (fourth * factor)


def _single(size: Tensor, is_negative: Tensor, fraction_bits: int) -> Tensor:
    """A float whose `size` is 8 bits of exponent and then its fraction."""
    power = ((size >> fraction_bits) - 1).clamp(min=0)
    significand = (size - (power << fraction_bits)) << (power & 7)
    unit = 2.0 ** (-56 - fraction_bits)
    value = scaled(significand.float(), power, torch.where(is_negative, -unit, unit).float())
    return torch.where(size > 255 << fraction_bits, torch.nan, value)


def f16(data: Tensor) -> Tensor:
    if in_long_loop(data) and not needs_own_table(data):  # It takes two operations fewer.
        return _EVERY_F16.view(256, 256)[data[..., 1:].int(), data[..., :1].int()]
    return half(integer(data))


def computed_bfloat(bits: Tensor) -> Tensor:
    """The top half of a float32."""
    return _single(bits & 32767, bits > 32767, 7)


def bf16(data: Tensor) -> Tensor:
    return small_float(integer(data), 16, _EVERY_BF16, computed_bfloat)


def f32(data: Tensor) -> Tensor:
    top = data[..., 3:].int()
    return _single(integer(data[..., :3]) | ((top & 127) << 24), top > 127, 23)


def computed_e4m3(bits: Tensor) -> Tensor:
    """1 bit of sign, 4 of exponent, 3 of fraction. It has no infinity, and is NaN where the last seven are all set."""
    size = bits & 127
    return torch.where(size == 127, torch.nan, in_subnormals(size, bits >> 7, 3) * 2.0**-9)


_EVERY_F8_E4M3 = computed_e4m3(EVERY_BYTE)


def f8_e4m3(data: Tensor) -> Tensor:
    return small_float(integer(data), 8, _EVERY_F8_E4M3, computed_e4m3)
