"""What every report has: what ran, on which machine, and in how much memory."""

import platform
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from mllama_gguf._version import VERSION
from mllama_gguf.packing.offload import execution_device
from mllama_gguf.quant import QuantLinear, gpu, library

REPORT_VERSION = 1

Report = dict[str, Any]
Row = tuple[str, str]  # A label, and its figures.


def _kernels(model: nn.Module, device: torch.device) -> str:
    layers = [layer for layer in model.modules() if isinstance(layer, QuantLinear) and layer.kernels == "auto"]
    if device.type == "cpu":
        return library.instruction_set() if any(layer.native for layer in layers) else "torch"
    return "torch" if all(gpu.why_unavailable(layer.qtype, device) for layer in layers) else "triton"


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return (device.type == "cpu" and torch.cpu.get_capabilities().get("cpu_name")) or device.type


def _triton_version() -> str:
    import triton

    return triton.__version__


def model_setting(model: nn.Module, dtype: torch.dtype) -> Report:
    kernels = _kernels(model, device := execution_device(model))
    return {
        "mllama_gguf": VERSION,
        "torch": torch.__version__,
        "triton": _triton_version() if kernels == "triton" else None,
        "machine": platform.machine(),
        "device": str(device),
        "device_name": _device_name(device),
        "dtype": str(dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "kernels": kernels,
    }


def peak_memory() -> int | None:
    """The most bytes that this process has had resident, the parts of the file that it read included."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def reset_peak_gpu_memory() -> None:
    """Call it after warming up, since tuning a kernel takes memory that running it does not."""
    torch.cuda.empty_cache()
    for index in _gpus():
        torch.cuda.reset_peak_memory_stats(index)


def peak_gpu_memory() -> int | None:
    """The most bytes that torch's allocator has held, added up over the GPUs. None if it has used none."""
    return sum(map(torch.cuda.max_memory_reserved, _gpus())) or None


def table(report: Report, figures: Iterable[Row]) -> str:
    """`figures`, between the setting and the peak memory."""
    packages = [name for name in ("mllama_gguf", "torch", "triton", "diffusers") if report.get(name)]
    how = "{kernels} kernels on {device} ({machine}), {threads} threads, {dtype}".format_map(report)
    peaks = {"Peak GPU memory": report["peak_gpu_memory"], "Peak memory": report["peak_memory"]}
    rows = [
        ("Versions", ", ".join(f"{name.replace('_', '-')} {report[name]}" for name in packages)),
        ("Device", report["device_name"]),
        ("Running", ", ".join([how, *filter(report.get, ("compiled", "speculative"))])),
        *figures,
        *((label, f"{peak / 1e9:.2f} GB") for label, peak in peaks.items() if peak),
    ]
    return "\n".join(f"{label:21}{value}" for label, value in rows)
