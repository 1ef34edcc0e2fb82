"""The IQ and FP4 formats, whose codes are rows of a fixed table: 1, 4 or 8 weights each."""

from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from mllama_gguf.quant.formats.bits import (
    f16,
    fields,
    half,
    in_order,
    integer,
    look_up,
    materialized,
    needs_own_table,
    planes,
    scaled,
    words,
)
from mllama_gguf.quant.formats.groups import Groups


def _table(qtype: GGMLQuantizationType) -> Tensor:
    format_: Any = getattr(quants, qtype.name)
    format_.init_grid()
    rows = np.reshape(format_.kvalues, (-1, 1)) if format_.grid is None else format_.grid[0, 0]
    return torch.from_numpy(rows.astype(np.int8))


# The `gguf` package's tables, as int8 [codes, weights]. The native kernels take the same ones, in this order.
TABLES = {
    name: _table(GGMLQuantizationType[name])
    for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "MXFP4")
}
_LISTS = {name: table.tolist() for name, table in TABLES.items()}


def _look_up(name: str, codes: Tensor) -> Tensor:
    """The table's rows, along a new last axis if they have several weights."""
    table = TABLES[name]
    if needs_own_table(codes):
        table = torch.tensor(_LISTS[name], dtype=torch.int8, device=codes.device)
    values = look_up(table, codes)
    return values.squeeze(-1) if table.shape[1] == 1 else values


def _flip(values: Tensor, sign_bytes: Tensor) -> Tensor:
    """Negate the values whose bit is set."""
    return values * (1 - 2 * fields(sign_bytes, 1, axis=-1).reshape(values.shape))


def _with_parity(signs: Tensor) -> Tensor:
    """7 sign bits, and an 8th that makes their count even."""
    parity = signs ^ (signs >> 4)
    parity = parity ^ (parity >> 2)
    return signs | (((parity ^ (parity >> 1)) & 1) << 7)


def _split_words(data: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each int32 `[..., n]`, as `[..., n * count]`."""
    shifts = torch.arange(0, bits * count, bits, dtype=torch.int32, device=data.device)
    return ((data.unsqueeze(-1) >> shifts) & (2**bits - 1)).flatten(-2)


def _signs_and_scales(data: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes `[..., groups, 4]` that each hold four sets of 7 sign bits, then a 4-bit scale."""
    signs = integer(data[..., :3]) | ((data[..., 3:] & 15).int() << 24)
    return materialized(_with_parity(_split_words(signs.squeeze(-1), 7, 4)).byte()), data[..., 3] >> 4


def _odd(d: Tensor, scales: Tensor) -> Tensor:
    return d * (2 * scales + 1)


def iq1_s(blocks: Tensor) -> Groups:
    """256 weights in 8 groups: f16 d, the low 8 bits of code[32], and a 16-bit word for each group.

    The word has the high 3 bits of 4 codes, a 3-bit scale and a sign. A weight is d * (2 scale + 1) * (value ± 1/8).
    """
    d, low, rest = blocks.split([2, 32, 16], dim=-1)
    rest = words(rest)
    values = _look_up("IQ1_S", low | (_split_words(rest, 3, 4) << 8))
    return Groups(_in_eighths(values, rest >> 15), _odd(f16(d) / 8, (rest >> 12) & 7))


def iq1_m(blocks: Tensor) -> Groups:
    """256 weights in 16 groups: the low 8 bits of code[32], a nibble each for their high 3 bits and a sign, 4 words.

    Each word has four 3-bit scales, then a nibble of f16 d. A weight is as in IQ1_S.
    """
    low, high, rest = blocks.split([32, 16, 8], dim=-1)
    high, rest = in_order(high, 4).int(), words(rest)
    a, b, c, e = (rest >> 12).split(1, dim=-1)
    d = half(a | (b << 4) | (c << 8) | (e << 12))
    values = _look_up("IQ1_S", low | ((high & 7) << 8))
    return Groups(_in_eighths(values, high >> 3), _odd(d / 8, _split_words(rest, 3, 4)))


def _in_eighths(values: Tensor, down: Tensor) -> Tensor:
    """8 times each group of `values` plus 1, or minus 1 where `down` is 1."""
    return 8 * values.unflatten(-2, (down.shape[-1], -1)) + (1 - 2 * down).to(values.dtype)[..., None, None]


def iq2_xxs(blocks: Tensor) -> Groups:
    """256 weights: f16 d, then 8 groups of code[4], their signs and a scale.

    In all three IQ2 formats a weight is ± d / 8 * (2 scale + 1) * value.
    """
    d, groups = blocks.split([2, 64], dim=-1)
    codes, rest = groups.unflatten(-1, (8, 8)).split(4, dim=-1)
    signs, scales = _signs_and_scales(rest)
    return Groups(_flip(_look_up("IQ2_XXS", codes.flatten(-2)), signs), _odd(f16(d) / 8, scales))


def iq2_xs(blocks: Tensor) -> Groups:
    """256 weights in 16 groups: f16 d, 32 words of a 9-bit code and 7 sign bits, 4-bit scale[16]."""
    d, both, scales = blocks.split([2, 64, 8], dim=-1)
    both = words(both)
    values = _flip(_look_up("IQ2_XS", both & 511), _with_parity(both >> 9))
    return Groups(values, _odd(f16(d) / 8, in_order(scales, 4)))


def iq2_s(blocks: Tensor) -> Groups:
    """256 weights in 16 groups: f16 d, the low 8 bits of code[32], 256 signs, the high 2 bits, 4-bit scale[16]."""
    d, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], dim=-1)
    values = _flip(_look_up("IQ2_S", low | (in_order(high, 2).int() << 8)), signs)
    return Groups(values, _odd(f16(d) / 8, in_order(scales, 4)))


