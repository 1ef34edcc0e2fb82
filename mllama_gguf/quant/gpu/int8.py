"""A layer's matmul for many tokens, in int8. It is used only where a trial finds it right, and faster than expanding.

The trial times each shape once for a GPU, and checks each matrix once for a process, on its first real tokens.
"""

import contextvars
import functools
import hashlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from triton.runtime.cache import get_cache_manager

from mllama_gguf._version import VERSION
from mllama_gguf.errors import warn_once
from mllama_gguf.quant.gpu import exact, gemm, rounding, runtime, support, trial
from mllama_gguf.quant.int8 import LINEAR_TOLERANCE, TOO_INEXACT

Linear = Callable[[Tensor, Tensor, Tensor, int, Tensor | None], None]  # It takes out, x, packed, qtype and a bias.
Tile = dict[str, Any]

MAX_LENGTH = 1 << 15  # A program's registers hold a whole row.
_MAX_WEIGHTS = 1 << 29  # The kernels' offsets have 32 bits.
_WORKING_BYTES = 1 << 27  # For the tokens that are rounded at a time. The matrix is rounded again for each part.
_SAMPLE = 32  # Tokens and rows from which the channels are balanced.
_CHECKED_ROWS = 128
_TURING, _HOPPER = (7, 5), (9, 0)
_TOO_SLOW = (
    "mllama_gguf timed int8 on this GPU, and expands the matrices for which it was no faster. Nothing needs to be done."
)

_tiles: dict[trial.Case, Tile] = {}
_accurate = WeakIdKeyDictionary()  # For each matrix, whether it is in each case.
_TRIAL = threading.Lock()  # Two at once would spoil each other's times.


