"""The matmul kernels, each `gemv.multiply` with an epilogue of its own, and the expansion. All tensors are contiguous.

A matmul's program takes T tokens by `program_id(0)`, and P pairs of rows by `program_id(1)`. So programs that read the
same weights run together.
"""

import triton
import triton.language as tl

from mllama_gguf.quant.gpu.formats import first_run, load_runs, restoring_factor, run_offset, weights
from mllama_gguf.quant.gpu.gemv import multiply, places, rows_from


@triton.jit
def _own_tokens(T: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * T + tl.arange(0, T)[None, :]


@triton.jit
def _adjacent_rows(
    x: tl.tensor,
    tokens: tl.tensor,
    packed: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    length: tl.constexpr,
    qtype: tl.constexpr,
    T: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """The numbers `[P, 1]` of a tile's even rows, their results `[P, T]`, and those of the odd rows after them."""
    second, _, pair, _ = places(P, W, 2)
    first = tile * 2 * P
    base, row = rows_from(packed, first, 2 * pair + second, rows, length, qtype)
    even, odd = multiply(x, tokens, base, row, length, qtype, T, P, W)
    return first + 2 * tl.arange(0, P)[:, None], even, odd


@triton.jit(do_not_specialize=["stride", "is_gated", "rows", "tokens"])
def product(
    x: tl.tensor,
    packed: tl.tensor,
    out: tl.tensor,
    added: tl.tensor,
    gate: tl.tensor,
    lengths: tl.tensor,
    stride: tl.tensor,
    is_gated: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    length: tl.constexpr,
    qtype: tl.constexpr,
    T: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """`out = added + gate * (x @ weights.T)`, or just `added` where the int64 `lengths` is 0.

    `added` has that `stride` between tokens. It counts unless that is negative, and the next two if `is_gated`.
    """
    row, even, odd = _adjacent_rows(x, tokens, packed, tl.program_id(1), rows, length, qtype, T, P, W)
    token = _own_tokens(T)
    kept = tl.load(lengths.to(tl.pointer_type(tl.int64)) + token, (token < tokens) & (is_gated != 0), 1) > 0
    factor = tl.where(is_gated != 0, tl.load(gate).to(tl.float32), 1)
    for second in tl.static_range(2):
        present = (token < tokens) & (row + second < rows)
        values = tl.load(added + token * stride + row + second, present & (stride >= 0), 0).to(tl.float32)
        tl.store(out + token * rows + row + second, values + tl.where(kept, factor * (even, odd)[second], 0), present)


@triton.jit(do_not_specialize=["tokens", "rows"])
def swiglu(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    length: tl.constexpr,
    qtype: tl.constexpr,
    T: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """`out = silu(x @ gate.T) * (x @ up.T)`. A pair is a row of each."""
    second, _, pair, _ = places(P, W, 2)
    first = tl.program_id(1) * P
    base, offset = rows_from(tl.multiple_of(tl.where(second == 0, gate, up), 16), first, pair, rows, length, qtype)
    gated, linear = multiply(x, tokens, base, offset, length, qtype, T, P, W)
    row, token = first + tl.arange(0, P)[:, None], _own_tokens(T)
    tl.store(out + token * rows + row, gated / (1 + tl.exp(-gated)) * linear, (token < tokens) & (row < rows))


@triton.jit(do_not_specialize=["tokens", "window", "capacity"])
def qkv(
    x: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    window: tl.tensor,
    capacity: tl.tensor,
    rows: tl.constexpr,
    kv_rows: tl.constexpr,
    E: tl.constexpr,
    tokens: tl.tensor,
    length: tl.constexpr,
    qtype: tl.constexpr,
    v_type: tl.constexpr,
    T: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """The three projections, with the rotary embedding. Keys and values go to their slots in the KV cache."""
    q_tiles: tl.constexpr = (rows + 2 * P - 1) // (2 * P)
    kv_tiles: tl.constexpr = (kv_rows + 2 * P - 1) // (2 * P)
    tile, token = tl.program_id(1), _own_tokens(T)
    is_query, is_value = tile < q_tiles, tile >= q_tiles + kv_tiles
    tile -= tl.where(is_query, 0, tl.where(is_value, q_tiles + kv_tiles, q_tiles))
    count = tl.where(is_query, rows, kv_rows)
    if v_type != qtype and is_value:
        row, even, odd = _adjacent_rows(x, tokens, v, tile, count, length, v_type, T, P, W)
    else:
        packed = tl.where(is_query, q, tl.where(is_value, v, k))
        row, even, odd = _adjacent_rows(x, tokens, packed, tile, count, length, qtype, T, P, W)

    present = (token < tokens) & (row < count)
    angle = rotation + token * 2 * E + row % E
    cos, sin = tl.load(angle, present & ~is_value, 1), tl.load(angle + E + 1, present & ~is_value, 0)
    if is_query:
        at = queries + token * rows + row
    else:
        slot = tl.load(slots + token * window + tl.load(positions + token, token < tokens, 0), token < tokens, 0)
        at = tl.where(is_value, values, keys) + (row // E * capacity + slot) * E + row % E
    tl.store(at, even * cos - odd * sin, present)
    tl.store(at + 1, odd * cos + even * sin, present)


@triton.jit(do_not_specialize=["rows"])
def expand(
    packed: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    qtype: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """`out[rows, length] = weights`. A program takes W spans of P rows."""
    _, warp, own, lane = places(P, W, 1)
    first, span = tl.program_id(0) * P, tl.program_id(1) * W + warp
    base, offset = rows_from(packed, first, own, rows, length, qtype)
    runs = load_runs(tl.multiple_of(base, 16), offset, span, lane, length, qtype, True)
    for run in tl.static_range(4):
        column = 16 * (first_run(span, lane, qtype) + run_offset(run, qtype))
        at = (out + (first + own).to(tl.int64) * length + column)[:, None] + tl.arange(0, 16)[None, :]
        present = (first + own < rows) & (column < length)
        tl.store(at, weights(runs[run], qtype) * restoring_factor(qtype), present[:, None])
