"""A layer's matmul for many tokens, in int8. It is used only where a trial finds it right, and faster than expanding.

The trial times each shape once for a GPU, and checks each matrix on its real tokens, ever less often.
"""

import functools
import hashlib
import json
import threading
import weakref
from collections import defaultdict
from pathlib import Path

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from mllama_gguf._version import VERSION
from mllama_gguf.errors import warn_once
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import quant_type
from mllama_gguf.quant.gpu import runtime, support, trial
from mllama_gguf.quant.gpu.int8_launches import Tile, Unchecked, tiles_for
from mllama_gguf.quant.gpu.runtime import Linear, Matmul
from mllama_gguf.quant.int8 import LINEAR_TOLERANCE, TOO_INEXACT

_CHECKED_CALLS = frozenset(4**power for power in range(32))  # The first may be a warm-up, on tokens that say little.
_REJECTED = -1
_CHECKED_ROWS = 128
_CHECKED_VALUES = 1 << 23  # Of the tokens, at a time.
_TOO_SLOW = (
    "mllama_gguf timed int8 on this GPU, and expands the matrices for which it was no faster. Nothing needs to be done."
)

fastest: dict[trial.Case, Tile | None] = {}  # None is for the expansion.
calls = defaultdict[trial.Case, dict[int, int]](dict)  # How often each matrix, by its id, has answered in int8.
_TRIAL = threading.Lock()  # Two at once would spoil each other's times.


class InInt8:
    """A `Linear`. Numbers of tokens within a factor of two share a trial."""

    def __init__(self, sizes: Matmul, biased: bool, otherwise: Linear) -> None:
        shape = sizes.rows, sizes.length, sizes.tokens.bit_length()
        self._case = trial.Case("int8 matmul", sizes.device, sizes.dtype, (sizes.qtype,), shape)
        self._with_tile, self._otherwise = functools.partial(Unchecked, sizes, biased), otherwise
        self._calls = calls[self._case]
        self._kernels: Linear | None = None

    def __call__(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        done = self._calls.get(id(packed), 0)
        if done == _REJECTED or not trial.verdicts.get(self._case, True):
            return self._otherwise(x, packed, bias)
        if self._kernels and done + 1 not in _CHECKED_CALLS:
            self._calls[id(packed)] = done + 1
            return self._kernels(x, packed, bias)
        with _TRIAL, trial.trying(self._case):
            if (out := self._try(x, packed, bias, done)) is not None:
                return out
        return self._otherwise(x, packed, bias)

    def _try(self, x: Tensor, packed: Tensor, bias: Tensor | None, done: int) -> Tensor | None:
        """The result, if it may be used. Where a check can settle nothing, only a matrix that passed one is trusted."""
        case, may_wait = self._case, not trial.is_capturing(self._case.device)
        if not (done or may_wait):
            return None
        if case not in fastest:
            fastest[case] = self._recorded_tile(x, packed, bias)
        if (tile := fastest[case]) is None:
            trial.verdicts[case] = False
            return None
        if not self._kernels:
            kernels = self._with_tile(tile)
            kernels(x, packed, bias)  # A `Launch` takes another way from its second call on.
            self._kernels = kernels
        out = self._kernels(x, packed, bias)
        if not may_wait or (verdict := _is_accurate(out, x, packed, case.qtypes[0], bias)) is None:
            return out if done else None
        if not done:
            weakref.finalize(packed, self._calls.pop, id(packed), None)
        self._calls[id(packed)] = done + 1 if verdict else _REJECTED
        if not verdict:
            warn_once(TOO_INEXACT)
        return out if verdict else None

    def _recorded_tile(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tile | None:
        """Triton's cache keeps it, so that every process rounds alike."""
        _, device, *rest = self._case
        key = repr((support.gpu_name(device), VERSION, torch.__version__, triton.__version__, tiles_for(device), rest))
        cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        if path := cache.get_file("int8.json"):
            fields = json.loads(Path(path).read_bytes())
            return fields and Tile(*fields)
        tile = self._timed_tile(x, packed, bias)
        cache.put(json.dumps(tile), "int8.json", binary=False)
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


def _is_accurate(out: Tensor, x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None) -> bool | None:
    """Whether every token's result is, on a sample of the rows. Zeros and NaNs settle nothing."""
    count, length = min(len(packed), _CHECKED_ROWS), x.shape[-1]
    rows = torch.arange(count, device=x.device) * (len(packed) - 1) // max(count - 1, 1)
    sample = dequantize(packed.index_select(0, rows), quant_type(qtype))  # Most GPUs are very slow in float64.
    product = torch.cat([part.float() @ sample.T for part in x.view(-1, length).split(_CHECKED_VALUES // length)])
    want, sizes = product if bias is None else product + bias[rows], product.norm(dim=1)
    allowed = LINEAR_TOLERANCE * sizes + torch.finfo(out.dtype).eps * want.norm(dim=1)
    counts = (sizes > 0) & want.to(out.dtype).isfinite().all(1)
    is_near = (out.view(-1, len(packed))[:, rows] - want).norm(dim=1) <= allowed
    return bool(is_near[counts].all()) if counts.any() else None
