"""The CPU kernels of `csrc/`, as one operator that compiles with no graph break."""

import ctypes
import functools
import importlib.util
import math
from typing import Any

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.quant.formats import dequantize, row_length
from mllama_gguf.quant.formats.codebooks import TABLES

# Past this many tokens it is quicker to expand the weights and use torch's matmul.
FEW_TOKENS = 32
_SLICE = 1 << 22  # Weights expanded at a time.


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("mllama_gguf.quant._kernels")
    if spec is None or spec.origin is None:
        raise OSError("they were not built: reinstall mllama-gguf with GCC or Clang on the PATH")
    # The search for a symbol goes on into the libraries that torch._C links, and libtorch_cpu is one.
    parallel_for = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
    if parallel_for is None:
        raise OSError("this build of torch does not export torch_parallel_for")

    library = ctypes.CDLL(spec.origin)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    if not library.mllama_init(ctypes.cast(parallel_for, pointer)):
        raise OSError("they need an x86-64 processor with AVX2")
    library.mllama_set_tables((pointer * len(TABLES))(*(table.data_ptr() for table in TABLES.values())))
    library.mllama_supports.argtypes = [integer]
    library.mllama_expand.argtypes = [integer, pointer, pointer, integer, integer, integer]
    library.mllama_linear.argtypes = [integer, pointer, pointer, pointer, integer, integer, integer, integer]
    return library


@functools.cache
def why_unavailable(qtype: GGMLQuantizationType) -> str | None:
    """What keeps the kernels from running this type here, if anything."""
    try:
        return None if _library().mllama_supports(qtype) else f"they do not cover {qtype.name}"
    except OSError as error:
        return str(error)


def _check(x: Tensor, packed: Tensor, qtype: GGMLQuantizationType) -> None:
    """Native code trusts its arguments, so every one is checked here."""
    length = row_length(packed, qtype)
    if packed.ndim != 2 or x.ndim == 0 or x.shape[-1] != length or not length or not x.is_floating_point():
        raise ValueError(
            f"Cannot multiply {x.dtype} of shape {tuple(x.shape)} by packed weights of shape "
            f"{tuple(packed.shape)}, whose rows hold {length} weights."
        )
    if x.device != packed.device:
        raise ValueError(f"The input is on {x.device} but the weights are on {packed.device}.")


def _raise_on(status: int) -> None:
    if status:
        raise RuntimeError("The native kernel could not get its memory or its threads.")


def _multiply_by_slices(x: Tensor, packed: Tensor, qtype: int, out: Tensor) -> None:
    """torch's matmul over a slice of exactly expanded rows at a time, for float32 `x` `[tokens, length]`."""
    rows, length = packed.shape[0], x.shape[1]
    step = max(_SLICE // length, 1)
    scratch = x.new_empty(min(step, rows), length)
    for start in range(0, rows, step):
        weights = scratch[: rows - start]
        pointers = packed[start].data_ptr(), weights.data_ptr()
        _raise_on(_library().mllama_expand(qtype, *pointers, *weights.shape, torch.get_num_threads()))
        torch.mm(x, weights.T, out=out[:, start : start + step])


@torch.library.custom_op("mllama_gguf::linear", mutates_args=(), device_types="cpu")
def linear(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    """`x @ dequantize(packed).T`. For a few tokens and a block format, `x` is first rounded to 8 bits."""
    qtype = GGMLQuantizationType(qtype)
    _check(x, packed, qtype)
    if reason := why_unavailable(qtype):
        raise RuntimeError(f"The native kernels cannot run: {reason}.")

    wide, packed = x.float().contiguous(), packed.contiguous()
    *batch, length = x.shape
    tokens, rows = math.prod(batch), packed.shape[0]
    out = wide.new_empty(*batch, rows)
    if tokens > FEW_TOKENS:
        _multiply_by_slices(wide.view(tokens, length), packed, qtype, out.view(tokens, rows))
    else:
        pointers = packed.data_ptr(), wide.data_ptr(), out.data_ptr()
        _raise_on(_library().mllama_linear(qtype, *pointers, rows, length, tokens, torch.get_num_threads()))
    return out if wide is x else out.to(x.dtype)


@linear.register_fake
def _(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    _check(x, packed, GGMLQuantizationType(qtype))
    return x.new_empty(*x.shape[:-1], packed.shape[0])


def _save_weights(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.qtype = GGMLQuantizationType(inputs[2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad @ dequantize(ctx.saved_tensors[0], ctx.qtype, grad.dtype), None, None


linear.register_autograd(_backward, setup_context=_save_weights)
