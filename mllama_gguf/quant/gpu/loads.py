"""Reads the file's blocks with 128-bit loads, though most of them start at no multiple of 16 bytes.

The matmuls are written by thread: a tensor `[threads]` is one register, and a tuple of them is a row of registers.
Every load is a vector of `[threads, 4]` words, so all have one layout, and nothing passes through shared memory.
Each `base` is a multiple of 16.
"""

import triton
import triton.language as tl


@triton.jit
def vector(base: tl.tensor, index: tl.tensor, plus: tl.constexpr = 0, mask: tl.tensor = None) -> tl.tensor:
    """Vector `index + plus` after `base`, or zeros. Loads that differ only in `plus` share one address."""
    at = (base.to(tl.pointer_type(tl.uint32)) + 4 * index)[:, None] + tl.arange(4 * plus, 4 * plus + 4)[None, :]
    return tl.load(at) if mask is None else tl.load(at, mask[:, None], 0)


@triton.jit
def apart(four: tl.tensor) -> tl.tuple:
    """The entries of a last axis of 4."""
    even, odd = tl.split(tl.reshape(four, four.shape[:-1] + (2, 2)))  # noqa: RUF005 (Triton has no unpacking.)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def interleaved(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """`[threads, 4 * n]` from four of `[threads, n]`, or of `[threads]`."""
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (a.shape[0], 4 * a.numel // a.shape[0]))


@triton.jit
def _dropped(held: tl.tuple, drops: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """Without the first `count` words, in the threads that `drops` names."""
    moved: tl.tuple = ()
    for index in tl.static_range(len(held)):
        moved += (tl.where(drops, held[min(index + count, len(held) - 1)], held[index]),)
    return moved


@triton.jit
def _shifted(held: tl.tuple, bits: tl.tensor) -> tl.tuple:
    """Without the first `bits`, which are at most 32."""
    moved: tl.tuple = ()
    for index in tl.static_range(len(held)):
        both = held[min(index + 1, len(held) - 1)].to(tl.uint64) << 32 | held[index]
        moved += ((both >> bits).to(tl.uint32),)
    return moved


@triton.jit
def words(
    base: tl.tensor,
    offset: tl.tensor,
    size: tl.constexpr,
    alignment: tl.constexpr,
    plus: tl.constexpr = 0,
    short_first: tl.constexpr = False,
) -> tl.tuple:
    """The first of these hold the `size` bytes at `offset + 16 * plus`, which is a multiple of `alignment`.

    With `short_first` and an alignment of 2, the first word stands for only two bytes. Each load takes at least one of
    the bytes, so none reaches a page outside the matrix.
    """
    held: tl.tuple = ()
    for index in tl.static_range((size + 31 - alignment) // 16):
        if 16 * index < size:
            held += apart(vector(base, offset >> 4, plus + index))
        else:
            held += apart(vector(base, offset + size - 1 >> 4, plus))
    if alignment <= 8:
        held = _dropped(held, offset & 8 != 0, 2)
    if alignment <= 4:
        held = _dropped(held, offset & 4 != 0, 1)
    if alignment == 2:
        bits = (offset & 2) * 8
        held = (held[0] >> bits,) + _shifted(held, bits + 16) if short_first else _shifted(held, bits)  # noqa: RUF005
    return held


@triton.jit
def as_float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32, bitcast=True)


@triton.jit
def floats(
    base: tl.tensor, index: tl.tensor, plus: tl.constexpr, mask: tl.tensor, stored: tl.constexpr, widen: tl.constexpr
) -> tl.tensor:
    """`[threads, 16]`: run `index + plus` of an array of floats, or zeros. To `widen` them gives float32."""
    count: tl.constexpr = stored.primitive_bitwidth // 8
    held: tl.tuple = ()
    for part in tl.static_range(count):
        held += (vector(base, count * index, count * plus + part, mask),)
    if count == 4:
        run = as_float(tl.permute(tl.join(tl.join(held[0], held[2]), tl.join(held[1], held[3])), 0, 2, 3, 1))
    else:
        pairs = tl.permute(tl.join(held[0], held[1]), 0, 2, 1)
        if widen and stored == tl.bfloat16:
            run = as_float(tl.join(pairs << 16, pairs & 0xFFFF0000))
        else:
            run = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(stored, bitcast=True)
    return tl.reshape(run.to(tl.float32) if widen else run, (index.shape[0], 16))
