"""Where the Triton kernels can run, as far as can be told without running one."""

import functools
import importlib
import importlib.util
import sys

import torch
from gguf import GGMLQuantizationType

from mllama_gguf.errors import cause_of, warn_once
from mllama_gguf.quant.ggml_types import QuantType, quant_type

_NAMES = "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
TYPES = frozenset(GGMLQuantizationType[name] for name in _NAMES.split())
LENGTH_STEP = 16  # It must divide the rows of a fused matmul.
DEVICE_TYPES = ("cuda",)
AMPERE = 8, 0  # The first with bfloat16, and the first whose tensor cores Triton uses.


def is_gpu(device: torch.device) -> bool:
    """Every choice of the GPU's path asks this, so that tests can send the CPU down it."""
    return device.type in DEVICE_TYPES


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else AMPERE


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def has_tensor_cores(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype.itemsize == 2 and capability(device) >= AMPERE


@torch.compiler.assume_constant_result
def most_tokens(dtype: torch.dtype, device: torch.device) -> int:
    """For a fused matmul. It passes over the matrix once for every 8 tokens, or without tensor cores for each one.

    An expansion moves about as many bytes as 8 passes.
    """
    return 64 if has_tensor_cores(dtype, device) else 16


@torch.compiler.assume_constant_result
def attention_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """One that a fused kernel of torch's takes. Any other builds every score, which for an image is gigabytes."""
    if dtype != torch.bfloat16 or capability(device) >= AMPERE:
        return dtype
    warn_once(
        "This GPU has no bfloat16 arithmetic, so mllama_gguf attends in float32, and torch's matmuls use no tensor "
        "cores. dtype=torch.float16 is several times faster."
    )
    return torch.float32


@functools.cache
def _why_no_driver() -> str | None:
    """Triton builds its own binding to the GPU's driver when it first runs."""
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # A compiler can fail in any way.
        return (
            "Triton cannot start. It needs a C compiler and Python.h, which on Debian are in the packages gcc and "
            f"python{sys.version_info.major}.{sys.version_info.minor}-dev ({cause_of(error):.200})"
        )
    return None


def why_unavailable(qtype: QuantType, device: torch.device) -> str | None:
    if not is_gpu(device):
        return f"there are none for {device.type}"
    if importlib.util.find_spec("triton") is None:
        return f"Triton is not installed (pip install {'triton-windows' if sys.platform == 'win32' else 'triton'})"
    if qtype not in TYPES:
        return f"there are none for {qtype.name}"
    return _why_no_driver() if device.type == "cuda" else None


def warn_if_unavailable(qtype: QuantType, device: torch.device) -> bool:
    """Returns whether they are."""
    if (reason := why_unavailable(qtype, device)) and device.type != "meta":
        warn_once(
            f"mllama_gguf is using plain PyTorch operators, far slower than its GPU kernels: {reason}. "
            "The CPU kernels may decode faster: load with device='cpu' (--device cpu)."
        )
    return reason is not None


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device, qtype: int = GGMLQuantizationType.F16.value) -> bool:
    """If so, their operators are registered. If not, it warns once. Dynamo runs this while it traces."""
    return _has_kernels(device, qtype)


@functools.cache
def _has_kernels(device: torch.device, qtype: int) -> bool:
    if warn_if_unavailable(quant_type(qtype), device):
        return False
    importlib.import_module(f"{__package__}.decoder_operators")
    return True
