"""The Triton kernels. A program takes R rows of the packed matrix, and G groups of 32 columns at a time.

All tensors are contiguous. The tiles are small so that a matrix of 4096 rows fills the largest GPUs.
"""

import triton
import triton.language as tl

from mllama_gguf.quant.gpu.formats import weights

# (R, G) of each kernel.
TILES = {"one_token": (4, 32), "few_tokens": (16, 8), "expand_rows": (4, 32)}
# `tl.dot` has no matrix units before Ampere, or in float32, and a larger G then overflows the registers.
G_WITHOUT_MATRIX_UNITS = 2
DOT_TOKENS = 16  # The fewest that `tl.dot` takes.


@triton.jit
def _starts(packed: tl.tensor, row: tl.tensor, rows: tl.tensor, row_bytes: tl.constexpr) -> tl.tensor:
    """Rows past the end read the last one again, and are never stored."""
    return packed + tl.minimum(row, rows - 1).to(tl.int64)[:, None, None] * row_bytes


@triton.jit
def one_token(
    x: tl.tensor,
    packed: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_bytes: tl.constexpr,
    length: tl.constexpr,
    qtype: tl.constexpr,
    R: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """`out[rows] = weights @ x[length]`, in float32 until the store."""
    row = tl.program_id(0) * R + tl.arange(0, R)
    starts = _starts(packed, row, rows, row_bytes)
    sums = tl.zeros((R, G, 32), tl.float32)
    for first in range(0, (length + 31) // 32, G):
        group = first + tl.arange(0, G)[None, :, None]
        column = group * 32 + tl.arange(0, 32)[None, None, :]
        inputs = tl.load(x + column, column < length, 0).to(tl.float32)
        sums += weights(starts, group, length, qtype) * inputs
    tl.store(out + row, tl.sum(tl.sum(sums, 2), 1), row < rows)


@triton.jit
def few_tokens(
    x: tl.tensor,
    packed: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    row_bytes: tl.constexpr,
    length: tl.constexpr,
    qtype: tl.constexpr,
    R: tl.constexpr,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`out[tokens, rows] = x[tokens, length] @ weights.T`, T tokens to a program, on the matrix units."""
    row = tl.program_id(0) * R + tl.arange(0, R)
    token = (tl.program_id(1) * T + tl.arange(0, T)).to(tl.int64)[None, :]
    starts = _starts(packed, row, rows, row_bytes)
    sums = tl.zeros((R, T), tl.float32)
    for first in range(0, (length + 31) // 32, G):
        tile = tl.reshape(weights(starts, first + tl.arange(0, G)[None, :, None], length, qtype), (R, G * 32))
        column = first * 32 + tl.arange(0, G * 32)[:, None]
        inputs = tl.load(x + token * length + column, (token < tokens) & (column < length), 0)
        sums = tl.dot(tile.to(inputs.dtype), inputs, sums, input_precision="ieee")
    tl.store(out + token * rows + row[:, None], sums, (token < tokens) & (row[:, None] < rows))


@triton.jit
def expand_rows(
    packed: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_bytes: tl.constexpr,
    length: tl.constexpr,
    qtype: tl.constexpr,
    R: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """`out[rows, length] = weights`."""
    row = tl.program_id(0) * R + tl.arange(0, R)
    group = tl.program_id(1) * G + tl.arange(0, G)[None, :, None]
    values = weights(_starts(packed, row, rows, row_bytes), group, length, qtype)
    line, column = row.to(tl.int64)[:, None, None], group * 32 + tl.arange(0, 32)[None, None, :]
    tl.store(out + line * length + column, values, (line < rows) & (column < length))