def iq3_xxs(blocks: Tensor) -> Groups:
    """256 weights in 8 groups: f16 d, code[64], each group's signs and scale.

    A weight is ± d / 4 * (2 scale + 1) * value.
    """
    d, codes, rest = blocks.split([2, 64, 32], dim=-1)
    signs, scales = _signs_and_scales(rest.unflatten(-1, (8, 4)))
    return Groups(_flip(_look_up("IQ3_XXS", codes), signs), _odd(f16(d) / 4, scales))


def iq3_s(blocks: Tensor) -> Groups:
    """256 weights in 8 groups: f16 d, the low 8 bits of code[64], their high bit, 256 signs, 4-bit scale[8].

    A weight is ± d * (2 scale + 1) * value.
    """
    d, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], dim=-1)
    values = _flip(_look_up("IQ3_S", low | (in_order(high, 1).int() << 8)), signs)
    return Groups(values, _odd(f16(d), in_order(scales, 4)))


def iq4_nl(blocks: Tensor) -> Groups:
    """32 weights: f16 d, 4-bit code[32]. A weight is d * value."""
    d, codes = blocks.split([2, 16], dim=-1)
    return Groups(_look_up("IQ4_NL", planes(codes, 4, 16)), f16(d))


def iq4_xs(blocks: Tensor) -> Groups:
    """256 weights in 8 groups: f16 d, the high 2 bits of scale[8], their low 4 bits, 4-bit code[256].

    A weight is d * (scale - 32) * value.
    """
    d, high, low, codes = blocks.split([2, 2, 4, 128], dim=-1)
    scales = in_order(low, 4) | (in_order(high, 2) << 4)
    return Groups(_look_up("IQ4_NL", planes(codes, 4, 16)), f16(d) * (scales.float() - 32))


def mxfp4(blocks: Tensor) -> Groups:
    """32 weights: an 8-bit exponent e, 4-bit code[32]. A weight is 2 ** (e - 128) * value."""
    exponent, codes = blocks.split([1, 16], dim=-1)
    return Groups(_look_up("MXFP4", planes(codes, 4, 16)), scaled(1.0, exponent.int()))


def nvfp4(blocks: Tensor) -> Groups:
    """64 weights in 4 groups: scale[4], 4-bit code[64]. A weight is scale / 2 * value.

    A scale has 4 bits of exponent, biased by 7, and 3 of fraction. 0x7F, its NaN, counts as 0.
    """
    scales, codes = blocks.split([4, 32], dim=-1)
    exponent, fraction = (scales.int() >> 3) & 15, scales & 7
    size = (fraction + (exponent.clamp(max=1) << 3)) << exponent.clamp(min=1)
    return Groups(_look_up("MXFP4", planes(codes, 4, 8)), torch.where(scales == 0x7F, 0, size).float() * 2.0**-11)
