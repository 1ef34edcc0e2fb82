"""Which devices the installed torch can run, and the fastest of them."""

import re
import shutil
import sys

import torch

from mllama_gguf.errors import warn_once

_OTHER_TORCH = "uninstall torch, and install a CUDA build for it as pytorch.org/get-started describes"


def named_device(name: str | int | torch.device) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise ValueError(
            f"device must be one of this machine's, such as 'cpu', 'cuda' or 'cuda:1', got {name!r:.80}. "
            "To spread a model over several, pass device_map='auto' (--device-map auto)."
        ) from None


def default_device() -> torch.device:
    """A CUDA GPU, or else the CPU, whose kernels read a fortieth of what plain operators move on any other device."""
    if not (gpus := usable_gpus()):
        return torch.device("cpu")
    if len(gpus) == torch.cuda.device_count():
        return torch.device("cuda")
    return torch.device("cuda", gpus[0])


def usable_gpus() -> list[int]:
    """The CUDA GPUs that torch can run. It warns once of any that must be passed over."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != "cuda":
        # PyPI's torch for Windows has no CUDA. On Linux such a build is a choice.
        if sys.platform == "win32" and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
            warn_once(
                f"This machine has an NVIDIA GPU, but torch {torch.__version__} is built for the CPU only. To use the "
                f"GPU, {_OTHER_TORCH}; then run `pip install triton-windows`. device='cpu' (--device cpu) "
                "hides this."
            )
        return []
    reasons = {index: _why_unusable(index) for index in range(torch.cuda.device_count())}
    for reason in filter(None, reasons.values()):
        warn_once(f"mllama_gguf is not using a GPU: {reason}")
    return [index for index, reason in reasons.items() if reason is None]


def check_device(device: torch.device) -> None:
    if device.type != "cuda":
        return
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        advice = "" if torch.backends.cuda.is_built() else f" It is built for the CPU only: for a GPU, {_OTHER_TORCH}."
        raise ValueError(f"There is no device {device}: torch sees {count} CUDA GPUs.{advice}")
    if reason := _why_unusable(device.index):
        raise ValueError(reason)


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32


def _why_unusable(index: int | None) -> str | None:
    """torch lists a GPU that it has no code for, and fails only at the first kernel."""
    built = torch.cuda.get_arch_list()
    if torch.version.hip or not built:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    if any(_runs_on(architecture, major, minor) for architecture in built):
        return None
    return (
        f"torch {torch.__version__} cannot run cuda:{index or 0}, which is sm_{major}{minor}. It is built for "
        f"{', '.join(built)}. To use that GPU, {_OTHER_TORCH}."
    )


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """Machine code (sm_) runs on later GPUs of its generation, and PTX (compute_) on any later one."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)):
        return False
    kind, built, suffix = match[1], (int(match[2]), int(match[3])), match[4]
    if suffix == "a":  # For that very GPU.
        return built == (major, minor)
    return built <= (major, minor) and (built[0] == major or (kind == "compute" and not suffix))
