"""The formats in Triton, each described once for all the kernels. `quant/formats` gives their layouts.

Four threads, told apart by `lane`, share a span of 256 weights of a row. Each takes four runs of 16 weights, at the
places that `first_run` and `run_offset` give. A format's function loads them, and `weights` expands one at a time, so
that few registers are live.
"""

import triton
import triton.language as tl
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from mllama_gguf.quant.gpu.loads import apart, as_float, floats, interleaved, vector, words

F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS = (
    tl.constexpr(GGMLQuantizationType[name].value)
    for name in "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split()  # noqa: SIM905
)

# A word under 2 ** 24, read as a float32, is itself times 2 ** -149. So one mask turns a quant into a float, with no
# shift and no conversion. A scale can make up for only 2 ** 104 of that without overflowing, so the weights of a block
# format come out too small by this factor. It is a power of two, so no bit is lost.
_SHRINK = tl.constexpr(2.0**-45)
_CODEBOOK = bytes(value + 128 for value in quants.IQ4_NL.kvalues)
_LOW_CODES, _HIGH_CODES = (tl.constexpr(int.from_bytes(_CODEBOOK[at : at + 8], "little")) for at in (0, 8))


@triton.jit
def _half(word: tl.tensor) -> tl.tensor:
    """The float16 in its low bits."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _byte(word: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return (word >> 8 * index & 0xFF).to(tl.float32)


@triton.jit
def _run(held: tl.tensor, scale: tl.tensor, least: tl.tensor, shift: tl.constexpr = 0) -> tl.tuple:
    """The weights `scale * quant - least`, where each byte of `held` `[threads, 4]` is `quant << shift`."""
    return held, scale * 2.0 ** (104 - shift), least * -_SHRINK


@triton.jit
def _four(held: tl.tuple, first: tl.constexpr = 0) -> tl.tensor:
    return interleaved(held[first], held[first + 1], held[first + 2], held[first + 3])


@triton.jit
def _nibbles(four: tl.tensor, high: tl.constexpr) -> tl.tensor:
    return four >> 4 * high & 0x0F0F0F0F


@triton.jit
def _looked_up(codes: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The run for a code of IQ4's codebook in each byte."""
    values = tl.zeros_like(codes)
    for byte in tl.static_range(4):
        code = codes >> 8 * byte
        table = tl.where(code & 8 != 0, tl.full((), _HIGH_CODES, tl.uint64), tl.full((), _LOW_CODES, tl.uint64))
        values |= ((table >> (code & 7) * 8).to(tl.uint32) & 0xFF) << 8 * byte
    return _run(values, scale, 128 * scale)


@triton.jit
def _fifth_bits(bits: tl.tensor) -> tl.tensor:
    """The low 16 of `bits`, each as bit 4 of a byte."""
    return (interleaved(bits, bits >> 4, bits >> 8, bits >> 12) & 15) * 0x02040810 & 0x10101010


@triton.jit
def _block_of_32(base: tl.tensor, row: tl.tensor, block: tl.tensor, qtype: tl.constexpr) -> tl.tuple:
    """Its two runs."""
    has_min: tl.constexpr = (qtype == Q4_1) | (qtype == Q5_1)
    has_fifth: tl.constexpr = (qtype == Q5_0) | (qtype == Q5_1)
    size: tl.constexpr = 2 + 2 * has_min + 4 * has_fifth + (32 if qtype == Q8_0 else 16)
    held = words(base, row + block * size, size, size & -size, short_first=True)
    d, first = _half(held[0]), _four(held, 2 if has_fifth else 1)
    least = -_half(held[0] >> 16) if has_min else (16 if has_fifth else 8) * d
    runs: tl.tuple = ()
    for run in tl.static_range(2):
        if qtype == Q8_0:
            runs += (_run(_four(held, 1 + 4 * run) ^ 0x80808080, d, 128 * d),)
        elif qtype == IQ4_NL:
            runs += (_looked_up(_nibbles(first, run), d),)
        elif has_fifth:
            fifth = _fifth_bits(held[1] >> 16 * run)
            runs += (_run(_nibbles(first, run) | fifth, d, least),)
        else:  # Dividing the scale costs less than shifting the high nibbles.
            runs += (_run(first & 0x0F0F0F0F << 4 * run, d, least, 4 * run),)
    return runs


