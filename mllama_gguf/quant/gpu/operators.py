"""The Triton kernels as operators, which Inductor sees through and CUDA graphs capture."""

import contextlib

import torch
from gguf import GGMLQuantizationType
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_int, statically_known_true
from torch.library import triton_op, wrap_triton

from mllama_gguf.internals import is_fake
from mllama_gguf.quant.formats import row_length
from mllama_gguf.quant.gpu import kernels

# By their bare names, or torch leaves their source out of the key of its compile cache.
from mllama_gguf.quant.gpu.kernels import expand_rows, few_tokens, one_token
from mllama_gguf.quant.gpu.trial import TYPES


def _matrix(packed: Tensor, qtype: int) -> tuple[int, int, int]:
    """Its rows, and the bytes and the weights in each. A kernel trusts its arguments, so they are checked here."""
    if qtype not in TYPES or packed.ndim != 2 or 0 in packed.shape:
        raise ValueError(f"No Triton kernel takes the type {qtype} with the shape {tuple(packed.shape)}.")
    rows, row_bytes, length = *packed.shape, row_length(packed, GGMLQuantizationType(qtype))
    return guard_int(rows), guard_int(row_bytes), guard_int(length)


def _current(packed: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever one holds the tensors."""
    return torch.cuda.device(packed.device) if packed.is_cuda and not is_fake(packed) else contextlib.nullcontext()


def _count(size: int, tile: int) -> int:
    return (size + tile - 1) // tile


@triton_op("mllama_gguf::triton_product", mutates_args=())
def product(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    """`x @ dequantize(packed).T` for a few tokens, with no weight written out. It has no gradient."""
    rows, row_bytes, length = _matrix(packed, qtype)
    if x.ndim == 0 or x.shape[-1] != length or not x.is_floating_point() or x.device != packed.device:
        raise ValueError(
            f"Cannot multiply {x.dtype} {tuple(x.shape)} on {x.device} by rows of {length} weights on {packed.device}."
        )
    x, packed = x.contiguous(), packed.contiguous()
    out, tokens = x.new_empty(*x.shape[:-1], rows), x.numel() // length
    with _current(packed):
        if statically_known_true(tokens == 1):
            r, g = kernels.TILES["one_token"]
            wrap_triton(one_token)[_count(rows, r),](x, packed, out, rows, row_bytes, length, qtype, r, g)
        else:
            (r, g), t = kernels.TILES["few_tokens"], kernels.DOT_TOKENS
            g = g if x.dtype == torch.bfloat16 else kernels.G_WITHOUT_MATRIX_UNITS  # Only bfloat16 implies Ampere.
            launch = wrap_triton(few_tokens)[_count(rows, r), _count(tokens, t)]
            launch(x, packed, out, tokens, rows, row_bytes, length, qtype, r, g, t)
    return out


@triton_op("mllama_gguf::triton_expand", mutates_args=())
def expand(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    """`dequantize(packed, qtype, dtype)`, in one pass."""
    rows, row_bytes, length = _matrix(packed, qtype)
    out, (r, g) = packed.new_empty(rows, length, dtype=dtype), kernels.TILES["expand_rows"]
    with _current(packed):
        launch = wrap_triton(expand_rows)[_count(rows, r), _count(length, 32 * g)]
        launch(packed.contiguous(), out, rows, row_bytes, length, qtype, r, g)
    return out
