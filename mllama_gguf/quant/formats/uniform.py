"""Formats with one scale for a block, and evenly spaced values."""

import torch
from torch import Tensor

from mllama_gguf.quant.formats.bits import LANES, f16, in_order, materialized, planes, signed
from mllama_gguf.quant.formats.groups import Groups

# For each weight of a TQ1_0 block, the power of 3 that brings its digit to the front: in the long runs, or in the last.
_TQ1_POWERS = (
    [3**digit for run in (32, 16) for digit in range(5) for _ in range(run)] + [0] * 16,
    [0] * 240 + [3**digit for digit in range(4) for _ in range(4)],
)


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
    runs, last, d = blocks.split([48, 4, 2], dim=-1)
    # Each 16 weights take a third of the long runs, but the last 16. Inductor would write out a `cat` of them.
    thirds = runs.unflatten(-1, (3, 16)).index_select(-2, torch.tensor([0, 1] * 5 + [2] * 6, device=blocks.device))
    thirds, last = signed(thirds), signed(materialized(last.tile(4))).unsqueeze(-2)
    of_thirds, of_last = torch.tensor(_TQ1_POWERS, dtype=last.dtype, device=blocks.device).view(2, 16, 16)
    fractions = (thirds * of_thirds).add_(last * of_last).int().bitwise_and_(255)
    return Groups((fractions.mul_(3) >> 8).sub_(1), f16(d))


def tq2_0(blocks: Tensor) -> Groups:
    """256 weights: 2-bit q[256], f16 d. A weight is d * (q - 1)."""
    qs, d = blocks.split([64, 2], dim=-1)
    return Groups(planes(qs, 2, 32).sub_(1), f16(d))