@triton.jit
def _iq4_xs(base: tl.tensor, block: tl.tensor, lane: tl.tensor) -> tl.tuple:
    head = words(base, block, 8, 8)
    runs: tl.tuple = ()
    for part in tl.static_range(2):
        group = 4 * part + lane
        scale = (head[1] >> 4 * group & 15) | (head[0] >> 16 + 2 * group & 3) << 4
        scale = _half(head[0]) * (scale.to(tl.float32) - 32)
        codes = _four(words(base, block + 8 + 16 * lane, 16, 8, 4 * part))
        runs += _looked_up(_nibbles(codes, 0), scale), _looked_up(_nibbles(codes, 1), scale)
    return runs


@triton.jit
def _q4_k_or_q5_k(base: tl.tensor, block: tl.tensor, lane: tl.tensor, has_fifth: tl.constexpr) -> tl.tuple:
    """`block` counts vectors. A thread takes half of two groups among the first four, and again among the last.

    Most of a model is in these types, so they fold `_run`'s factors into the block's. Their mins are read as floats.
    """
    both, first, second, rest = apart(vector(base, block))
    d, dmin, pair = _half(both), _half(both >> 16), lane // 2
    first, second, rest = first >> 16 * pair, second >> 16 * pair, rest >> 16 * pair
    scales = first & 0x3F3F, rest & 0x0F0F | first >> 2 & 0x3030
    mins = second & 0x3F3F, rest >> 4 & 0x0F0F | second >> 2 & 0x3030
    if has_fifth:
        fifth = vector(base, block + lane % 2, 1) >> 2 * pair[:, None]
    runs: tl.tuple = ()
    for part in tl.static_range(2):
        low = vector(base, block + lane, (3 if has_fifth else 1) + 4 * part)
        for run in tl.static_range(2):
            if has_fifth:
                held = _nibbles(low, run) | (fifth >> run if part else fifth << 4 - run) & 0x10101010
            else:
                held = low & 0x0F0F0F0F << 4 * run
            # The second group's scale and min stay 8 bits up, and its nibbles 4.
            scale = (scales[part] & 0xFF << 8 * run).to(tl.float32) * (
                d * 2.0 ** (104 - (8 if has_fifth else 12) * run)
            )
            runs += ((held, scale, as_float(mins[part] & 0xFF << 8 * run) * (dmin * -(2.0 ** (104 - 8 * run)))),)
    return runs


@triton.jit
def _own_scales(held: tl.tuple, lane: tl.tensor) -> tl.tuple:
    """Of the bytes of 16 groups, those of a thread's runs, as bytes 0 and 2 of two words."""
    later, odd = lane >= 2, lane % 2 * 8
    return tl.where(later, held[2], held[0]) >> odd, tl.where(later, held[3], held[1]) >> odd