def _padded(count: int, step: int = rounding.PADDING.value) -> int:
    return -(-count // step) * step


def rounded(x: Tensor, packed: Tensor, qtype: int) -> tuple[Tensor, Tensor]:
    """The `integers` and `terms` of `rounding.round_both`."""
    (tokens, length), rows = x.shape, len(packed)
    spans, total = _padded(length, 256) // 256, _padded(tokens) + _padded(rows)
    channels = x.new_empty(2 * _padded(length, 2048), dtype=torch.float32)
    integers, terms = x.new_empty(total, 256 * spans, dtype=torch.int8), channels.new_empty(2, total)
    sizes = tokens, rows, length, qtype
    runtime.launch(rounding.balance, (spans, 4), x, packed, channels, *sizes, _SAMPLE, num_warps=_SAMPLE // 8)
    room = max(1 << (spans - 1).bit_length(), 8)
    held, turns = max(32 // room, 1), 1
    grid, layout = (-(-tokens // (held * turns)) - (-rows // (held * turns)),), (held, room, turns, 1)
    runtime.launch(
        rounding.round_both, grid, x, packed, channels, integers, terms, *sizes, *layout, num_warps=held * room // 8
    )
    return integers, terms


def multiply(out: Tensor, integers: Tensor, terms: Tensor, bias: Tensor | None, kernel: Any, tile: Tile) -> None:
    """`kernel` is `gemm.multiply` or its tuner."""
    (tokens, rows), device = out.shape, out.device
    epilogue = terms, out if bias is None else runtime.aligned(bias), out, 0 if bias is None else rows, tokens, rows
    if support.capability(device) < support.AMPERE:
        sums = torch._int_mm(integers[: _padded(tokens)], integers[_padded(tokens) :].T)  # noqa: SLF001
        runtime.launch(gemm.finish, (-(-tokens // 32), -(-rows // 64)), sums, *epilogue, 32)
        return

    def grid(tile: Tile) -> tuple[int]:
        tiles = -(-tokens // tile["M"]) * -(-rows // tile["N"])
        return (min(tiles, 2 * support.multiprocessors(device)) if tile["FLAT"] else tiles,)

    def launch() -> None:
        triton.set_allocator(lambda size, *_: integers.new_empty(size))  # For the copy engine's descriptors.
        runtime.launch(kernel, grid, integers, *epilogue, integers.shape[1], **tile)

    contextvars.copy_context().run(launch)  # So that the caller's own allocator stays set.


def _parts(out: Tensor, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    token_bytes = x.shape[1] + (4 * out.shape[1] if support.capability(x.device) < support.AMPERE else 0)
    if (count := -(-len(x) * token_bytes // _WORKING_BYTES)) == 1:
        return [(out, x)]
    step = _padded(-(-len(x) // count))
    return list(zip(out.split(step), x.split(step), strict=True))


def _in_int8(out: Tensor, x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None, tile: Tile) -> None:
    for own, tokens in _parts(out, x):
        multiply(own, *rounded(runtime.aligned(tokens), runtime.aligned(packed), qtype), bias, gemm.multiply, tile)


def linear(out: Tensor, x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None, otherwise: Linear) -> None:
    """For `x` `[tokens, length]`, and a `bias` of its type."""
    (tokens, length), rows = x.shape, len(packed)
    case = trial.Case("int8 matmul", x.device, x.dtype, (qtype,), (rows, length, tokens.bit_length()))
    fits = length <= MAX_LENGTH and rows * length <= _MAX_WEIGHTS and support.capability(x.device) >= _TURING
    accurate = _accurate.setdefault(packed, {}) if fits and trial.verdicts.get(case, True) else {case: False}
    if case not in accurate and not trial.is_capturing(x.device):
        with _TRIAL, trial.trying(case):
            _try(case, accurate, (out, x, packed, qtype, bias), otherwise)
    if accurate.get(case):
        _in_int8(out, x, packed, qtype, bias, _tiles[case])
    else:
        otherwise(out, x, packed, qtype, bias)


def _try(case: trial.Case, accurate: dict[trial.Case, bool], given: tuple[Any, ...], otherwise: Linear) -> None:
    if case not in trial.verdicts:
        trial.verdicts[case] = _is_faster(case, (*_parts(*given[:2])[0], *given[2:]), otherwise)
    if trial.verdicts[case]:
        _in_int8(*given, _tiles[case])
        if (verdict := _is_accurate(*given)) is not None:
            accurate[case] = verdict
        if verdict is False:
            warn_once(TOO_INEXACT)


def _is_accurate(out: Tensor, x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None) -> bool | None:
    """Whether every token's result is, on a sample of the rows. Zeros and NaNs settle nothing."""
    rows = torch.linspace(0, len(packed) - 1, min(len(packed), _CHECKED_ROWS), dtype=torch.float64).long().to(x.device)
    sample, step = packed.data[rows], max(_WORKING_BYTES // 16 // x.shape[1], 1)
    product = torch.cat([exact.in_float64(part, sample, qtype) for part in x.split(step)])
    want, sizes = product if bias is None else product + bias[rows], product.norm(dim=1)
    allowed = LINEAR_TOLERANCE * sizes + torch.finfo(out.dtype).eps * want.norm(dim=1)
    counts = (sizes > 0) & want.to(out.dtype).isfinite().all(1)
    is_near = (out[:, rows] - want).norm(dim=1) <= allowed
    return bool(is_near[counts].all()) if counts.any() else None


def tiles_for(device: torch.device, rows: int) -> list[Tile]:
    def tile(n: int, k: int, warps: int, stages: int, *, bulk: bool = False) -> Tile:
        return {"M": 128, "N": n, "K": k, "BULK": bulk, "FLAT": bulk, "num_warps": warps, "num_stages": stages}

    if support.capability(device) >= _HOPPER and not torch.version.hip and rows % 16 == 0:
        return [tile(128, 128, 4, 3, bulk=True), tile(128, 64, 4, 4)]
    return [tile(128, 64, 4, 4), tile(256, 64, 8, 3)]


def _tuned(out: Tensor, x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None) -> Tile:
    operands = rounded(runtime.aligned(x), runtime.aligned(packed), qtype)
    if support.capability(x.device) < support.AMPERE:
        return {}
    configs = []
    for tile in tiles_for(x.device, len(packed)):
        options = {name: tile.pop(name) for name in ("num_warps", "num_stages")}
        configs.append(triton.Config(tile, **options))
    tuner = triton.autotune(configs, [], do_bench=lambda call, **_: [runtime.seconds(call, x.device)] * 3)(
        gemm.multiply
    )
    multiply(out, *operands, bias, tuner, {})
    return tuner.best_config.all_kwargs()


def _is_faster(case: trial.Case, given: tuple[Any, ...], otherwise: Linear) -> bool:
    """Triton's cache keeps the answer and the best tile, so that every process rounds alike."""
    versions = VERSION, torch.__version__, triton.__version__, tiles_for(case.device, len(given[2]))
    key = repr((support.gpu_name(case.device), versions, case.dtype, case.qtypes, case.rest))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if path := cache.get_file("int8.json"):
        tile = json.loads(Path(path).read_bytes())
    else:
        with trial.compiling(given[2]):
            tile = _tuned(*given)
        sides = functools.partial(_in_int8, *given, tile), functools.partial(otherwise, *given)
        ours, theirs = map(
            min, zip(*([runtime.seconds(side, case.device) for side in sides] for _ in range(2)), strict=True)
        )
        if ours >= theirs:
            tile = None
            warn_once(_TOO_SLOW)
        cache.put(json.dumps(tile), "int8.json", binary=False)
    if tile is not None:
        _tiles[case] = tile
    return tile is not None
