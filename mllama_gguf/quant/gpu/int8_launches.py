"""Launches the three kernels of an int8 matmul. Nothing here checks them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from mllama_gguf.quant.gpu import gemm, rounding, support
from mllama_gguf.quant.gpu.runtime import Launch, Matmul, cdiv, registers

_MAX_LENGTH = 1 << 15  # A program's registers hold a whole row.
_MAX_WEIGHTS = 1 << 29  # The kernels' offsets have 32 bits.
_WORKING_BYTES = 1 << 27  # For the tokens that are rounded at a time. The matrix is rounded again for each part.
_SAMPLE = 32  # Tokens and rows from which the channels are balanced.
_THREADS = 128  # Of a program that rounds, unless one row needs more.
_TURING = 7, 5  # The first with integer tensor cores, which only cuBLAS reaches there.


class Tile(NamedTuple):
    """Of `gemm.multiply`."""

    tokens: int
    rows: int
    depth: int
    persistent: bool
    warps: int
    stages: int


# With each, two programs share a multiprocessor or one has eight warps, so that the tensor cores seldom wait.
_TILES = Tile(128, 128, 64, False, 4, 4), Tile(128, 256, 64, False, 8, 3)
_DEEP_TILES = Tile(128, 128, 128, True, 4, 3), Tile(128, 128, 128, False, 4, 3)  # For 228 KB of shared memory.


def takes(sizes: Matmul) -> bool:
    fits = sizes.length <= _MAX_LENGTH and sizes.rows * sizes.length <= _MAX_WEIGHTS
    return fits and support.capability(sizes.device) >= _TURING


def _by_cublas(device: torch.device) -> bool:
    return support.capability(device) < support.AMPERE


def padded(count: int) -> int:
    return cdiv(count, rounding.PADDING.value) * rounding.PADDING.value


class Rounding:
    """Gives the `integers` and `terms` of `rounding.round_both`."""

    def __init__(self, sizes: Matmul) -> None:
        tokens, rows, spans = sizes.tokens, sizes.rows, cdiv(sizes.length, 256)
        self._total, self._depth, self._words = padded(tokens) + padded(rows), 256 * spans, 4096 * cdiv(spans, 8)
        numbers = tokens, rows, sizes.length, sizes.qtype
        self._balance = Launch(rounding.balance, (spans, 4), *numbers, _SAMPLE, num_warps=_SAMPLE // 8)
        room = max(triton.next_power_of_2(spans), 8)
        held = max(_THREADS // 4 // room, 1)
        grid = (cdiv(tokens, held) + cdiv(rows, held),)
        self._round = Launch(
            rounding.round_both, grid, *numbers, held, room, num_warps=held * room // 8, **registers(128)
        )

    def __call__(self, x: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
        channels = x.new_empty(self._words, dtype=torch.float32)
        integers = x.new_empty((self._total, self._depth), dtype=torch.int8)
        terms = channels.new_empty((2, self._total))
        self._balance(x, packed, channels)
        self._round(x, packed, channels, integers, terms)
        return integers, terms


class Gemm:
    """Multiplies those into `out`. Where there is no bias, any tensor of its type stands in."""

    def __init__(self, sizes: Matmul, biased: bool, tile: Tile) -> None:
        numbers = sizes.rows * biased, sizes.tokens, sizes.rows
        self._first_row = padded(sizes.tokens) if _by_cublas(sizes.device) else 0
        if self._first_row:
            self._launch = Launch(gemm.finish, (cdiv(sizes.tokens, 32), cdiv(sizes.rows, 64)), *numbers, 32)
            return
        count = cdiv(sizes.tokens, tile.tokens) * cdiv(sizes.rows, tile.rows)
        grid = (min(count, 2 * support.multiprocessors(sizes.device)) if tile.persistent else count,)
        self._launch = Launch(
            gemm.multiply,
            grid,
            *numbers,
            256 * cdiv(sizes.length, 256),
            *tile[:4],
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def __call__(self, integers: Tensor, terms: Tensor, bias: Tensor, out: Tensor) -> None:
        if first := self._first_row:
            integers = torch._int_mm(integers[:first], integers[first:].T)  # noqa: SLF001
        self._launch(integers, terms, bias, out)


def tiles_for(device: torch.device) -> Sequence[Tile]:
    if _by_cublas(device):
        return _TILES[:1]  # cuBLAS has tiles of its own, so there is one way to time.
    return _DEEP_TILES if support.capability(device)[0] in (9, 10) and not torch.version.hip else _TILES


class Unchecked:
    """A `Linear`."""

    def __init__(self, sizes: Matmul, biased: bool, tile: Tile) -> None:
        token_bytes = sizes.length + 4 * sizes.rows * _by_cublas(sizes.device)
        self._sizes, self._step = sizes, padded(cdiv(sizes.tokens, cdiv(sizes.tokens * token_bytes, _WORKING_BYTES)))
        parts = (
            sizes._replace(tokens=min(self._step, sizes.tokens - first)) for first in range(0, sizes.tokens, self._step)
        )
        self._parts = [(Rounding(part), Gemm(part, biased, tile)) for part in parts]

    def __call__(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(self._sizes.shape)
        pieces: Iterable[Sequence[Tensor]] = [(x, out)]
        if len(self._parts) > 1:
            pieces = zip(*(each.view(self._sizes.tokens, -1).split(self._step) for each in (x, out)), strict=True)
        for (round_both, multiply), (tokens, own) in zip(self._parts, pieces, strict=True):
            multiply(*round_both(tokens, packed), x if bias is None else bias, own)
        return out
