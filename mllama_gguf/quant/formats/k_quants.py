"""The K formats: blocks of 256 weights, in groups that each have a small integer scale."""

import torch
from torch import Tensor

from mllama_gguf.quant.formats.bits import f16, fields, in_long_loop, materialized, planes, signed
from mllama_gguf.quant.formats.groups import Groups


def q2_k(blocks: Tensor) -> Groups:
    """16 groups: 4-bit scale and min in one byte each, 2-bit q[256], f16 d, f16 dmin.

    A weight is d * scale * q - dmin * min.
    """
    both, qs, d, dmin = blocks.split([16, 64, 2, 2], dim=-1)
    return Groups(planes(qs, 2, 32), f16(d) * (both & 15), mins=f16(dmin) * (both >> 4))


def q3_k(blocks: Tensor) -> Groups:
    """16 groups: the high bit of q[256], their low 2 bits, the low 4 and high 2 bits of scale[16], f16 d.

    A weight is d * (scale - 32) * (q - 4).
    """
    high, low, scales_low, scales_high, d = blocks.split([32, 64, 8, 4, 2], dim=-1)
    scales = fields(scales_low, 4).flatten(-2) | (fields(scales_high, 2).flatten(-2) << 4)
    q = planes(low, 2, 32).add_(planes(high, 1, 32), alpha=4)
    return Groups(q.sub_(4), materialized(f16(d)) * (scales - 32))


def _6_bit_scales(data: Tensor) -> tuple[Tensor, Tensor]:
    """scale[8] and min[8], from 12 bytes.

    Groups 0 to 3 have the low 6 bits of a byte. Groups 4 to 7 have a nibble of the last four, under the 2 spare bits.
    """
    if not in_long_loop(data):
        first, rest = signed(data[..., :8]).unflatten(-1, (2, 4)), data[..., 8:]
        scales, mins = torch.cat([first & 63, fields(rest, 4) | ((first >> 2) & 48)], dim=-1).unbind(-2)
        return scales, mins
    *firsts, rest = data.int().unflatten(-1, (3, 1, 4)).unbind(-3)
    later = torch.arange(2, dtype=torch.int32, device=data.device)[:, None]
    scales, mins = (
        (((first >> 2 * later) & (63 - 15 * later)) | (nibble & 15 * later)).flatten(-2)
        for first, nibble in zip(firsts, (rest, rest >> 4), strict=True)
    )
    return scales, mins


def q4_k(blocks: Tensor) -> Groups:
    """8 groups: f16 d, f16 dmin, 6-bit scale[8] and min[8], 4-bit q[256]. A weight is d * scale * q - dmin * min."""
    d, dmin, both, qs = blocks.split([2, 2, 12, 128], dim=-1)
    scales, mins = _6_bit_scales(both)
    return Groups(planes(qs, 4, 32), f16(d) * scales, mins=f16(dmin) * mins)


def q5_k(blocks: Tensor) -> Groups:
    """As Q4_K, with the high bit of q[256] before their low 4 bits."""
    d, dmin, both, high, low = blocks.split([2, 2, 12, 32, 128], dim=-1)
    scales, mins = _6_bit_scales(both)
    q = planes(low, 4, 32).add_(planes(high, 1, 32), alpha=16)
    return Groups(q, materialized(f16(d)) * scales, mins=materialized(f16(dmin)) * mins)


def q6_k(blocks: Tensor) -> Groups:
    """16 groups: the low 4 bits of q[256], their high 2 bits, int8 scale[16], f16 d.

    A weight is d * scale * (q - 32).
    """
    low, high, scales, d = blocks.split([128, 64, 16, 2], dim=-1)
    q = planes(low, 4, 64).add_(planes(high, 2, 32), alpha=16)
    return Groups(q.sub_(32), f16(d) * signed(scales))
