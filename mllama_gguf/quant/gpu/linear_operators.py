"""A packed layer's matmul and its expansion, as operators that compile with no graph break and that graphs capture.

Neither has a gradient. A kernel trusts its arguments, so they are checked here.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.quant.formats import dequantize, row_length
from mllama_gguf.quant.ggml_types import quant_type
from mllama_gguf.quant.gpu import exact, int8, matmul, runtime, support, trial
from mllama_gguf.quant.gpu.runtime import aligned, operator
from mllama_gguf.quant.int8 import entry_tokens
from mllama_gguf.quant.quantizing import FLOATS

PAIRS = 8  # Of rows in a program, and tokens on the tensor cores: the shape of their instruction.
_SLICE = 1 << 26  # Weights expanded at a time. All of the 11B's matrices but the output fit.
_EXPANDING_WARPS = 4
_TRIED_ROWS = 64  # Of an expansion, whose kernel is the same for any number.
# So few registers let 24 warps share a multiprocessor, and hide each other's loads. Only NVIDIA's compiler has a limit.
_REGISTERS = {} if torch.version.hip else {"maxnreg": 80}


def described(*tensors: Tensor | None) -> str:
    return ", ".join(f"{each.dtype} {tuple(each.shape)} on {each.device}" for each in tensors if each is not None)


def _shape(packed: Tensor, qtype: int) -> tuple[int, int]:
    """The matrix's rows, and the weights in each."""
    if qtype not in support.TYPES or packed.ndim != 2 or 0 in packed.shape:
        raise ValueError(f"No Triton kernel takes the type {qtype} with the shape {tuple(packed.shape)}.")
    return packed.shape[0], row_length(packed, quant_type(qtype))


def rows_of(x: Tensor, packed: Tensor, qtype: int, step: int = support.LENGTH_STEP) -> int:
    rows, length = _shape(packed, qtype)
    if x.ndim == 0 or x.shape[-1] != length or length % step or not x.is_floating_point() or x.device != packed.device:
        raise ValueError(f"Cannot multiply {described(x)} by rows of {length} weights on {packed.device}.")
    return rows


