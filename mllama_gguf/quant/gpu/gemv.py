"""The inner loop of every matmul: unpack each block and multiply it at once.

A program has W warps, which take turns along the rows, a span each. A warp has 4 lanes for each of P pairs of rows.
With T = 1 it multiplies one token in float32. With T = P it multiplies so many on the tensor cores, to which it hands
the weights in the registers where they were unpacked. Only the final sum over the warps passes through shared memory.
"""

import triton
import triton.language as tl

from mllama_gguf.quant.gpu.formats import (
    first_run,
    is_ragged,
    load_runs,
    restoring_factor,
    row_bytes,
    run_offset,
    spans,
    weights,
)
from mllama_gguf.quant.gpu.loads import apart, floats


@triton.jit
def places(P: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """`[ROWS * threads]`: which of its rows each thread is at, and its warp, pair and lane.

    Triton gives a thread every entry that is a multiple of `threads` from its own. One tensor for both rows of a pair
    compiles in half the time of two.
    """
    index = tl.arange(0, ROWS * W * P * 4)
    return index // (W * P * 4), index // (P * 4) % W, index // 4 % P, index % 4


@triton.jit
def rows_from(
    packed: tl.tensor, first: tl.tensor, own: tl.tensor, rows: tl.tensor, length: tl.tensor, qtype: tl.constexpr
) -> tl.tuple:
    """The `base` and `row` of `load_runs`, for row `first + own`. 8 divides `first`, so 16 divides the base.

    Rows past the end read the last one again, and must not be stored.
    """
    size = row_bytes(length, qtype)
    return packed + first.to(tl.int64) * size, tl.minimum(own, rows - 1 - first) * size


@triton.jit
def _add_products(sums: tl.tensor, both: tl.tensor, x: tl.tensor) -> tl.tensor:
    """To `sums` `[2, threads]`, those of two rows' runs `[2 * threads, 16]` with a run of `x`.

    Each row has one sum, and the rows take turns. With more sums, the compiler runs out of registers.
    """
    both = apart(tl.permute(tl.reshape(both, (2, x.shape[0], 4, 4)), 0, 1, 3, 2))
    x = apart(tl.permute(tl.reshape(x, (1, x.shape[0], 4, 4)), 0, 1, 3, 2))
    for word in tl.static_range(4):
        four, inputs = apart(both[word]), apart(x[word])
        for byte in tl.static_range(4):
            sums = tl.fma(four[byte], inputs[byte], sums)
    return sums


@triton.jit
def _operand(run: tl.tensor, P: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """`[W, ROWS * P, 64]`, in the order in which `tl.dot` wants its lanes to hold them, so that no value moves."""
    return tl.reshape(tl.permute(tl.reshape(run, (ROWS, W, P, 4, 4, 4)), 1, 0, 2, 4, 3, 5), (W, ROWS * P, 64))


@triton.jit
def multiply(
    x: tl.tensor,
    tokens: tl.tensor,
    base: tl.tensor,
    row: tl.tensor,
    length: tl.constexpr,
    qtype: tl.constexpr,
    T: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """Two of float32 `[P, T]`: the first and second rows of each pair times the tokens that `program_id(0)` numbers."""
    dtype: tl.constexpr = x.dtype.element_ty
    ragged: tl.constexpr = is_ragged(length, W)
    restores_first: tl.constexpr = T > 1 and dtype == tl.float16  # In which shrunk weights would vanish.
    _, row_warp, _, row_lane = places(P, W, 2)
    _, warp, pair, lane = places(P, W, 1)
    first_token = tl.program_id(0) * T
    x += first_token.to(tl.int64) * length
    if T == 1:
        token, sums = 0, tl.zeros((2, W * P * 4), tl.float32)
    else:
        token, sums = tl.minimum(pair, tokens - 1 - first_token) * (length // 16), tl.zeros((W, 2 * P, T), tl.float32)

    for first in range(0, spans(length), W):
        runs = load_runs(base, row, first + row_warp, row_lane, length, qtype, ragged)
        start = first_run(first + warp, lane, qtype)
        for run in tl.static_range(4):
            mask = start + run_offset(run, qtype) < length // 16 if ragged else None
            inputs = floats(x, token + start, run_offset(run, qtype), mask, dtype, T == 1)
            both = weights(runs[run], qtype)
            if T == 1:
                sums = _add_products(sums, both, inputs)
            else:
                tile = _operand((both * restoring_factor(qtype) if restores_first else both).to(dtype), P, W, 2)
                sums = tl.dot(tile, tl.permute(_operand(inputs, P, W, 1), 0, 2, 1), sums)

    if T == 1:
        total = tl.sum(tl.sum(tl.reshape(sums, (2, W, P, 4, 1)), 3), 1)
    else:
        total = tl.reshape(tl.sum(sums, 0), (2, P, T))
    return tl.split(tl.permute(total if restores_first else total * restoring_factor(qtype), 1, 2, 0))
