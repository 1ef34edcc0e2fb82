"""The inner loop of every matmul: unpack each block and multiply it at once.

A program has W warps, which take turns along the rows, a span each. A warp has 4 lanes for each of P pairs of rows.
With T = 1 it multiplies one token in float32. With T = P it multiplies so many on the tensor cores, to which it hands
the weights in the registers where they were unpacked. Only the final sum over the warps passes through shared memory.
"""

import triton
import triton.language as tl
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from mllama_gguf.quant.gpu.formats import first_run, is_ragged, load_runs, restoring_factor, run_offset, spans, weights
from mllama_gguf.quant.gpu.loads import apart, floats


@triton.constexpr_function
def row_bytes(length: int, qtype: int) -> int:
    count, size = GGML_QUANT_SIZES[GGMLQuantizationType(qtype)]
    return length // count * size


@triton.jit
def places(P: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """Each thread's warp, pair and lane."""
    thread = tl.arange(0, W * P * 4)
    return thread // (P * 4), thread // 4 % P, thread % 4


@triton.jit
def rows_from(
    packed: tl.tensor, first: tl.tensor, own: tl.tensor, rows: tl.tensor, length: tl.constexpr, qtype: tl.constexpr
) -> tl.tuple:
    """The `base` and `row` of `load_runs`, for row `first + own`. 8 divides `first`, so 16 divides the base.

    Rows past the end read the last one again, and must not be stored.
    """
    size: tl.constexpr = row_bytes(length, qtype)
    return packed + first.to(tl.int64) * size, tl.minimum(own, rows - 1 - first) * size


@triton.jit
def _add_products(sums: tl.tensor, both: tl.tensor, x: tl.tensor) -> tl.tensor:
    """To `sums` `[threads, 2]`, those of two rows' runs `[threads, 16, 2]` with a run of `x`.

    Each row has one sum, and the rows take turns. With more sums, the compiler runs out of registers.
    """
    both = apart(tl.permute(tl.reshape(both, (x.shape[0], 4, 4, 2)), 0, 3, 2, 1))
    x = apart(tl.permute(tl.reshape(x, (x.shape[0], 4, 4, 1)), 0, 3, 2, 1))
    for word in tl.static_range(4):
        four, inputs = apart(both[word]), apart(x[word])
        for byte in tl.static_range(4):
            sums = tl.fma(four[byte], inputs[byte], sums)
    return sums


@triton.jit
def _operand(run: tl.tensor, P: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """`[W, P, 64]`, in the order in which `tl.dot` wants its lanes to hold them, so that no value moves."""
    return tl.reshape(tl.permute(tl.reshape(run, (W, P, 4, 4, 4)), 0, 1, 3, 2, 4), (W, P, 64))


@triton.jit
def multiply(
    x: tl.tensor,
    tokens: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    length: tl.constexpr,
    qtype: tl.constexpr,
    T: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """Two of float32 `[P, T]`: the rows `a` and `b` times the tokens of `x` that `program_id(0)` numbers."""
    dtype: tl.constexpr = x.dtype.element_ty
    ragged: tl.constexpr = is_ragged(length, W)
    restores_first: tl.constexpr = T > 1 and dtype == tl.float16  # In which shrunk weights would vanish.
    warp, pair, lane = places(P, W)
    first_token = tl.program_id(0) * T
    x += first_token.to(tl.int64) * length
    if T == 1:
        token, sums = 0, tl.zeros((W * P * 4, 2), tl.float32)
    else:
        token, sums = tl.minimum(pair, tokens - 1 - first_token) * (length // 16), tl.zeros((W, 2 * P, T), tl.float32)

    for first in range(0, spans(length), W):
        a_runs = load_runs(a[0], a[1], first + warp, lane, length, qtype, ragged)
        b_runs = load_runs(b[0], b[1], first + warp, lane, length, qtype, ragged)
        start = first_run(first + warp, lane, qtype)
        for run in tl.static_range(4):
            mask = start + run_offset(run, qtype) < length // 16 if ragged else None
            inputs = floats(x, token + start, run_offset(run, qtype), mask, dtype, T == 1)
            a_weights, b_weights = weights(a_runs[run], qtype), weights(b_runs[run], qtype)
            if T == 1:
                sums = _add_products(sums, tl.join(a_weights, b_weights), inputs)
            else:
                tile = tl.join(_operand(a_weights, P, W), _operand(b_weights, P, W))
                tile = tl.reshape(tl.permute(tile, 0, 3, 1, 2), (W, 2 * P, 64))
                tile = tile * restoring_factor(qtype) if restores_first else tile
                sums = tl.dot(tile.to(dtype), tl.permute(_operand(inputs, P, W), 0, 2, 1), sums)

    if T == 1:
        total = tl.sum(tl.sum(tl.reshape(sums, (W, P, 4, 1, 2)), 2), 0)
    else:
        total = tl.permute(tl.reshape(tl.sum(sums, 0), (2, P, T)), 1, 2, 0)
    return tl.split(total if restores_first else total * restoring_factor(qtype))
