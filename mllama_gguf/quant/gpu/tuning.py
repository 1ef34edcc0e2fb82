"""Launches a kernel with the quickest of its tile sizes. Triton times them on first use, and caches the result."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from mllama_gguf.errors import cause_of, warn_once

TUNED_DEVICES = ("cuda",)


class Kernel:
    def __init__(self, function: Any, tiles: Sequence[dict[str, Any]] = ({},), key: Sequence[str] = ()) -> None:
        """`tiles` are keywords for a launch, of which the first fits any GPU. The best may differ for each `key`."""
        self.function, self.tiles = function, tiles
        configs = [_config(tile) for tile in tiles]
        self._tuner = triton.autotune(configs, key, do_bench=_timed, cache_results=True)(function)

    def __call__(self, grid: tuple[int, ...], *arguments: Any, tune: bool = False, **constants: Any) -> None:
        first: Tensor = arguments[0]
        if 0 in grid:
            return
        # Triton launches on the current GPU, whichever one holds the tensors.
        with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
            if tune and self._tuner and first.device.type in TUNED_DEVICES:
                try:
                    self._tuner[grid](*arguments, **constants)
                    return
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # A compiler can fail in any way.
                    self._tuner = None
                    warn_once(f"mllama_gguf cannot tune its Triton kernels, which may be slower: {cause_of(error)}")
            self.function[grid](*arguments, **constants, **self.tiles[0])


def _config(tile: dict[str, Any]) -> Any:
    options = {name: tile[name] for name in ("num_warps", "num_stages", "maxnreg") if name in tile}
    return triton.Config({name: value for name, value in tile.items() if name not in options}, **options)


def _timed(call: Any, quantiles: Sequence[float]) -> Any:
    warn_once("mllama_gguf is compiling and tuning its kernels for this GPU. Later runs find them in Triton's cache.")
    return triton.testing.do_bench(call, warmup=5, rep=25, quantiles=quantiles)
