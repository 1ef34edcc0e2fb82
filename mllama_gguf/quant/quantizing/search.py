"""Finds the scales and levels that give a block the least squared error, with its large weights counting for more.

1. Each group's extreme weights are tried at several places near the ends of the range. Each try settles the levels,
   and least squares gives those levels their best scale and min. The best try is refined the same way.
2. In a block of several groups, the largest scale and min fix d and dmin. Each group then tries the integers
   around its own, and keeps those with the least true error.

The plain squared error would clip large weights and shrink the rest, which harms a model more than that error shows.
`plain` defines the method, and `csrc/quantize.h` does the same ten times sooner.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mllama_gguf.quant import library, structs

_REFINEMENTS = 2
_NO_SPREAD = 4  # Above what rounding leaves for equal levels, and below the 15 of any others.


@dataclass(frozen=True)
class Grid:
    """A weight is d * scale * level - dmin * min. A block of one group has no scale or min, and dmin has a sign."""

    group: int
    levels: tuple[int, int]  # The lowest and the highest. Levels from 0 come with a min.
    tries: tuple[float, ...]  # How many levels past an end of the range to put the extreme weight.
    scales: tuple[int, int] = (1, 1)  # The lowest and the highest. A min has the same range.
    emphasis: float = 0.5  # An error counts 1 + this * the weight's square / the mean square of its group.

    @property
    def has_min(self) -> bool:
        return self.levels[0] == 0

    @property
    def ends(self) -> list[tuple[float, float]]:
        """The levels to try for a group's least and greatest weight. Without a min, those are 0 and its peak."""
        low, high = self.levels
        if self.has_min:
            return [(-below, high + above) for below in self.tries for above in self.tries]
        ends = (low,) if low == -high else (low, high)
        return [(0, end + (past if end > 0 else -past)) for end in ends for past in self.tries]


class Found(NamedTuple):
    d: Tensor  # float32 [blocks, 1], exact in half precision, as is dmin.
    dmin: Tensor
    scales: Tensor  # int8 [blocks, groups], as are the mins.
    mins: Tensor
    levels: Tensor  # int8 [blocks, weights]


def native(blocks: Tensor, grid: Grid) -> Found:
    """`blocks` is contiguous float32 `[blocks, 32 or 256]`."""
    count, weights = blocks.shape
    integers = (blocks.new_empty(count, n, dtype=torch.int8) for n in (*[weights // grid.group] * 2, weights))
    found, ends = Found(blocks.new_empty(count, 1), blocks.new_empty(count, 1), *integers), blocks.new_tensor(grid.ends)
    sizes = count, weights, grid.group, *grid.levels, *grid.scales
    search = structs.Search(
        torch.get_num_threads(), blocks, *sizes, ends, len(ends), _REFINEMENTS, grid.emphasis, *found
    )
    library.run("mllama_quantize", search)
    return found


def plain(blocks: Tensor, grid: Grid) -> Found:
    x = blocks.unflatten(-1, (-1, grid.group))
    w = 1 + x.square() * _over(x.new_tensor(grid.emphasis), x.square().mean(-1, keepdim=True))
    step, offset = _fit(x, w, grid)
    low, high = grid.scales
    if x.shape[1] == 1:
        d, dmin = step.half().float(), offset.half().float()
        scales = mins = torch.ones_like(d)
    else:
        d, dmin = _unit(_peak(step, 1) / (low or high)), _unit(offset.amax(1, keepdim=True) / high)
        middle, best = (_over(step, d).round(), _over(offset, dmin).round()), None
        for a, b in itertools.product((0, -1, 1), (0, -1, 1) if grid.has_min else (0,)):
            scales, mins = (middle[0] + a).clamp(low, high), (middle[1] + b).clamp(0, high)
            miss = d * scales * _levels(x, d * scales, dmin * mins, grid) - dmin * mins - x
            best = _better(best, (w * miss.square()).sum(-1, keepdim=True), scales, mins)
        assert best is not None
        _, scales, mins = best
    levels = _levels(x, d * scales, dmin * mins, grid)
    return Found(d[:, 0], dmin[:, 0], *(each.flatten(1).to(torch.int8) for each in (scales, mins, levels)))


def _fit(x: Tensor, w: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Each group's best `step` and `offset`, for a weight of step * level - offset whose error counts `w` times."""
    signed_offset, count, total = x.shape[1] == 1, w.sum(-1, keepdim=True), (w * x).sum(-1, keepdim=True)
    least, greatest = x.aminmax(dim=-1, keepdim=True) if grid.has_min else (torch.zeros_like(total), _peak(x, -1))
    least = least if signed_offset else least.clamp(max=0)

    def fitted(step: Tensor, offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The error less a constant, and the least-squares step and offset, for the levels that these give."""
        q = _levels(x, step, offset, grid)
        sum_q, sum_qq, sum_qx = ((w * each).sum(-1, keepdim=True) for each in (q, q * q, q * x))
        step, offset = _over(sum_qx, sum_qq), torch.zeros_like(step)
        if grid.has_min:
            spread = count * sum_qq - sum_q * sum_q
            free_step = _over(count * sum_qx - sum_q * total, spread * (spread > _NO_SPREAD))
            free_offset = (free_step * sum_q - total) / count
            allowed = (free_offset >= 0) | signed_offset
            step, offset = free_step.where(allowed, step), free_offset.where(allowed, offset)
        return offset * total - step * sum_qx, step, offset

    best = None
    for first, last in grid.ends:
        step = (greatest - least) / (last - first)
        best = _better(best, *fitted(step, first * step - least))
    assert best is not None
    for _ in range(_REFINEMENTS):
        best = _better(best, *fitted(*best[1:]))
    return best[1], best[2]


def _unit(values: Tensor) -> Tensor:
    """In half precision. Its smallest numbers are coarse, and rounding one down would put a group out of reach."""
    return (values + values.sign() * 2**-25).half().float()


def _levels(x: Tensor, step: Tensor, offset: Tensor, grid: Grid) -> Tensor:
    return ((x + offset) * _over(torch.ones_like(step), step)).round_().clamp_(*grid.levels)


def _over(a: Tensor, b: Tensor) -> Tensor:
    """0 where `b` is too small to divide by."""
    return (a / b).where(b.abs() > 1e-30, 0)


def _peak(x: Tensor, axis: int) -> Tensor:
    """The value of the greatest size, with its sign."""
    least, greatest = x.aminmax(dim=axis, keepdim=True)
    return least.where(-least > greatest, greatest)


def _better(best: tuple[Tensor, ...] | None, *tried: Tensor) -> tuple[Tensor, ...]:
    """For each group, the one of the two whose first tensor is lower."""
    return tried if best is None else tuple(a.where(tried[0] < best[0], b) for a, b in zip(tried, best, strict=True))
