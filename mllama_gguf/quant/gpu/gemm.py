"""Multiplies what `rounding.py` made, on the integer tensor cores. All tensors are contiguous.

The tokens and the rows are each padded to a multiple of `PADDING`, so only the store needs a mask.
"""

import triton
import triton.language as tl

from mllama_gguf.quant.gpu.rounding import padded

_GROUP = tl.constexpr(8)  # Tiles of tokens that take each tile of rows in turn, so that it stays in the L2 cache.
_COLUMNS = tl.constexpr(64)  # Stored at a time. The terms of more would spill from the registers.


@triton.jit
def _corner(tile: tl.tensor, tokens: tl.tensor, rows: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    """A tile's first token and first row."""
    in_group = _GROUP * tl.cdiv(rows, N)
    first, within = tile // in_group * _GROUP, tile % in_group
    height = tl.minimum(tl.cdiv(tokens, M) - first, _GROUP)
    return (first + within % height) * M, within // height * N


@triton.jit
def _by_columns(sums: tl.tensor) -> tl.tuple:
    parts: tl.tuple = (sums,)
    for level in tl.static_range(1, 3):
        if sums.shape[1] >> level >= _COLUMNS:
            halves: tl.tuple = ()
            for index in tl.static_range(len(parts)):
                both = tl.reshape(parts[index], (sums.shape[0], 2, sums.shape[1] >> level))
                left, right = tl.split(tl.permute(both, 0, 2, 1))
                halves += left, right
            parts = halves
    return parts


@triton.jit
def _finish(
    sums: tl.tensor,
    terms: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    biased_rows: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    first_token: tl.tensor,
    first_row: tl.tensor,
) -> None:
    token, of_rows, second = (
        first_token + tl.arange(0, sums.shape[0]),
        terms + padded(tokens),
        padded(tokens) + padded(rows),
    )
    scale, along = tl.load(terms + token)[:, None], tl.load(terms + second + token)[:, None]
    parts = _by_columns(sums)
    for part in tl.static_range(len(parts)):
        row = first_row + part * _COLUMNS + tl.arange(0, _COLUMNS)
        added = tl.load(bias + row, row < biased_rows, 0).to(tl.float32)[None, :]
        added += along * tl.load(of_rows + second + row)[None, :]
        values = parts[part].to(tl.float32) * scale * tl.load(of_rows + row)[None, :] + added
        present = (token < tokens)[:, None] & (row < rows)[None, :]
        tl.store(out + token.to(tl.int64)[:, None] * rows + row[None, :], values, present)


@triton.jit
def _sums(
    integers: tl.tensor,
    token: tl.tensor,
    row: tl.tensor,
    depth: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    sums, column = tl.zeros((M, N), tl.int32), tl.arange(0, K)
    for first in range(0, depth, K):
        a = tl.load(integers + (token * depth + first) + (tl.arange(0, M)[:, None] * depth + column[None, :]))
        # Loaded as [K, N], Triton 3.8 would prefetch it on sm_8x, a byte to a register, and spill.
        b = tl.load(integers + (row * depth + first) + (tl.arange(0, N)[:, None] * depth + column[None, :])).T
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    return sums


@triton.jit(do_not_specialize=["biased_rows", "tokens"])
def multiply(
    integers: tl.tensor,
    terms: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    biased_rows: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """A program takes one tile. `PERSISTENT` ones take turns, and load the next while they store the last."""
    last = tl.cdiv(tokens, M) * tl.cdiv(rows, N) if PERSISTENT else 1
    first, step = tl.program_id(0) if PERSISTENT else 0, tl.num_programs(0) if PERSISTENT else 1
    for tile in tl.range(first, last, step, flatten=PERSISTENT):
        token, row = _corner(tile if PERSISTENT else tl.program_id(0), tokens, rows, M, N)
        sums = _sums(integers, token, padded(tokens) + row, depth, M, N, K)
        _finish(sums, terms, bias, out, biased_rows, tokens, rows, token, row)


@triton.jit(do_not_specialize=["biased_rows", "tokens"])
def finish(
    sums: tl.tensor,
    terms: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    biased_rows: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    M: tl.constexpr,
) -> None:
    """The end of `multiply`, for `sums` `[padded tokens, padded rows]` that cuBLAS made."""
    token, row = tl.program_id(0) * M, tl.program_id(1) * _COLUMNS
    at = (token + tl.arange(0, M)).to(tl.int64)[:, None] * padded(rows) + row + tl.arange(0, _COLUMNS)[None, :]
    _finish(tl.load(sums + at), terms, bias, out, biased_rows, tokens, rows, token, row)
