"""Decode attention by flash-decoding, and the RMS norm. All tensors are contiguous.

One token's attention has too few heads to fill a GPU. So its keys are split among programs, each of which runs an
online softmax over its share, and a second kernel merges their results.
"""

import triton
import triton.language as tl


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, column: tl.tensor, width: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    """Along the last axis, which has zeros past the `width`."""
    x = x.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / width + eps)
    return x * tl.load(weight + column, column < width, 0).to(tl.float32)


@triton.jit
def rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor, width: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    column = tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * width + column
    tl.store(out + at, _normed(tl.load(x + at, column < width, 0), weight, column, width, eps), column < width)


@triton.jit(do_not_specialize=["is_normed", "window", "capacity"])
def attend_to_split(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    norm: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    eps: tl.tensor,
    is_normed: tl.tensor,
    window: tl.tensor,
    capacity: tl.tensor,
    group: tl.constexpr,
    size: tl.constexpr,
    G: tl.constexpr,
    E: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The grid is (splits, key heads, rows). The `group` of queries that share a key head read its keys once.

    It gives the split's own softmax in `partial` `[B, H, splits, size]`, and the logarithm of its denominator in
    `log_sums` `[B, H, splits]`. A split that has no keys gives only that, as minus infinity.
    """
    split, splits, key_head, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    length = tl.minimum(tl.load(lengths + row), window).to(tl.int32)
    share = tl.cdiv(length, splits * KEYS) * KEYS
    start, stop = split * share, tl.minimum(split * share + share, length)
    member, column = tl.arange(0, G), tl.arange(0, E)[None, :]
    head = (row * tl.num_programs(1) + key_head) * group + member
    present = (member < group)[:, None] & (column < size)
    peak, total = tl.full((G,), -float("inf"), tl.float32), tl.full((G,), 1, tl.float32)

    if start < stop:
        queries = tl.load(q + head[:, None] * size + column, present, 0)
        if is_normed:
            queries = _normed(queries, norm, column, size, eps).to(queries.dtype)
        queries, sums = queries.to(keys.dtype.element_ty), tl.zeros((G, E), tl.float32)
        for first in range(start, stop, KEYS):
            key = first + tl.arange(0, KEYS)
            slot = tl.load(slots + row * window + key, key < stop, 0)
            at = (key_head.to(tl.int64) * capacity + slot)[:, None] * size + column
            seen = (key < stop)[:, None] & (column < size)
            scores = tl.dot(queries, tl.trans(tl.load(keys + at, seen, 0)), input_precision="ieee") * size**-0.5
            scores = tl.where((key < stop)[None, :], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shares, rescale = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            block = tl.load(values + at, seen, 0)
            sums = tl.dot(shares.to(block.dtype), block, sums * rescale[:, None], input_precision="ieee")
            peak, total = new_peak, total * rescale + tl.sum(shares, 1)
        tl.store(partial + (head * splits + split)[:, None] * size + column, sums / total[:, None], present)
    tl.store(log_sums + head * splits + split, peak + tl.log(total), member < group)


@triton.jit
def merge_splits(
    partial: tl.tensor, log_sums: tl.tensor, out: tl.tensor, size: tl.constexpr, E: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """A program takes one head of one row. A row with no keys gets zeros."""
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, E)
    split = head * SPLITS + tl.arange(0, SPLITS)[:, None]
    logs = tl.load(log_sums + split)
    used = logs != -float("inf")
    shares = tl.where(used, tl.exp(logs - tl.maximum(tl.max(logs), -1e30)), 0)
    parts = tl.load(partial + split * size + column[None, :], used & (column < size)[None, :], 0)
    total = tl.maximum(tl.sum(shares), 1)  # The largest share is 1.
    tl.store(out + head * size + column, tl.sum(shares * parts, 0) / total, column < size)
