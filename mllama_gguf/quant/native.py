"""Matmuls with a packed matrix on the CPU kernels, as one operator that compiles with no graph break."""

import functools
from collections.abc import Sequence

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.internals import needs_no_dispatcher
from mllama_gguf.quant import library, structs
from mllama_gguf.quant.formats import matrix_shape, row_length
from mllama_gguf.quant.ggml_types import ExtraType, QuantType, quant_type

_FLOATS = GGMLQuantizationType.F16, GGMLQuantizationType.BF16, ExtraType.F8_E4M3
_FEW_TOKENS = 32  # Up to here, expanding floats for torch's matmul costs more than it can gain.
_GEMV_TOKENS = 4  # Up to here, floats are quicker by GEMV than by GEMM.
_SLICE = 1 << 22  # Weights expanded at a time.
_WIDENED_TOKENS = 512  # At a time, so that the float32 copies of 16-bit activations stay small.


def expect(name: str, tensors: list[Tensor], shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> None:
    for tensor in tensors:
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(f"{name} must be {dtype} of shape {shape}, got {tensor.dtype} {tuple(tensor.shape)}.")


def _checked_shape(packed: Tensor, qtype: int) -> tuple[int, int]:
    """The rows and their length, of a matrix that the kernels can multiply. Anything else is an error."""
    shape = matrix_shape(packed, kind := quant_type(qtype))
    if reason := library.why_unavailable(kind):
        raise RuntimeError(f"The native kernels cannot run: {reason}.")
    return shape


def matrix_structs(
    matrices: list[Tensor], qtypes: Sequence[int], loras: list[Tensor], targets: Sequence[int], scales: Sequence[float]
) -> tuple[list[structs.Matrix], list[tuple[int, int]]]:
    """Each matrix with its LoRAs, and their shapes. All the tensors are contiguous.

    A LoRA has a `[rank, length]` and a `[rows, rank]` matrix in `loras`, the index of the matrix that it changes in
    `targets`, and a factor in `scales`.
    """
    shapes = [_checked_shape(matrix, qtype) for matrix, qtype in zip(matrices, qtypes, strict=True)]
    if not len(loras) == 2 * len(targets) == 2 * len(scales) or not all(0 <= at < len(shapes) for at in targets):
        raise ValueError(f"Each LoRA must be 2 matrices, with a scale and a target under {len(shapes)}.")
    first: list[structs.Pointer | None] = [None] * len(shapes)
    for down, up, target, scale in reversed(list(zip(loras[::2], loras[1::2], targets, scales, strict=True))):
        (rows, length), rank = shapes[target], max(down.numel() // shapes[target][1], 1)
        expect("A LoRA's first matrix", [down], (rank, length))
        expect("A LoRA's second matrix", [up], (rows, rank))
        first[target] = structs.Pointer(structs.Lora(down, up, rank, scale, first[target]))
    return [structs.Matrix(*fields) for fields in zip(qtypes, matrices, first, strict=True)], shapes


def _check(x: Tensor, packed: Tensor, qtype: int) -> tuple[int, int]:
    """Native code trusts its arguments, so every one is checked here."""
    rows, length = _checked_shape(packed, qtype)
    if x.ndim == 0 or x.shape[-1] != length or not x.is_floating_point():
        raise ValueError(
            f"Cannot multiply {x.dtype} of shape {tuple(x.shape)} by packed weights of shape "
            f"{tuple(packed.shape)}, whose rows hold {length} weights."
        )
    if x.device != packed.device:
        raise ValueError(f"The input is on {x.device} but the weights are on {packed.device}.")
    return rows, length


def _expand(packed: Tensor, qtype: int, out: Tensor) -> None:
    """Contiguous rows, into float32 `out` `[rows, length]`."""
    fields = qtype, packed, None, out, len(out), out.shape[1], 0, False, False
    library.run("mllama_expand", structs.Matmul(torch.get_num_threads(), *fields))


@torch.library.custom_op("mllama_gguf::expand", mutates_args=(), device_types="cpu")
def expand(packed: Tensor, qtype: int) -> Tensor:
    """`dequantize(packed)`, in one operator where that takes dozens."""
    out = _expanded_like(packed, qtype)
    if out.numel():
        _checked_shape(rows := packed.reshape(-1, packed.shape[-1]).contiguous(), qtype)
        _expand(rows, qtype, out.view(len(rows), -1))
    return out


@expand.register_fake
def _(packed: Tensor, qtype: int) -> Tensor:
    return _expanded_like(packed, qtype)


def _expanded_like(packed: Tensor, qtype: int) -> Tensor:
    length = row_length(packed, quant_type(qtype))
    return packed.new_empty(*packed.shape[:-1], length, dtype=torch.float32)


def input_gradient(grad: Tensor, packed: Tensor, qtype: QuantType) -> Tensor:
    """`grad @ dequantize(packed)`, in float32. All of `packed` is expanded."""
    rows, length = _checked_shape(packed, qtype.value)
    expect("A gradient", [grad], (*grad.shape[:-1], rows), grad.dtype)
    weights = packed.new_empty(rows, length, dtype=torch.float32)
    _expand(packed.contiguous(), qtype.value, weights)
    tokens = grad.float().reshape(-1, rows).contiguous()
    if not (len(tokens) and library.multiplies_floats_best()):
        return grad.float() @ weights
    out = weights.new_empty(*grad.shape[:-1], length)
    fields = GGMLQuantizationType.F32, weights, tokens, out, length, rows, len(tokens), False, True
    library.run("mllama_linear", structs.Matmul(torch.get_num_threads(), *fields))
    return out


def _multiply_by_slices(x: Tensor, packed: Tensor, qtype: int, out: Tensor) -> None:
    """torch's matmul over a slice of expanded rows at a time, for float32 `x` `[tokens, length]`."""
    rows, length = packed.shape[0], x.shape[1]
    step = max(_SLICE // length, 1)
    scratch = x.new_empty(min(step, rows), length)
    for start in range(0, rows, step):
        weights = scratch[: rows - start]
        _expand(packed[start : start + step], qtype, weights)
        torch.mm(x, weights.T, out=out[:, start : start + step])


def _multiply(x: Tensor, packed: Tensor, qtype: int, out: Tensor, *, gemv: bool) -> None:
    """Contiguous float32 `x` `[tokens, length]`, into `out` `[tokens, rows]`."""
    if not gemv and len(x) > _FEW_TOKENS and qtype in _FLOATS and not library.multiplies_floats_best():
        _multiply_by_slices(x, packed, qtype, out)
    elif len(x):
        fields = qtype, packed, x, out, len(packed), x.shape[1], len(x), gemv, False
        library.run("mllama_linear", structs.Matmul(torch.get_num_threads(), *fields))


@torch.library.custom_op("mllama_gguf::linear", mutates_args=(), device_types="cpu")
def linear(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    """`x @ dequantize(packed).T`. For a block format, `x` is first rounded to 8 bits.

    The rows of a decoding step, `[batch, 1, length]`, each get the bits that they would get alone.
    """
    rows, length = _check(x, packed, qtype)
    out, packed = x.new_empty((*x.shape[:-1], rows)), packed.contiguous()
    tokens, results = x.reshape(-1, length), out.view(-1, rows)
    gemv = len(tokens) <= _GEMV_TOKENS or x.shape[-2] == 1
    if x.dtype == torch.float32:
        _multiply(tokens.contiguous(), packed, qtype, results, gemv=gemv)
        return out
    for part, result in zip(tokens.split(_WIDENED_TOKENS), results.split(_WIDENED_TOKENS), strict=True):
        wide = torch.empty_like(result, dtype=torch.float32)
        _multiply(part.float().contiguous(), packed, qtype, wide, gemv=gemv)
        result.copy_(wide)
    return out


@linear.register_fake
def _(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    _check(x, packed, qtype)
    return x.new_empty(*x.shape[:-1], packed.shape[0])


@functools.cache
def _shape_of(bytes_shape: torch.Size, dtype: torch.dtype, qtype: int) -> tuple[int, int]:
    return _checked_shape(torch.empty(bytes_shape, dtype=dtype, device="meta"), qtype)


def layer_linear(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    """`linear`, with a short way for a decoding step.

    Each matrix pushes the interpreter out of the processor's caches, and the operator's own work then takes a tenth
    of the 11B's step.
    """
    if needs_no_dispatcher(x) and x.dtype == torch.float32 and x.is_cpu and packed.is_cpu:
        (rows, length), shape = _shape_of(packed.shape, packed.dtype, qtype), x.shape
        if shape[-2:] == (1, length) and x.is_contiguous() and packed.is_contiguous() and (count := x.numel()):
            out = x.new_empty((*shape[:-1], rows))
            fields = qtype, packed, x, out, rows, length, count // length, True, False
            library.run("mllama_linear", structs.Matmul(torch.get_num_threads(), *fields))
            return out
    return linear(x, packed, qtype)
