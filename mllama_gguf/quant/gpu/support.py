"""Where the Triton kernels can run, as far as can be told without running one."""

import importlib.util
import sys

import torch
from gguf import GGMLQuantizationType

from mllama_gguf.errors import warn_once
from mllama_gguf.quant.ggml_types import QuantType

_NAMES = "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
TYPES = frozenset(GGMLQuantizationType[name] for name in _NAMES.split())
LENGTH_STEP = 16  # It must divide the rows of a fused matmul.
DEVICE_TYPES = ("cuda",)


def is_gpu(device: torch.device) -> bool:
    """Every choice of the GPU's path asks this, so that tests can send the CPU down it."""
    return device.type in DEVICE_TYPES


def why_unavailable(qtype: QuantType, device: torch.device) -> str | None:
    if not is_gpu(device):
        return f"there are none for {device.type}"
    if importlib.util.find_spec("triton") is None:
        return f"Triton is not installed (pip install {'triton-windows' if sys.platform == 'win32' else 'triton'})"
    return None if qtype in TYPES else f"there are none for {qtype.name}"


def warn_if_unavailable(qtype: QuantType, device: torch.device) -> bool:
    """Returns whether they are."""
    if (reason := why_unavailable(qtype, device)) and device.type != "meta":
        warn_once(
            f"mllama_gguf is using plain PyTorch operators, far slower than its GPU kernels: {reason}. "
            "The CPU kernels may decode faster: load with device='cpu' (--device cpu)."
        )
    return reason is not None
