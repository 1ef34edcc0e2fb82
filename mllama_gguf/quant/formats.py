"""Dequantization in plain operators: the reference, and the path for any device.

Nothing here reinterprets bytes with `Tensor.view(dtype)`, which breaks tracing and is suspected in wrong
compiled results (PyTorch issues 151589 and 172747). Floats are built from their fields, exactly.

Each format's function maps uint8 blocks `[..., bytes]` to float32 weights `[..., weights]`.
"""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor


def _integer(data: Tensor) -> Tensor:
    """Little-endian bytes `[..., n]` as int32 `[..., 1]`, for n up to 3."""
    value = data[..., :1].int()
    for index in range(1, data.shape[-1]):
        value = value | (data[..., index : index + 1].int() << 8 * index)
    return value


def _signed(data: Tensor) -> Tensor:
    return (data ^ 128).float() - 128


def _fields(data: Tensor, bits: int) -> Tensor:
    """The `bits`-wide fields of bytes `[..., n]`, lowest first, as `[..., 8 // bits, n]`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unsqueeze(-2) >> shifts[:, None]) & (2**bits - 1)


def _not_finite(fraction: Tensor) -> Tensor:
    """What a float with the highest exponent means."""
    return torch.where(fraction == 0, torch.inf, torch.nan).float()


def _f16(blocks: Tensor) -> Tensor:
    """1 sign bit, 5 of exponent, 10 of fraction."""
    bits = _integer(blocks)
    exponent, fraction = (bits >> 10) & 31, bits & 1023
    significand = fraction + (exponent.clamp(max=1) << 10)
    size = significand.float() * (1 << (exponent - 1).clamp(min=0)).float() * 2.0**-24
    size = torch.where(exponent == 31, _not_finite(fraction), size)
    return torch.where(bits >= 32768, -size, size)


def _single(top: Tensor, low_bits: Tensor | int) -> Tensor:
    """A float32 from its top two bytes and its low 16 bits: 1 sign bit, 8 of exponent, 23 of fraction."""
    bits = _integer(top)
    exponent, fraction = (bits >> 7) & 255, ((bits & 127) << 16) | low_bits
    significand = fraction + (exponent.clamp(max=1) << 23)
    # 2**(power - 150) overflows a shift, and float32 too, so it is applied as three factors.
    power = exponent.clamp(min=1)
    root = (1 << (power >> 3).long()).float() * 2.0**-16
    factor = (root * root) * (root * root)
    size = significand.float() * (1 << (power & 7)).float() * 2.0**-22 * factor * factor
    size = torch.where(exponent == 255, _not_finite(fraction), size)
    return torch.where(bits >= 32768, -size, size)


def _bf16(blocks: Tensor) -> Tensor:
    """The top half of a float32."""
    return _single(blocks, 0)


def _f32(blocks: Tensor) -> Tensor:
    """A little-endian float32."""
    return _single(blocks[..., 2:], _integer(blocks[..., :2]))


def _q8_0(blocks: Tensor) -> Tensor:
    """32 weights: f16 d, int8 q[32]. A weight is d * q."""
    return _f16(blocks[..., :2]) * _signed(blocks[..., 2:])


def _q4_k(blocks: Tensor) -> Tensor:
    """256 weights in 8 groups: f16 d, f16 dmin, 6-bit scale[8] and min[8], 4-bit q[256].

    A weight is d * scale * q - dmin * min. Each run of 32 bytes holds one group in its low nibbles and the
    next in its high ones.
    """
    d, dmin, first, rest, qs = blocks.split([2, 2, 8, 4, 128], dim=-1)
    # Groups 0 to 3 have the low 6 bits of a byte. Groups 4 to 7 have a nibble of `rest`, under the 2 spare bits.
    first = first.unflatten(-1, (2, 4))
    scales, mins = torch.cat([first & 63, _fields(rest, 4) | (first >> 6 << 4)], dim=-1).unbind(-2)
    q = _fields(qs.unflatten(-1, (4, 32)), 4).flatten(-3, -2)
    return ((_f16(d) * scales).unsqueeze(-1) * q - (_f16(dmin) * mins).unsqueeze(-1)).flatten(-2)


def _q6_k(blocks: Tensor) -> Tensor:
    """256 weights in 16 groups: the low 4 bits of q[256], their high 2 bits, int8 scale[16], f16 d.

    A weight is d * scale * (q - 32). Each half of the block is packed by itself.
    """
    low, high, scales, d = blocks.split([128, 64, 16, 2], dim=-1)
    low = _fields(low.unflatten(-1, (2, 64)), 4).flatten(-3)
    high = _fields(high.unflatten(-1, (2, 32)), 2).flatten(-3)
    q = (low | (high << 4)).unflatten(-1, (16, 16)).float() - 32
    return ((_f16(d) * _signed(scales)).unsqueeze(-1) * q).flatten(-2)


FORMATS: dict[GGMLQuantizationType, Callable[[Tensor], Tensor]] = {
    GGMLQuantizationType.F32: _f32,
    GGMLQuantizationType.F16: _f16,
    GGMLQuantizationType.BF16: _bf16,
    GGMLQuantizationType.Q8_0: _q8_0,
    GGMLQuantizationType.Q4_K: _q4_k,
    GGMLQuantizationType.Q6_K: _q6_k,
}


def row_length(packed: Tensor, qtype: GGMLQuantizationType) -> int:
    """How many weights a row of `packed` holds. Raises if it is not whole blocks of a supported type."""
    if qtype not in FORMATS:
        supported = ", ".join(known.name for known in FORMATS)
        raise ValueError(f"Cannot dequantize the type {getattr(qtype, 'name', qtype)}. Supported: {supported}.")
    weights, size = GGML_QUANT_SIZES[qtype]
    if packed.dtype != torch.uint8 or packed.ndim == 0 or packed.shape[-1] % size:
        raise ValueError(
            f"Packed {GGMLQuantizationType(qtype).name} weights are uint8 rows of {size}-byte blocks, "
            f"got {packed.dtype} of shape {tuple(packed.shape)}."
        )
    return packed.shape[-1] // size * weights


def dequantize(packed: Tensor, qtype: GGMLQuantizationType, dtype: torch.dtype = torch.float32) -> Tensor:
    """Expand uint8 `[..., bytes per row]`, in the file's layout, to `[..., weights per row]`.

    In float32 the result equals `gguf.dequantize` bit for bit. Other types are that result, rounded once.
    """
    length = row_length(packed, qtype)
    weights, size = GGML_QUANT_SIZES[qtype]
    blocks = packed.unflatten(-1, (length // weights, size))
    return FORMATS[qtype](blocks).flatten(-2).to(dtype)