def tiles_of(rows: int) -> int:
    return -(-rows // (2 * PAIRS))


@functools.cache
def warps_for(tiles: int, device: torch.device) -> int:
    """More warps shorten a program, which pays while there are too few programs to fill the GPU twice."""
    return 8 if tiles < 12 * support.multiprocessors(device) else 4


def fused(
    kernel: Any,
    tiles: int,
    x: Tensor,
    arguments: Sequence[Any],
    qtypes: tuple[int, ...],
    variant: Hashable,
    plainly: Callable[[exact.Multiply], None],
    results: Callable[[], Sequence[Tensor]],
) -> None:
    """Runs one of `matmul`'s kernels, whose `arguments` start with a matrix. `variant` is what else it compiles for.

    Without tensor cores, each token is a pass over the weights, which the next finds in the L2 cache.
    """
    length, device = x.shape[-1], x.device
    if not (tokens := x.numel() // length):
        return
    each, warps = PAIRS if tokens > 1 and support.has_tensor_cores(x.dtype, device) else 1, warps_for(tiles, device)

    def launch() -> None:
        sizes = tokens, length, *qtypes, each, PAIRS, warps
        options = {"num_warps": warps, "num_stages": 1, **_REGISTERS}
        runtime.launch(kernel, (-(-tokens // each), tiles), aligned(x), *arguments, *sizes, **options)

    case = trial.Case(kernel.__name__, device, x.dtype, qtypes, (length, each, warps, variant))
    tried = trial.compiling(arguments[0])(launch) if case not in trial.verdicts else launch
    if trial.passes(case, tried, functools.partial(plainly, exact.in_float64), results):
        launch()
    else:
        plainly(_widely)


def _widely(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    """In float32, which no product overflows."""
    out = x.new_empty(*x.shape[:-1], len(packed), dtype=torch.float32)
    _by_expansion(out.view(-1, len(packed)), x.reshape(-1, x.shape[-1]).float(), packed, qtype, None)
    return out


def product(
    out: Tensor,
    x: Tensor,
    packed: Tensor,
    qtype: int,
    added: Tensor | None,
    gate: Tensor | None = None,
    lengths: Tensor | None = None,
) -> None:
    """For a few tokens. `added` is a bias, or a residual like `out`. What is None costs no compiling of its own."""
    rows, stand_in = len(packed), out.view(-1)
    addend = stand_in if added is None else aligned(added.to(out.dtype))
    gating = (x, x) if gate is None or lengths is None else (gate.to(x.dtype), lengths.contiguous().view(x.dtype))
    stride = -1 if added is None else rows * (added.ndim > 1)
    arguments = aligned(packed), out, addend, *gating, stride, int(gate is not None), rows
    plainly = functools.partial(exact.project, out, x, packed, qtype, added, gate, lengths)
    fused(matmul.product, tiles_of(rows), x, arguments, (qtype,), out.dtype, plainly, lambda: [out])


def _new_expansion(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(_shape(packed, qtype), dtype=dtype)


@operator(_new_expansion)
def expand(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    """`dequantize(packed, qtype, dtype)`, in one pass."""
    out = _new_expansion(packed, qtype, dtype)
    if stored := FLOATS.get(quant_type(qtype)):
        return out.copy_(aligned(packed).view(stored))

    def launch(rows: int) -> None:
        grid = -(-rows // PAIRS), -(-length // (256 * warps))
        runtime.launch(matmul.expand, grid, aligned(packed), out, rows, length, qtype, PAIRS, warps, num_warps=warps)

    def plainly(rows: int) -> None:
        out[:rows] = dequantize(packed[:rows], quant_type(qtype), dtype)

    (rows, length), warps = out.shape, _EXPANDING_WARPS
    case, few = trial.Case("expand", packed.device, dtype, (qtype,), length), min(rows, _TRIED_ROWS)
    (launch if trial.passes(case, lambda: launch(few), lambda: plainly(few), lambda: [out[:few]]) else plainly)(rows)
    return out


def _by_expansion(out: Tensor, x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None) -> None:
    """For `x` `[tokens, length]`. cuBLAS adds the bias, and writes each slice's columns in place."""

    def multiply(own: Tensor, weights: Tensor, added: Tensor | None) -> None:
        torch.mm(x, weights.T, out=own) if added is None else torch.addmm(added, x, weights.T, out=own)

    if FLOATS.get(quant_type(qtype)) == x.dtype:
        return multiply(out, aligned(packed).view(x.dtype), bias)
    step = max(_SLICE // x.shape[1] // 8, 1) * 8  # Any 8 rows keep the next slice aligned.
    if len(packed) <= step:
        return multiply(out, expand(packed, qtype, x.dtype), bias)
    for part in (slice(first, first + step) for first in range(0, len(packed), step)):
        multiply(out[:, part], expand(packed[part], qtype, x.dtype), None if bias is None else bias[part])
    return None


def _new_result(x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None, int8_tokens: int) -> Tensor:
    rows = rows_of(x, packed, qtype, step=1)
    if bias is not None and (bias.shape != (rows,) or bias.device != x.device):
        raise ValueError(f"Cannot add {described(bias)} to {rows} rows on {x.device}.")
    return x.new_empty(*x.shape[:-1], rows)


@operator(_new_result)
def linear(x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None, int8_tokens: int) -> Tensor:
    """`x @ dequantize(packed).T + bias`. It chooses its kernels by the number of tokens, so a graph needs no guard.

    It may use int8 if each entry of the batch has `int8_tokens`, unless that is 0.
    """
    result, length = _new_result(x, packed, qtype, bias, int8_tokens), x.shape[-1]
    out, flat = result.view(-1, result.shape[-1]), x.reshape(-1, length)
    bias = bias if bias is None or bias.dtype == x.dtype else bias.to(x.dtype)
    is_whole = length % support.LENGTH_STEP == 0  # Only floats can have other rows.
    is_dense = FLOATS.get(quant_type(qtype)) == x.dtype
    if is_whole and not is_dense and len(flat) <= support.most_tokens(x.dtype, x.device):
        product(out, flat, packed, qtype, bias)
    elif is_whole and 0 < int8_tokens <= entry_tokens(x):
        int8.linear(out, flat, packed, qtype, bias, _by_expansion)
    else:
        _by_expansion(out, flat, packed, qtype, bias)
    return result
