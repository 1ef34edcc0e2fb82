"""Rounds tokens and a matrix's rows to int8, with one scale for each. All tensors are contiguous.

Three changes that keep the product come first, to tame outliers. Each channel is made as large in the tokens as in the
weights (SmoothQuant). Each token gives up its part along the mean token, whose product is kept in floats. And the 64
channels that `formats` gives a thread are rotated (QuaRot), which moves no value out of its registers. So the order of
the integers within a span depends on the format, but is the same on both sides.
"""

import triton
import triton.language as tl

from mllama_gguf.quant.gpu.formats import first_run, load_runs, restoring_factor, row_bytes, run_offset, weights
from mllama_gguf.quant.gpu.loads import as_float, floats, interleaved

PADDING = tl.constexpr(256)  # It divides the room for the tokens, and that for the rows.
_FLOOR = tl.constexpr(0.15)  # Of the usual size. A channel that is quiet in the sample may not be so elsewhere.
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Its sum with a small float holds the nearest integer in the low bits.


@triton.jit
def padded(count: tl.tensor) -> tl.tensor:
    return tl.cdiv(count, PADDING) * PADDING


@triton.jit
def _sampled(index: tl.tensor, count: tl.constexpr, total: tl.tensor) -> tl.tensor:
    """The `index`-th of `count` that are spread over `total`, with a jitter, since an image's rows repeat."""
    return ((index * 256 + index * 157 % 256).to(tl.int64) * total // (count * 256)).to(tl.int32)


@triton.jit
def _finite_run(x: tl.tensor, token: tl.tensor, run: tl.tensor, length: tl.tensor) -> tl.tensor:
    at = (x + token.to(tl.int64) * length + 16 * run)[:, None] + tl.arange(0, 16)[None, :]
    values = tl.load(at, (16 * run < length)[:, None], 0).to(tl.float32)
    return tl.where(tl.abs(values) < 1e30, values, 0)


@triton.jit
def _own_run(runs: tl.tuple, run: tl.tensor, qtype: tl.constexpr) -> tl.tensor:
    values = weights(runs[0], qtype)
    for other in tl.static_range(1, 4):
        values = tl.where(run == other, weights(runs[other], qtype), values)
    return values


@triton.jit
def _sizes(values: tl.tensor, usual: tl.tensor) -> tl.tensor:
    """Of each of 64 channels, as a multiple of the floor."""
    floor = _FLOOR * tl.sum(tl.abs(usual)) / usual.numel
    size = tl.sum(tl.abs(values), 0) / values.shape[0]
    return tl.where(floor > 1e-30, tl.minimum(size / floor, 1e6) + 1, 1)


@triton.jit
def _with_mean(factor: tl.tensor, mean: tl.tensor) -> tl.tensor:
    """The float32 nearest to `factor` whose low half is the bfloat16 `mean`, so that one load brings both.

    The two sides' factors then cancel only to bfloat16's precision.
    """
    return as_float((factor.to(tl.uint32, bitcast=True) + 0x8000 - mean) & 0xFFFF0000 | mean)


@triton.jit(do_not_specialize=["tokens", "rows"])
def balance(
    x: tl.tensor,
    packed: tl.tensor,
    channels: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    qtype: tl.constexpr,
    SAMPLE: tl.constexpr,
) -> None:
    """From a sample of each side, both sides' `_factors` for each channel, with the mean token's value.

    The grid is (spans, 4 runs). Every program also reads the same few values from all over, for their usual size.
    """
    index, span, run = tl.arange(0, 4 * SAMPLE), tl.program_id(0), tl.program_id(1)
    sample, lane, offset = index // 4, index % 4, 0
    for other in tl.static_range(1, 4):
        offset += tl.where(run == other, run_offset(other, qtype), 0)

    token, far = _sampled(sample, SAMPLE, tokens), _sampled(sample ^ SAMPLE // 2, SAMPLE, tokens)
    anywhere = _sampled(index, 4 * SAMPLE, length // 16)
    usual = _finite_run(x, token, anywhere, length) - _finite_run(x, far, anywhere, length)
    values = tl.reshape(_finite_run(x, token, first_run(span, lane, qtype) + offset, length), (SAMPLE, 64))
    mean = tl.sum(values, 0) / SAMPLE
    in_tokens = _sizes(values - mean[None, :], usual)

    row = _sampled(sample, SAMPLE, rows) * row_bytes(length, qtype)
    usual = weights(load_runs(packed, row, sample % tl.num_programs(0), lane, length, qtype, True)[0], qtype)
    values = _own_run(load_runs(packed, row, span + 0 * lane, lane, length, qtype, True), run, qtype)
    in_weights = _sizes(tl.reshape(values, (SAMPLE, 64)), usual)

    # Random signs keep a regular pattern from being rotated into one channel.
    channel = tl.arange(0, 64)
    noise = (channel + 64 * run + 256 * span).to(tl.uint32) * 0x9E3779B1
    factor = tl.where((noise ^ noise >> 15) * 0x2C1B3C6D >> 31 == 0, 1.0, -1.0) * tl.sqrt(in_weights / in_tokens)
    mean = (mean * factor).to(tl.uint32, bitcast=True) + 0x8000 >> 16
    of_tokens = _with_mean(factor, mean)
    present = 16 * (first_run(span, channel // 16, qtype) + offset) < length
    at = channels + ((span // 8 * 32 + 4 * run + channel % 4) * 8 + span % 8) * 16 + channel // 4
    tl.store(at, of_tokens)
    tl.store(at + 2048, tl.where(present, _with_mean(restoring_factor(qtype) / of_tokens, mean), 0))


@triton.jit
def _factors(
    channels: tl.tensor, side: tl.constexpr, run: tl.constexpr, place: tl.tensor, again: tl.constexpr = False
) -> tl.tensor:
    """They are stored `[spans / 8, sides, runs, 4, 32 threads, 4]`, so that a warp's loads are whole.

    What is read `again` has another policy. Else the compiler would keep what it made of the first, and spill.
    """
    at = (channels + 4 * (place // 32 * 1024 + place % 32))[:, None] + tl.arange(0, 4)[None, :]
    parts: tl.tuple = ()
    for part in tl.static_range(4):
        parts += (tl.load(at + (16 * side + 4 * run + part) * 128, eviction_policy="evict_last" if again else ""),)
    return interleaved(parts[0], parts[1], parts[2], parts[3])


@triton.jit
def _mean(factors: tl.tensor) -> tl.tensor:
    return as_float(factors.to(tl.uint32, bitcast=True) << 16)


@triton.jit
def _across_row(own: tl.tensor, R: tl.constexpr, greatest: tl.constexpr = False) -> tl.tensor:
    """The sum or the greatest of `[threads]` within each of R rows, in all of its threads."""
    rows = tl.reshape(own, (R, own.numel // R))
    total = tl.max(rows, 1, keep_dims=True) if greatest else tl.sum(rows, 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(total, rows.shape), own.shape)


@triton.jit
def _rotated(runs: tl.tuple) -> tl.tuple:
    """Times the Hadamard matrix of 64, whose entries are 1 and -1."""
    a, b, c, d = runs[0] + runs[1], runs[0] - runs[1], runs[2] + runs[3], runs[2] - runs[3]
    mixed, runs = (a + c, b + d, a - c, b - d), ()
    for run in tl.static_range(4):
        values = mixed[run]
        for _ in tl.static_range(4):
            even, odd = tl.split(tl.reshape(values, (values.shape[0], 8, 2)))
            values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), 0, 2, 1), values.shape)
        runs += (values,)
    return runs


@triton.jit
def _balanced_tokens(
    x: tl.tensor,
    token: tl.tensor,
    channels: tl.tensor,
    place: tl.tensor,
    counts: tl.tensor,
    length: tl.tensor,
    qtype: tl.constexpr,
    R: tl.constexpr,
) -> tl.tuple:
    """Their runs without their parts along the mean token, and those parts."""
    first, along, square = first_run(place // 4, place % 4, qtype), 0.0, 0.0
    runs: tl.tuple = ()
    for run in tl.static_range(4):
        present, factors = 16 * (first + run_offset(run, qtype)) < length, _factors(channels, 0, run, place)
        values = floats(x, token * (length // 16) + first, run_offset(run, qtype), present, x.dtype.element_ty, True)
        runs += (values * factors,)
        along += tl.sum(runs[run] * _mean(factors), 1)
        square += tl.sum(_mean(factors) * _mean(factors), 1)
    along = _across_row(tl.where(counts, along, 0), R) / tl.maximum(_across_row(tl.where(counts, square, 0), R), 1e-30)
    centred: tl.tuple = ()
    for run in tl.static_range(4):
        centred += (runs[run] - along[:, None] * _mean(_factors(channels, 0, run, place, again=True)),)
    return centred, along


@triton.jit
def _balanced_rows(
    packed: tl.tensor,
    row: tl.tensor,
    channels: tl.tensor,
    place: tl.tensor,
    counts: tl.tensor,
    length: tl.tensor,
    qtype: tl.constexpr,
    R: tl.constexpr,
) -> tl.tuple:
    """Their runs, and their products with the mean token."""
    held, product = load_runs(packed, row * row_bytes(length, qtype), place // 4, place % 4, length, qtype, True), 0.0
    runs: tl.tuple = ()
    for run in tl.static_range(4):
        factors = _factors(channels, 1, run, place)
        runs += (weights(held[run], qtype) * factors,)
        product += tl.sum(runs[run] * _mean(factors), 1)
    return runs, _across_row(tl.where(counts, product, 0), R)


@triton.jit(do_not_specialize=["tokens", "rows"])
def round_both(
    x: tl.tensor,
    packed: tl.tensor,
    channels: tl.tensor,
    integers: tl.tensor,
    terms: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    qtype: tl.constexpr,
    R: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """`integers` `[padded tokens + padded rows, depth]`, and two rows of `terms` with an entry for each of those.

    A token times a row is the product of their integers and their first terms, plus that of their second terms. A
    program holds R whole tokens, or R whole rows.
    """
    index, spans, token_programs = tl.arange(0, R * SPANS * 4), tl.cdiv(length, 256), tl.cdiv(tokens, R)
    # Threads past the end of a row repeat its last span, and those past the last row repeat that.
    own, span, lane = index // (SPANS * 4), index // 4 % SPANS, index % 4
    place, counts = 4 * tl.minimum(span, spans - 1) + lane, span < spans
    program = tl.program_id(0)
    if program < token_programs:
        number = tl.minimum(program * R + own, tokens - 1)
        runs, second = _balanced_tokens(x, number, channels, place, counts, length, qtype, R)
    else:
        number = tl.minimum((program - token_programs) * R + own, rows - 1)
        runs, second = _balanced_rows(packed, number, channels, place, counts, length, qtype, R)
        number += padded(tokens)

    runs = _rotated(runs)
    sizes = tl.maximum(tl.maximum(tl.abs(runs[0]), tl.abs(runs[1])), tl.maximum(tl.abs(runs[2]), tl.abs(runs[3])))
    peak = _across_row(tl.max(sizes, 1), R, greatest=True)
    inverse, start = 127 / tl.maximum(peak, 1e-30), integers + (number * spans + span) * 256 + 16 * lane
    for run in tl.static_range(4):
        rounded = tl.fma(runs[run], inverse[:, None], _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(start[:, None] + tl.arange(64 * run, 64 * run + 16)[None, :], rounded, counts[:, None])
    is_first = index % (SPANS * 4) == 0
    tl.store(terms + number, peak / (127 * 8), is_first)  # The rotation makes each side 8 times as long.
    tl.store(terms + padded(tokens) + padded(rows) + number, second, is_first)
