"""A layer's matmul for many tokens, in int8. It is used only where a trial finds it right, and faster than expanding.

The trial times each shape once for a GPU, and checks each matrix on its real tokens, ever less often.
"""

import functools
import hashlib
import threading
from pathlib import Path

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from mllama_gguf._version import VERSION
from mllama_gguf.errors import warn_once
from mllama_gguf.quant.gpu import runtime, support, trial
from mllama_gguf.quant.gpu.expansion import ByExpansion
from mllama_gguf.quant.gpu.int8_launches import Tile, Unchecked, tiles_for
from mllama_gguf.quant.gpu.runtime import Linear, Matmul
from mllama_gguf.quant.int8 import LINEAR_TOLERANCE, TOO_INEXACT

_CHECKED_CALLS = frozenset(4**power for power in range(32))  # The first may be a warm-up, on tokens that say little.
_REJECTED = -1  # In place of a count of answers.
_CHECKED_ROWS = 128
_RECORD = "int8.txt"
_TOO_SLOW = (
    "mllama_gguf timed int8 on this GPU, and expands the matrices for which it was no faster. Nothing needs to be done."
)

fastest: dict[trial.Case, Tile] = {}
_TRIAL = threading.Lock()  # Two at once would spoil each other's times.


class InInt8:
    """A `Linear`. Numbers of tokens within a factor of two share a trial."""

    def __init__(self, sizes: Matmul, biased: bool, otherwise: Linear) -> None:
        shape = sizes.rows, sizes.length, sizes.tokens.bit_length()
        self._case = trial.Case("int8 matmul", sizes.device, sizes.dtype, (sizes.qtype,), shape)
        self._with_tile = functools.cache(functools.partial(Unchecked, sizes, biased))
        self._name, self._otherwise = str(self._case), otherwise

    def __call__(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        case, answers = self._case, trial.int8_answers(packed)
        count, works = answers.get(self._name, 0), trial.verdicts.get(case)
        if count == _REJECTED or works is False:
            return self._otherwise(x, packed, bias)
        if works and count and (count + 1 not in _CHECKED_CALLS or trial.is_capturing(case.device)):
            answers[self._name] = count + 1
            return self._with_tile(fastest[case])(x, packed, bias)
        if not trial.is_capturing(case.device):
            with _TRIAL, trial.trying(case):
                if (out := self._checked(x, packed, bias)) is not None:
                    return out
        return self._otherwise(x, packed, bias)

    def _checked(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor | None:
        """The result, if it passes. Zeros and NaNs settle nothing, so after those the next call is checked too."""
        case, answers = self._case, trial.int8_answers(packed)
        if case not in trial.verdicts:
            if (tile := self._recorded_tile(x, packed, bias)) is not None:
                fastest[case] = tile
                self._with_tile(tile)(x, packed, bias)  # A `Launch` takes another way from its second call on.
            trial.verdicts[case] = tile is not None
        if not trial.verdicts[case]:
            return None
        out = self._with_tile(fastest[case])(x, packed, bias)
        judged, inexact = _count_tokens(out, x, packed, case.qtypes[0], bias)
        if inexact:
            answers[self._name] = _REJECTED
            warn_once(TOO_INEXACT)
        elif judged:
            answers[self._name] = answers.get(self._name, 0) + 1
            return out
        return None

    def _recorded_tile(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tile | None:
        """None if the expansion is faster. Triton's cache keeps the outcome, so that every process rounds alike."""
        case, tiles = self._case, {str(tile): tile for tile in (None, *tiles_for(x.device))}
        versions = VERSION, torch.__version__, triton.__version__
        key = repr((support.gpu_name(case.device), versions, [*tiles], case.dtype, case.qtypes, case.rest))
        cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        if (path := cache.get_file(_RECORD)) and (name := Path(path).read_text("latin-1")) in tiles:
            return tiles[name]
        tile = self._timed_tile(x, packed, bias)
        cache.put(str(tile), _RECORD, binary=False)
        return tile

    def _timed_tile(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tile | None:
        tiles: list[Tile | None] = [None, *tiles_for(x.device)]
        sides = [self._otherwise if tile is None else self._with_tile(tile) for tile in tiles]
        calls = [functools.partial(side, x, packed, bias) for side in sides]
        with trial.compiling(len(packed) * x.shape[-1]):
            for call in calls:
                call()
        rounds = [[runtime.seconds(call, x.device) for call in calls] for _ in range(2)]
        times = list(map(min, *rounds))
        if (best := tiles[times.index(min(times))]) is None:
            warn_once(_TOO_SLOW)
        return best


def _count_tokens(out: Tensor, x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None) -> list[int]:
    """How many can be judged, and how many of those are far from the expansion's result, on a sample of the rows."""
    step = len(packed) // _CHECKED_ROWS | 1  # An odd one meets every place in a tile.
    rows = slice((len(packed) - 1) % step, None, step)
    sample = packed.data[rows].clone(memory_format=torch.contiguous_format)
    want, got = ByExpansion(Matmul.of(x, sample, qtype))(x, sample, None).float(), out[..., rows].float()
    size, error = want.norm(dim=-1), (got - want if bias is None else got - want - bias[rows]).norm(dim=-1)
    allowed = LINEAR_TOLERANCE * size + (0 if bias is None else torch.finfo(out.dtype).eps * bias[rows].float().norm())
    counts = (size > 0) & size.isfinite()
    return torch.stack([counts.sum(), (counts & ~(error <= allowed)).sum()]).tolist()