@triton.jit
def _q2_k(base: tl.tensor, block: tl.tensor, lane: tl.tensor) -> tl.tuple:
    scales, both = _own_scales(words(base, block, 16, 4), lane), words(base, block, 4, 4, 5)[0]
    low = _four(words(base, block + 16 * lane, 16, 4, 1))
    runs: tl.tuple = ()
    for run in tl.static_range(4):
        own = scales[run // 2] >> run % 2 * 16
        scale, least = _half(both) * _byte(own & 15, 0), _half(both >> 16) * _byte(own >> 4 & 15, 0)
        runs += (_run(low >> 2 * run & 0x03030303, scale, least),)
    return runs


@triton.jit
def _q3_k(base: tl.tensor, block: tl.tensor, lane: tl.tensor) -> tl.tuple:
    tail, later = words(base, block, 14, 2, 6), lane // 2 * 4
    high = _four(words(base, block + lane % 2 * 16, 16, 2)) >> later[:, None]
    low = _four(words(base, block + 16 * lane, 16, 2, 2))
    runs: tl.tuple = ()
    for run in tl.static_range(4):
        scales = tail[run // 2] >> later & 0x0F0F0F0F | (tail[2] >> later + run // 2 * 2 & 0x03030303) << 4
        scale = _half(tail[3]) * (_byte(scales >> lane % 2 * 8, run % 2 * 2) - 32)
        runs += (_run(low >> 2 * run & 0x03030303 | (high >> run & 0x01010101) << 2, scale, 4 * scale),)
    return runs


@triton.jit
def _q6_k(base: tl.tensor, block: tl.tensor, lane: tl.tensor) -> tl.tuple:
    tail, start = words(base, block, 18, 2, 12), block + (lane // 2 * 64 + lane % 2 * 16)
    low = _four(words(base, start, 16, 2)), _four(words(base, start, 16, 2, 2))
    high, scales = _four(words(base, block + 16 * lane, 16, 2, 8)), _own_scales(tail, lane)
    runs: tl.tuple = ()
    for run in tl.static_range(4):
        scale = _half(tail[4]) * (scales[run // 2] >> run % 2 * 16).to(tl.int8).to(tl.float32)
        runs += (_run(_nibbles(low[run % 2], run // 2) | (high >> 2 * run & 0x03030303) << 4, scale, 32 * scale),)
    return runs


@triton.constexpr_function
def _block(qtype: int) -> tuple[int, int]:
    return GGML_QUANT_SIZES[GGMLQuantizationType(qtype)]


@triton.jit
def row_bytes(length: tl.tensor, qtype: tl.constexpr) -> tl.tensor:
    return length // _block(qtype)[0] * _block(qtype)[1]


@triton.constexpr_function
def spans(length: int) -> int:
    return (length + 255) // 256


@triton.constexpr_function
def is_ragged(length: int, warps: int) -> bool:
    """Whether so many warps, with a span each at a time, reach past the end of a row."""
    return length % (256 * warps) != 0


@triton.jit
def first_run(span: tl.tensor, lane: tl.tensor, qtype: tl.constexpr) -> tl.tensor:
    """How many runs of the row come before a thread's first."""
    if (qtype == F16) | (qtype == BF16):
        within = lane
    elif (qtype == Q4_K) | (qtype == Q5_K):
        within = lane // 2 * 4 + lane % 2
    elif (qtype == Q2_K) | (qtype == Q3_K) | (qtype == Q6_K):
        within = lane // 2 * 8 + lane % 2
    else:
        within = 2 * lane
    return 16 * span + within


@triton.constexpr_function
def run_offset(run: int, qtype: int) -> int:
    """How many runs of the row lie between a thread's first and this one."""
    if qtype in (F16.value, BF16.value):
        return 4 * run
    if qtype in (Q2_K.value, Q3_K.value, Q6_K.value):
        return 2 * run
    return run // 2 * 8 + run % 2 * (2 if qtype in (Q4_K.value, Q5_K.value) else 1)


@triton.jit
def _within(index: tl.tensor, count: tl.tensor, ragged: tl.constexpr) -> tl.tensor:
    return tl.minimum(index, count - 1) if ragged else index


@triton.jit
def load_runs(
    base: tl.tensor,
    row: tl.tensor,
    span: tl.tensor,
    lane: tl.tensor,
    length: tl.tensor,
    qtype: tl.constexpr,
    ragged: tl.constexpr,
) -> tl.tuple:
    """Those of the row that starts `row` bytes after `base`, for `weights`.

    If `ragged`, some may lie past its `length`. Those repeat others of the row, and are for the caller to mask.
    """
    block = _within(span, (length + 255) // 256, ragged)
    runs: tl.tuple = ()
    if (qtype == F16) | (qtype == BF16):
        for run in tl.static_range(4):
            index = (row >> 5) + _within(first_run(span, lane, qtype) + run_offset(run, qtype), length // 16, ragged)
            runs += (floats(base, index, 0, None, tl.float16 if qtype == F16 else tl.bfloat16, True),)
    elif qtype == Q2_K:
        runs = _q2_k(base, row + 84 * block, lane)
    elif qtype == Q3_K:
        runs = _q3_k(base, row + 110 * block, lane)
    elif qtype == Q4_K:
        runs = _q4_k_or_q5_k(base, (row >> 4) + 9 * block, lane, False)
    elif qtype == Q5_K:
        runs = _q4_k_or_q5_k(base, (row >> 4) + 11 * block, lane, True)
    elif qtype == Q6_K:
        runs = _q6_k(base, row + 210 * block, lane)
    elif qtype == IQ4_XS:
        runs = _iq4_xs(base, row + 136 * block, lane)
    else:
        for part in tl.static_range(2):
            runs += _block_of_32(base, row, _within(8 * span + 4 * part + lane, length // 32, ragged), qtype)
    return runs


@triton.jit
def weights(run: tl.tuple, qtype: tl.constexpr) -> tl.tensor:
    """float32 `[threads, 16]`, which `restoring_factor` makes the true weights."""
    if (qtype == F16) | (qtype == BF16):
        values = run
    else:
        held, scale, bias = run[0], run[1][:, None], run[2][:, None]
        values = interleaved(
            tl.fma(as_float(held & 0xFF), scale, bias),
            tl.fma(as_float(held & 0xFF00), scale * 2.0**-8, bias),
            tl.fma(as_float(held & 0xFF0000), scale * 2.0**-16, bias),
            tl.fma(as_float(held >> 8 & 0xFF0000), scale * 2.0**-16, bias),
        )
    return values


@triton.constexpr_function
def restoring_factor(qtype: int) -> float:
    return 1.0 if qtype in (F16.value, BF16.value) else 1 / _SHRINK.value
