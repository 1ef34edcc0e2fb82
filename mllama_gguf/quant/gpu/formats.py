"""The formats in Triton, each described once for all the kernels. `quant/formats` gives their layouts.

A function takes byte pointers to the starts of rows `[R, 1, 1]` and the numbers of groups of 32 weights `[1, G, 1]`,
and returns float32 `[R, G, 32]`. Fields are cut out of 32-bit words, four weights at a time: `at` `[1, 1, 8]` is the
offset of each word in a run of 32 bytes.

Load the words last, here and in a kernel. Triton then keeps their layout and passes the few scales through shared
memory. In another order it passes every weight through.
"""

import triton
import triton.language as tl
from gguf import GGMLQuantizationType

# Inductor copies a kernel's source, with only the functions and constants that it names directly.
F16, BF16, Q4_0, Q8_0, Q4_K, Q5_K, Q6_K = (
    tl.constexpr(GGMLQuantizationType[name].value) for name in ("F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
)


@triton.jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _half(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _float16(row: tl.tensor, column: tl.tensor, length: tl.constexpr, brain: tl.constexpr) -> tl.tensor:
    bits = tl.load(row.to(tl.pointer_type(tl.uint16)) + column, mask=column < length, other=0)
    if brain:
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _word(at: tl.tensor, aligned: tl.constexpr) -> tl.tensor:
    """Blocks whose size 4 does not divide are read in halves."""
    if aligned:
        word = tl.load(at.to(tl.pointer_type(tl.uint32)))
    else:
        halves = at.to(tl.pointer_type(tl.uint16))
        word = tl.load(halves).to(tl.uint32) | tl.load(halves + 1).to(tl.uint32) << 16
    return word


@triton.jit
def _values(words: tl.tensor, zero: tl.constexpr) -> tl.tensor:
    """Each byte less `zero`. A byte in the low bits of 2 ** 23 is exact, and far quicker than a conversion."""
    even, odd = tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)
    bits = tl.reshape(tl.join(even, odd), (words.shape[0], words.shape[1], 32)) & 255 | 0x4B000000
    return bits.to(tl.float32, bitcast=True) - (8388608.0 + zero)


@triton.jit
def _q4_0(block: tl.tensor, at: tl.tensor) -> tl.tensor:
    return _half(block) * _values(_word(block + 2 + at % 16, False) >> at // 16 * 4 & 0x0F0F0F0F, 8)


@triton.jit
def _q8_0(block: tl.tensor, at: tl.tensor) -> tl.tensor:
    return _half(block) * _values(_word(block + 2 + at, False) ^ 0x80808080, 128)


@triton.jit
def _6_bit_scales(block: tl.tensor, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, second, rest = _byte(block + 4 + group % 4), _byte(block + 8 + group % 4), _byte(block + 12 + group % 4)
    scale = tl.where(group < 4, first & 63, rest & 15 | first >> 6 << 4).to(tl.float32)
    least = tl.where(group < 4, second & 63, rest >> 4 | second >> 6 << 4).to(tl.float32)
    return _half(block) * scale, _half(block + 2) * least


@triton.jit
def _nibbles(run: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Two groups share 32 bytes."""
    return _word(run + group // 2 * 32, True) >> group % 2 * 4 & 0x0F0F0F0F


@triton.jit
def _q4_k(block: tl.tensor, group: tl.tensor, at: tl.tensor) -> tl.tensor:
    scale, least = _6_bit_scales(block, group)
    return scale * _values(_nibbles(block + 16 + at, group), 0) - least


@triton.jit
def _q5_k(block: tl.tensor, group: tl.tensor, at: tl.tensor) -> tl.tensor:
    scale, least = _6_bit_scales(block, group)
    high = _word(block + 16 + at, True) >> group & 0x01010101
    return scale * _values(_nibbles(block + 48 + at, group) | high << 4, 0) - least


@triton.jit
def _q6_k(block: tl.tensor, group: tl.tensor, at: tl.tensor) -> tl.tensor:
    d, scales, first = _half(block + 208), block + 192 + 2 * group, tl.arange(0, 32)[None, None, :] < 16
    scale = tl.where(first, d * _signed(scales), d * _signed(scales + 1))
    low = _word(block + group // 4 * 64 + group % 2 * 32 + at, False) >> (group & 2) * 2 & 0x0F0F0F0F
    high = _word(block + 128 + group // 4 * 32 + at, False) >> group % 4 * 2 & 0x03030303
    return scale * _values(low | high << 4, 32)


@triton.jit
def weights(row: tl.tensor, group: tl.tensor, length: tl.constexpr, qtype: tl.constexpr) -> tl.tensor:
    """Nothing past a row's `length` is read. What comes back for those places is for the caller to mask."""
    if qtype == F16 or qtype == BF16:  # noqa: SIM109 (Triton has no `in`.)
        values = _float16(row, group * 32 + tl.arange(0, 32)[None, None, :], length, qtype == BF16)
    else:
        group, at = tl.minimum(group, length // 32 - 1), 4 * tl.arange(0, 8)[None, None, :]
        if qtype == Q4_0:
            values = _q4_0(row + group * 18, at)
        elif qtype == Q8_0:
            values = _q8_0(row + group * 34, at)
        elif qtype == Q4_K:
            values = _q4_k(row + group // 8 * 144, group % 8, at)
        elif qtype == Q5_K:
            values = _q5_k(row + group // 8 * 176, group % 8, at)
        else:
            tl.static_assert(qtype == Q6_K)
            values = _q6_k(row + group // 8 * 210, group % 8, at)
    return values
