"""The keywords of `from_single_file`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import nn

from mllama_gguf.loaders import FileOptions
from mllama_gguf.mllama.backends.int8 import VisionPrecision, allow_low_precision, check_vision_precision
from mllama_gguf.packing import spreading
from mllama_gguf.packing.device_map import STRATEGIES, Place, Placement, dispatch
from mllama_gguf.packing.devices import check_device, default_device, fastest_dtype, named_device
from mllama_gguf.packing.memory import SPREAD, with_advice
from mllama_gguf.quant.layers import Kernels, check_kernels, warn_of_slow_layers

Model = TypeVar("Model", bound=nn.Module)

MAX_LENGTH = 8192  # The default.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# What diffusers passes for its own way of reading weights.
_WITHOUT_EFFECT = "low_cpu_mem_usage", "use_safetensors", "use_flashpack", "offload_state_dict"


def component_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that apply, of those that a diffusers pipeline gives a component. Unused ones come as None."""
    # Beside a device, `max_memory` is the pipeline's, from which it chose that device.
    unused = _WITHOUT_EFFECT if options.get("device_map") in STRATEGIES else (*_WITHOUT_EFFECT, "max_memory")
    return {name: value for name, value in options.items() if value is not None and name not in unused}


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    vision_precision: VisionPrecision
    files: FileOptions
    placement: Placement | None
    is_default_device: bool

    @classmethod
    def parse(
        cls,
        *,
        dtype: torch.dtype | None = None,
        device: str | int | torch.device | None = None,
        device_map: str | int | torch.device | Mapping[str, Place | torch.device] | None = None,
        max_memory: Mapping[Place, int | str] | None = None,
        offload_folder: str | os.PathLike[str] | None = None,  # Never needed: what is offloaded stays in its file.
        kernels: Kernels = "auto",
        vision_precision: VisionPrecision = "auto",
        torch_dtype: torch.dtype | None = None,
        **of_files: Any,
    ) -> Self:
        files = FileOptions.parse(**of_files)
        check_kernels(kernels)
        check_vision_precision(vision_precision)
        if dtype and torch_dtype and dtype != torch_dtype:
            raise ValueError(f"dtype={dtype} and torch_dtype={torch_dtype} disagree. Pass one of them.")
        placement = Placement.parse(device_map, max_memory)
        is_default = placement is None and device is None
        if placement:
            if device is not None:
                raise ValueError(f"Give device or {'max_memory' if device_map is None else 'device_map'}, not both.")
            device = placement.main_device
        elif device is None:
            device = default_device()
        check_device(device := named_device(device))
        dtype = dtype or torch_dtype or fastest_dtype(device)
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {_DTYPES}, got {dtype!r}.")
        return cls(device, dtype, kernels, vision_precision, files, placement, is_default)

    def place(self, model: Model, max_length: int = MAX_LENGTH, *, spread: bool = False) -> Model:
        """Give a model on the CPU its precision and its devices, with room for `max_length` tokens in its cache.

        With `spread`, a model that is too large for the default GPU is placed as by `device_map="auto"`.
        """
        if self.kernels == "auto":
            warn_of_slow_layers(model, self.device)
            if self.vision_precision == "auto":
                allow_low_precision(model)
        model.to(self.dtype)
        if spread and self.is_default_device and self.device.type == "cuda":
            plan = spreading.plan_if_too_large(model, self.device, self.dtype, max_length)
        else:
            plan = self.placement.plan(model, self.dtype, max_length) if self.placement else None
        advice = f"The weights do not fit on {self.device}. Use a smaller quantization, or "
        advice += "lower max_memory (--max-memory)." if plan else f"{SPREAD}."
        move = partial(dispatch, model, plan) if plan else partial(model.to, self.device)
        with_advice(move, advice, free=partial(model.to_empty, device="meta"))
        return model
