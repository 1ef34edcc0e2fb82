"""A packed layer's matmul and its expansion, as operators that compile with no graph break and that graphs capture.

Neither has a gradient. A kernel trusts its arguments, so they are checked here.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from mllama_gguf.quant.formats import row_length
from mllama_gguf.quant.ggml_types import quant_type
from mllama_gguf.quant.gpu import int8, int8_launches, support
from mllama_gguf.quant.gpu.expansion import ByExpansion, Expansion
from mllama_gguf.quant.gpu.fused import Product
from mllama_gguf.quant.gpu.runtime import Linear, Matmul, aligned, operator
from mllama_gguf.quant.int8 import entry_tokens
from mllama_gguf.quant.quantizing import FLOATS

_MOST_PLANS = 4096  # Each length of a prompt adds a few.
plans: dict[Hashable, Linear] = {}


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


def _new_expansion(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(_shape(packed, qtype), dtype=dtype)


@operator(_new_expansion)
def expand(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    """`dequantize(packed, qtype, dtype)`, in one pass."""
    shape, stored = _shape(packed, qtype), FLOATS.get(quant_type(qtype))
    out = Expansion(*shape, qtype, dtype, packed.device)(aligned(packed))
    return out.clone() if stored == dtype else out  # An operator's result shares no memory.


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
    if x.requires_grad and torch.is_grad_enabled():  # A layer goes through `backward.py`, but its export does not.
        raise RuntimeError("An exported packed layer has no gradient on a GPU. Run it under torch.no_grad().")
    of_bias = None if bias is None else (bias.shape, bias.device)
    key = x.shape, x.dtype, x.device, packed.shape, packed.dtype, packed.device, qtype, of_bias, int8_tokens
    if (plan := plans.get(key)) is None:  # Checking and choosing take longer than a small layer's kernels.
        _new_result(x, packed, qtype, bias, int8_tokens)
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plan = plans[key] = _plan(Matmul.of(x, packed, qtype), bias is not None, 0 < int8_tokens <= entry_tokens(x))
    if bias is not None:
        bias = aligned(bias if bias.dtype == x.dtype else bias.to(x.dtype))
    return plan(aligned(x), aligned(packed), bias)


def _plan(sizes: Matmul, biased: bool, may_round: bool) -> Linear:
    fits = sizes.tokens > 0 and sizes.length % support.LENGTH_STEP == 0  # Only floats can have other rows.
    if fits and sizes.tokens <= support.most_tokens(sizes.dtype, sizes.device) and not sizes.is_dense:
        return Product(sizes, sizes.dtype, 0 if biased else None)
    expanding = ByExpansion(sizes)
    return int8.InInt8(sizes, biased, expanding) if fits and may_round and int8_launches.takes(sizes) else expanding
