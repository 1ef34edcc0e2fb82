"""Integers and floats from the bytes that hold them.

Nothing here reinterprets bytes with `Tensor.view(dtype)`, which breaks tracing and is suspected in wrong
compiled results (PyTorch issues 151589 and 172747). Floats are built from their fields, exactly.
"""

import torch
from torch import Tensor


def integer(data: Tensor) -> Tensor:
    """Little-endian bytes `[..., n]` as int32 `[..., 1]`, for n up to 3."""
    value = data[..., :1].int()
    for index in range(1, data.shape[-1]):
        value = value | (data[..., index : index + 1].int() << 8 * index)
    return value


def words(data: Tensor) -> Tensor:
    """Bytes `[..., 2n]` as unsigned 16-bit values, int32 `[..., n]`."""
    return integer(data.unflatten(-1, (-1, 2))).squeeze(-1)


def signed(data: Tensor) -> Tensor:
    return (data ^ 128).float() - 128


def fields(data: Tensor, bits: int) -> Tensor:
    """The `bits`-wide fields of bytes `[..., n]`, lowest first, as `[..., 8 // bits, n]`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unsqueeze(-2) >> shifts[:, None]) & (2**bits - 1)


def planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Every field of bytes `[..., n]`, where each `run` of bytes gives all its lowest fields first."""
    return fields(data.unflatten(-1, (-1, run)), bits).flatten(-3)


def in_order(data: Tensor, bits: int) -> Tensor:
    """Every field of bytes `[..., n]`, byte after byte."""
    return planes(data, bits, 1)


def _not_finite(fraction: Tensor) -> Tensor:
    """What a float with the highest exponent means."""
    return torch.where(fraction == 0, torch.inf, torch.nan).float()


def half(bits: Tensor) -> Tensor:
    """A half-precision float from its bits in an int32: 1 of sign, 5 of exponent, 10 of fraction."""
    exponent, fraction = (bits >> 10) & 31, bits & 1023
    significand = fraction + (exponent.clamp(max=1) << 10)
    size = significand.float() * (1 << (exponent - 1).clamp(min=0)).float() * 2.0**-24
    size = torch.where(exponent == 31, _not_finite(fraction), size)
    return torch.where(bits >= 32768, -size, size)


def scaled(value: Tensor, power: Tensor) -> Tensor:
    """`value * 2 ** (power - 128)` for an int32 `power` of 0 to 255.

    That power of two overflows a shift, so it is applied as three factors.
    """
    root = (1 << (power >> 3).long()).float() * 2.0**-16
    factor = (root * root) * (root * root)
    return value * (1 << (power & 7)).float() * factor * factor


def _single(top: Tensor, low_bits: Tensor | int) -> Tensor:
    """A float32 from its top two bytes and its low 16 bits: 1 sign bit, 8 of exponent, 23 of fraction."""
    bits = integer(top)
    exponent, fraction = (bits >> 7) & 255, ((bits & 127) << 16) | low_bits
    significand = fraction + (exponent.clamp(max=1) << 23)
    size = scaled(significand.float() * 2.0**-22, exponent.clamp(min=1))
    size = torch.where(exponent == 255, _not_finite(fraction), size)
    return torch.where(bits >= 32768, -size, size)


def f16(data: Tensor) -> Tensor:
    return half(integer(data))


def bf16(data: Tensor) -> Tensor:
    """The top half of a float32."""
    return _single(data, 0)


def f32(data: Tensor) -> Tensor:
    return _single(data[..., 2:], integer(data[..., :2]))


def by_group(scales: Tensor, q: Tensor, mins: Tensor | None = None) -> Tensor:
    """`scale * q - min`, where `q` `[..., weights]` falls into as many equal groups as there are `scales`."""
    weights = scales.unsqueeze(-1) * q.unflatten(-1, (scales.shape[-1], -1))
    return (weights if mins is None else weights - mins.unsqueeze(-1)).flatten(-2)
