"""The IQ and FP4 formats, whose codes are rows of a fixed table: 1, 4 or 8 weights each."""

from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from mllama_gguf.quant.formats.bits import (
    EVERY_BYTE,
    f16,
    fields,
    half,
    in_long_loop,
    in_order,
    in_subnormals,
    integer,
    look_up,
    materialized,
    needs_own_table,
    planes,
    scaled,
    small_float,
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
_SIGNS = 1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").astype(np.int8)
_ROWS = (
    TABLES
    | {
        "signs": torch.from_numpy(_SIGNS),  # By 8 bits.
        # By 7 bits. The eighth sign makes the count of minuses even.
        "even signs": torch.from_numpy(np.column_stack([_SIGNS[:128, :7], _SIGNS[:128].prod(1, np.int8)])),
        "eighths": torch.cat([8 * TABLES["IQ1_S"] + 1, 8 * TABLES["IQ1_S"] - 1]),  # By an IQ1 code, under its sign.
    }
)
_LISTS = {name: table.tolist() for name, table in _ROWS.items()}
# Each row with zeros after it, and with zeros before it.
_PADDED = {
    name: [torch.from_numpy(np.pad(table.numpy(), ((0, 0), sides))) for sides in ((0, width), (width, 0))]
    for name, table in _ROWS.items()
    if (width := table.shape[1]) > 1
}
# A table of 16 bytes as four int32, each with its first byte on top.
_WORDS = {name: TABLES[name].numpy().ravel().view(">i4").tolist() for name in ("IQ4_NL", "MXFP4")}


def _rows(name: str, codes: Tensor) -> Tensor:
    """The table's rows, along a new last axis."""
    if needs_own_table(codes):
        return look_up(torch.tensor(_LISTS[name], dtype=torch.int8, device=codes.device), codes)
    return look_up(_ROWS[name], codes)


def _row_pairs(name: str, codes: Tensor) -> Tensor:
    """The rows for codes `[..., 2n]`, joined two by two: `[..., n, 2 * width]`.

    A CPU's compiled loop loads a row as one vector, and can join two only by adding them.
    """
    pairs = codes.unflatten(-1, (-1, 2))
    if not (torch.compiler.is_compiling() and codes.is_cpu) or needs_own_table(codes):
        return _rows(name, pairs).flatten(-2)
    first, second = _PADDED[name]
    return look_up(first, pairs[..., 0]) + look_up(second, pairs[..., 1])


def _nibble_values(name: str, codes: Tensor) -> Tensor:
    """The values of 4-bit codes. A compiled loop would look them up one by one, so it shifts them out of constants."""
    if not in_long_loop(codes):
        return _rows(name, codes).squeeze(-1)
    a, b, c, d = _WORDS[name]
    fours, eights = codes << 29 >> 31, codes << 28 >> 31  # All ones where that bit is set. `where` is slower.
    word = (fours & (a ^ b)) ^ a ^ (eights & ((fours & (a ^ b ^ c ^ d)) ^ (a ^ c)))
    return word << ((codes << 3) & 24) >> 24


def _flip(values: Tensor, signs: Tensor) -> Tensor:
    """A compiled loop is quicker to multiply floats than bytes."""
    return values.float() * signs.float() if torch.compiler.is_compiling() else values * signs


def _split_words(data: Tensor, bits: int) -> Tensor:
    """The lowest four fields of each int32 `[..., n]`, as `[..., n, 4]`."""
    shifts = torch.arange(0, 4 * bits, bits, dtype=torch.int32, device=data.device)
    return (data.unsqueeze(-1) >> shifts) & (2**bits - 1)


def _with_high_bits(low: Tensor, high: Tensor) -> Tensor:
    """Codes in the shape of `high`, whose last axis comes from one byte or word, so that a pair loads that once."""
    return low.unflatten(-1, high.shape[-2:]) | (high.int() << 8)


def _signs_and_scales(data: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes `[..., groups, 4]` that each hold four sets of 7 sign bits, then a 4-bit scale."""
    both = materialized(integer(data[..., :3]).squeeze(-1) | (data[..., 3].int() << 24))
    return _split_words(both, 7), (both >> 28) & 15


def _odd(d: Tensor, scales: Tensor) -> Tensor:
    """`d` is computed ahead, which leaves the loop over the weights short enough."""
    return materialized(d) * (2 * scales + 1)


def iq1_s(blocks: Tensor) -> Groups:
    """256 weights in 8 groups: f16 d, the low 8 bits of code[32], and a 16-bit word for each group.

    The word has the high 3 bits of 4 codes, a 3-bit scale and a sign. A weight is d * (2 scale + 1) * (value ± 1/8).
    """
    d, low, rest = blocks.split([2, 32, 16], dim=-1)
    rest = materialized(words(rest))
    high = _split_words(rest, 3) | (rest >> 15 << 3).unsqueeze(-1)
    return Groups(_row_pairs("eighths", _with_high_bits(low, high)), _odd(f16(d) / 8, (rest >> 12) & 7))


def iq1_m(blocks: Tensor) -> Groups:
    """256 weights in 16 groups: the low 8 bits of code[32], a nibble each for their high 3 bits and a sign, 4 words.

    Each word has four 3-bit scales, then a nibble of f16 d. A weight is as in IQ1_S.
    """
    low, high, rest = blocks.split([32, 16, 8], dim=-1)
    rest = words(rest)
    a, b, c, e = (rest >> 12).split(1, dim=-1)
    d = half(a | (b << 4) | (c << 8) | (e << 12))
    values = _row_pairs("eighths", _with_high_bits(low, fields(high, 4, axis=-1)))
    return Groups(values, _odd(d / 8, _split_words(rest, 3).flatten(-2)))


def iq2_xxs(blocks: Tensor) -> Groups:
    """256 weights: f16 d, then 8 groups of code[4], their signs and a scale.

    In all three IQ2 formats a weight is ± d / 8 * (2 scale + 1) * value.
    """
    d, groups = blocks.split([2, 64], dim=-1)
    codes, rest = groups.unflatten(-1, (8, 8)).split(4, dim=-1)
    signs, scales = _signs_and_scales(rest)
    return Groups(_flip(_row_pairs("IQ2_XXS", codes), _row_pairs("even signs", signs)), _odd(f16(d) / 8, scales))


def iq2_xs(blocks: Tensor) -> Groups:
    """256 weights in 16 groups: f16 d, 32 words of a 9-bit code and 7 sign bits, 4-bit scale[16]."""
    d, both, scales = blocks.split([2, 64, 8], dim=-1)
    both = words(both)
    values = _flip(_row_pairs("IQ2_XS", both & 511), _row_pairs("even signs", both >> 9))
    return Groups(values, _odd(f16(d) / 8, in_order(scales, 4)))


def iq2_s(blocks: Tensor) -> Groups:
    """256 weights in 16 groups: f16 d, the low 8 bits of code[32], 256 signs, the high 2 bits, 4-bit scale[16]."""
    d, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], dim=-1)
    values = _row_pairs("IQ2_S", _with_high_bits(low, fields(high, 2, axis=-1))).flatten(-3, -2)
    return Groups(_flip(values, _row_pairs("signs", signs)), _odd(f16(d) / 8, in_order(scales, 4)))


def iq3_xxs(blocks: Tensor) -> Groups:
    """256 weights in 8 groups: f16 d, code[64], each group's signs and scale.

    A weight is ± d / 4 * (2 scale + 1) * value.
    """
    d, codes, rest = blocks.split([2, 64, 32], dim=-1)
    signs, scales = _signs_and_scales(rest.unflatten(-1, (8, 4)))
    values = _row_pairs("IQ3_XXS", codes.unflatten(-1, (8, 8)))
    return Groups(_flip(values, _rows("even signs", signs)), _odd(f16(d) / 4, scales))


def iq3_s(blocks: Tensor) -> Groups:
    """256 weights in 8 groups: f16 d, the low 8 bits of code[64], their high bit, 256 signs, 4-bit scale[8].

    A weight is ± d * (2 scale + 1) * value.
    """
    d, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], dim=-1)
    values = _row_pairs("IQ3_S", _with_high_bits(low, fields(high, 1, axis=-1))).flatten(-3, -2)
    return Groups(_flip(values, _rows("signs", signs)), _odd(f16(d), in_order(scales, 4)))


def iq4_nl(blocks: Tensor) -> Groups:
    """32 weights: f16 d, 4-bit code[32]. A weight is d * value."""
    d, codes = blocks.split([2, 16], dim=-1)
    return Groups(_nibble_values("IQ4_NL", planes(codes, 4, 16)), f16(d))


def iq4_xs(blocks: Tensor) -> Groups:
    """256 weights in 8 groups: f16 d, the high 2 bits of scale[8], their low 4 bits, 4-bit code[256].

    A weight is d * (scale - 32) * value.
    """
    d, high, low, codes = blocks.split([2, 2, 4, 128], dim=-1)
    scales = in_order(low, 4) | (in_order(high, 2) << 4)
    return Groups(_nibble_values("IQ4_NL", planes(codes, 4, 16)), materialized(f16(d) * (scales - 32)))


def _computed_e8m0(bits: Tensor) -> Tensor:
    return scaled((1 << (bits & 7)).float(), bits, 2.0**-58)


def _computed_ue4m3(bits: Tensor) -> Tensor:
    return torch.where(bits == 0x7F, 0, in_subnormals(bits & 127, 0, 3)) * 2.0**-10


_EVERY_E8M0, _EVERY_UE4M3 = _computed_e8m0(EVERY_BYTE), _computed_ue4m3(EVERY_BYTE)


def mxfp4(blocks: Tensor) -> Groups:
    """32 weights: an 8-bit exponent e, 4-bit code[32]. A weight is 2 ** (e - 128) * value."""
    exponent, codes = blocks.split([1, 16], dim=-1)
    return Groups(_nibble_values("MXFP4", planes(codes, 4, 16)), small_float(exponent, 8, _EVERY_E8M0, _computed_e8m0))


def nvfp4(blocks: Tensor) -> Groups:
    """64 weights in 4 groups: scale[4], 4-bit code[64]. A weight is scale / 2 * value.

    A scale has 4 bits of exponent, biased by 7, and 3 of fraction. 0x7F, its NaN, counts as 0.
    """
    scales, codes = blocks.split([4, 32], dim=-1)
    return Groups(_nibble_values("MXFP4", planes(codes, 4, 8)), small_float(scales, 8, _EVERY_UE4M3, _computed_ue4m3))
