"""The K formats: blocks of 256 weights, in groups that each have a small integer scale."""

import torch
from torch import Tensor

from mllama_gguf.quant.formats.bits import f16, fields, planes, signed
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
    return Groups(q.sub_(4), f16(d) * (scales - 32))


def _with_6_bit_scales(head: Tensor, q: Tensor) -> Groups:
    """`head` is f16 d, f16 dmin, 6-bit scale[8] and min[8]. A weight is d * scale * q - dmin * min."""
    d, dmin, first, rest = head.split([2, 2, 8, 4], dim=-1)
    # Groups 0 to 3 have the low 6 bits of a byte. Groups 4 to 7 have a nibble of `rest`, under the 2 spare bits.
    first = signed(first).unflatten(-1, (2, 4))
    scales, mins = torch.cat([first & 63, fields(rest, 4) | ((first >> 2) & 48)], dim=-1).unbind(-2)
    return Groups(q, f16(d) * scales, mins=f16(dmin) * mins)


def q4_k(blocks: Tensor) -> Groups:
    """8 groups: their scales and mins, 4-bit q[256]."""
    head, qs = blocks.split([16, 128], dim=-1)
    return _with_6_bit_scales(head, planes(qs, 4, 32))


def q5_k(blocks: Tensor) -> Groups:
    """8 groups: their scales and mins, the high bit of q[256], their low 4 bits."""
    head, high, low = blocks.split([16, 32, 128], dim=-1)
    return _with_6_bit_scales(head, planes(low, 4, 32).add_(planes(high, 1, 32), alpha=16))


def q6_k(blocks: Tensor) -> Groups:
    """16 groups: the low 4 bits of q[256], their high 2 bits, int8 scale[16], f16 d.

    A weight is d * scale * (q - 32).
    """
    low, high, scales, d = blocks.split([128, 64, 16, 2], dim=-1)
    q = planes(low, 4, 64).add_(planes(high, 2, 32), alpha=16)
    return Groups(q.sub_(32), f16(d) * signed(scales))
