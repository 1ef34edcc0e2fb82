"""The keywords of `from_single_file`."""

import os
from dataclasses import dataclass
from typing import Literal, Self

import torch

from mllama_gguf.errors import warn_once
from mllama_gguf.loaders import FileOptions, HubOptions, SourceLike
from mllama_gguf.quant.layers import Kernels, check_kernels

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    files: FileOptions

    @classmethod
    def parse(
        cls,
        *,
        dtype: torch.dtype | None = None,
        device: str | int | torch.device | None = None,
        kernels: Kernels = "auto",
        projector: SourceLike | Literal[False] | None = None,
        layout: str | None = None,
        disable_mmap: bool = False,
        torch_dtype: torch.dtype | None = None,
        # As in diffusers, the rest concern downloads and have no effect on a local file.
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        force_download: bool = False,
        **unknown: object,
    ) -> Self:
        if unknown:
            raise TypeError(f"Loading a GGUF model got an unexpected keyword argument {next(iter(unknown))!r}")
        check_kernels(kernels)
        if dtype and torch_dtype and dtype != torch_dtype:
            raise ValueError(f"dtype={dtype} and torch_dtype={torch_dtype} disagree. Pass one of them.")
        if device is None:
            device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        device = torch.device(device)
        dtype = dtype or torch_dtype or _fastest_dtype(device)
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {_DTYPES}, got {dtype!r}.")
        if kernels == "auto" and device.type != "cpu":
            warn_once(f"mllama_gguf has no fast kernels for {device.type}, and is using plain PyTorch operators.")
        hub = HubOptions(revision, token, cache_dir, local_files_only, force_download)
        return cls(device, dtype, kernels, FileOptions(projector, layout, disable_mmap, hub))


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """Never float16, which the model's activations can overflow."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32
