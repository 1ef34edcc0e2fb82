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
    BULK: tl.constexpr,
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
        if BULK:
            out.store([first_token, first_row + part * _COLUMNS], values.to(out.dtype))
        else:
            present = (token < tokens)[:, None] & (row < rows)[None, :]
            tl.store(out + token.to(tl.int64)[:, None] * rows + row[None, :], values, present)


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
    BULK: tl.constexpr,
    FLAT: tl.constexpr,
) -> None:
    """The programs take the tiles in turn. With `BULK`, Hopper's copy engine moves them."""
    if BULK:
        shape = [padded(tokens) + padded(rows), depth]
        of_tokens = tl.make_tensor_descriptor(integers, shape, [depth, 1], [M, K])
        of_rows = of_tokens if M == N else tl.make_tensor_descriptor(integers, shape, [depth, 1], [N, K])
        out = tl.make_tensor_descriptor(out, [tokens, rows], [rows, 1], [M, _COLUMNS])
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, M) * tl.cdiv(rows, N), tl.num_programs(0), flatten=FLAT):
        token, row = _corner(tile, tokens, rows, M, N)
        sums = tl.zeros((M, N), tl.int32)
        for first in range(0, depth, K):
            if BULK:
                a, b = of_tokens.load([token, first]), of_rows.load([padded(tokens) + row, first])
            else:
                a, b = (
                    _block(integers, token, first, depth, M, K),
                    _block(integers, padded(tokens) + row, first, depth, N, K),
                )
            sums = tl.dot(a, tl.trans(b), sums, out_dtype=tl.int32)
        _finish(sums, terms, bias, out, biased_rows, tokens, rows, token, row, BULK)


@triton.jit
def _block(
    integers: tl.tensor, row: tl.tensor, column: tl.tensor, depth: tl.tensor, R: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    start = integers + row.to(tl.int64) * depth + column
    return tl.load(start + (tl.arange(0, R)[:, None] * depth + tl.arange(0, K)[None, :]))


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
    _finish(tl.load(sums + at), terms, bias, out, biased_rows, tokens, rows, token, row, False)
