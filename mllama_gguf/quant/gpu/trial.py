"""Tries each kernel against the plain operators before it is first used."""

import functools
import importlib
import importlib.util
import sys
from typing import Literal

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from mllama_gguf.errors import warn_once
from mllama_gguf.internals import outside_tracing
from mllama_gguf.quant.formats import dequantize

Operator = Literal["product", "expand"]

TYPES = frozenset(GGMLQuantizationType[name] for name in ("F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"))
DEVICE_TYPES = ("cuda",)
_ROWS, _LENGTH = 19, 1280  # No tile divides either.


def why_unavailable(qtype: GGMLQuantizationType, device: torch.device) -> str | None:
    """What can be told without running a kernel."""
    if device.type not in DEVICE_TYPES:
        return f"there are none for {device.type}"
    if importlib.util.find_spec("triton") is None:
        return f"Triton is not installed (pip install {'triton-windows' if sys.platform == 'win32' else 'triton'})"
    return None if qtype in TYPES else f"there are none for {qtype.name}"


def warn_if_unavailable(qtype: GGMLQuantizationType, device: torch.device) -> bool:
    """Returns whether they are."""
    if (reason := why_unavailable(qtype, device)) and device.type != "meta":
        warn_once(
            f"mllama_gguf is using plain PyTorch operators, far slower than its GPU kernels: {reason}. "
            "The CPU kernels may decode faster: load with device='cpu' (--device-map cpu)."
        )
    return reason is not None


@torch.compiler.assume_constant_result
def works(operator: Operator, qtype: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether to use the operator, with one warning if not. Dynamo runs this while it traces, on real tensors."""
    return _verdict(operator, GGMLQuantizationType(qtype), dtype, device)


@functools.cache
def _verdict(operator: Operator, qtype: GGMLQuantizationType, dtype: torch.dtype, device: torch.device) -> bool:
    if warn_if_unavailable(qtype, device):
        return False
    try:
        with outside_tracing(), torch.no_grad(), torch.device("cpu"):
            importlib.import_module(f"{__package__}.operators")
            _try(operator, qtype, dtype, device)
    except torch.OutOfMemoryError:
        raise  # It says nothing about the kernel.
    except Exception as error:  # A compiler can fail in any way.
        cause = (str(error).strip().splitlines() or [repr(error)])[-1]
        warn_once(
            f"mllama_gguf's Triton {operator} for {qtype.name} in {dtype} fails, so a slower way is used: {cause}"
        )
        return False
    return True


def _try(operator: Operator, qtype: GGMLQuantizationType, dtype: torch.dtype, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    packed = _random_matrix(qtype, generator)
    weights, packed = dequantize(packed, qtype), packed.to(device)
    if operator == "expand":
        _compare(torch.ops.mllama_gguf.triton_expand(packed, qtype.value, dtype), weights)
        return
    for tokens in 1, 3:  # Each has a kernel of its own.
        x = torch.randn(tokens, _LENGTH, generator=generator, dtype=torch.float32).to(dtype)
        _compare(
            torch.ops.mllama_gguf.triton_product(x.to(device), packed, qtype.value), x.double() @ weights.double().T
        )


def _random_matrix(qtype: GGMLQuantizationType, generator: torch.Generator) -> Tensor:
    """Of random blocks, those whose weights have a usual size."""
    weights, size = GGML_QUANT_SIZES[qtype]
    count = _ROWS * _LENGTH // weights
    blocks = torch.randint(256, (64 * count, size), generator=generator, dtype=torch.uint8)
    peaks = dequantize(blocks, qtype).abs().amax(-1)
    return blocks[(peaks > 1) & (peaks < 64)][:count].view(_ROWS, -1)


def _compare(got: Tensor, want: Tensor) -> None:
    error = float((got.cpu().double() - want).norm() / want.norm())
    if not error < max(2 * torch.finfo(got.dtype).eps, 1e-5):
        raise ArithmeticError(f"it differs from the plain operators by {error:.1e}.")
