"""Formats with one scale for a block, and evenly spaced values."""

import torch
from torch import Tensor

from mllama_gguf.quant.formats.bits import LANES, f16, in_order, planes, signed
from mllama_gguf.quant.formats.groups import Groups


def q1_0(blocks: Tensor) -> Groups:
    """128 weights: f16 d, 1-bit q[128], in order. A weight is d if its bit is set, or else -d."""
    d, qs = blocks.split([2, 16], dim=-1)
    return Groups(in_order(qs, 1).mul_(2).sub_(1), f16(d))


def q2_0(blocks: Tensor) -> Groups:
    """64 weights: f16 d, 2-bit q[64], in order. A weight is d * (q - 1)."""
    d, qs = blocks.split([2, 16], dim=-1)
    return Groups(in_order(qs, 2).sub_(1), f16(d))


def q4_0(blocks: Tensor) -> Groups:
    """32 weights: f16 d, 4-bit q[32]. A weight is d * (q - 8). The low nibbles come first."""
    d, qs = blocks.split([2, 16], dim=-1)
    return Groups(planes(qs, 4, 16).sub_(8), f16(d))


def q4_1(blocks: Tensor) -> Groups:
    """32 weights: f16 d, f16 m, 4-bit q[32]. A weight is d * q + m."""
    d, m, qs = blocks.split([2, 2, 16], dim=-1)
    return Groups(planes(qs, 4, 16), f16(d), mins=-f16(m))


def _five_bits(low: Tensor, high: Tensor) -> Tensor:
    return planes(low, 4, 16).add_(in_order(high, 1).unflatten(-1, (-1, LANES)), alpha=16)


def q5_0(blocks: Tensor) -> Groups:
    """32 weights: f16 d, the high bit of q[32], their low 4 bits. A weight is d * (q - 16)."""
    d, high, low = blocks.split([2, 4, 16], dim=-1)
    return Groups(_five_bits(low, high).sub_(16), f16(d))


def q5_1(blocks: Tensor) -> Groups:
    """32 weights: f16 d, f16 m, the high bit of q[32], their low 4 bits. A weight is d * q + m."""
    d, m, high, low = blocks.split([2, 2, 4, 16], dim=-1)
    return Groups(_five_bits(low, high), f16(d), mins=-f16(m))


def q8_0(blocks: Tensor) -> Groups:
    """32 weights: f16 d, int8 q[32]. A weight is d * q."""
    d, qs = blocks.split([2, 32], dim=-1)
    return Groups(signed(qs), f16(d))


def tq1_0(blocks: Tensor) -> Groups:
    """256 weights: runs of 32, 16 and 4 bytes with 5, 5 and 4 digits in each byte, f16 d. A weight is d * (digit - 1).

    A byte over 256 is a fraction in base 3. Multiplying by 3 brings its next digit to the front.
    """
    *runs, d = blocks.split([32, 16, 4, 2], dim=-1)
    powers = torch.tensor([[1], [3], [9], [27], [81]], dtype=torch.int32, device=blocks.device)
    shifted = [(run.unsqueeze(-2) * powers[:count]).flatten(-2) for run, count in zip(runs, (5, 5, 4), strict=True)]
    return Groups(((torch.cat(shifted, dim=-1) & 255) * 3 >> 8) - 1, f16(d))


def tq2_0(blocks: Tensor) -> Groups:
    """256 weights: 2-bit q[256], f16 d. A weight is d * (q - 1)."""
    qs, d = blocks.split([64, 2], dim=-1)
    return Groups(planes(qs, 2, 32).sub_(1), f16(d))
