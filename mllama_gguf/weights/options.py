"""The keywords of `from_single_file`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import nn

from mllama_gguf.errors import warn_once
from mllama_gguf.loaders import FileOptions
from mllama_gguf.model.low_precision import VisionPrecision, allow_low_precision, check_vision_precision
from mllama_gguf.quant.layers import Kernels, check_kernels, warn_of_slow_layers
from mllama_gguf.weights.devices import check_device, default_device, fastest_dtype
from mllama_gguf.weights.memory import RESERVED_TOKENS, SPREAD, free_bytes, reserve_for, with_advice
from mllama_gguf.weights.placement import Place, Placement, dispatch, offloaded_parts

Model = TypeVar("Model", bound=nn.Module)

MAX_LENGTH = 8192  # The default.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class UnknownDeviceError(ValueError, RuntimeError):
    """torch's own error for it is a `RuntimeError`, which programs may catch."""


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    vision_precision: VisionPrecision
    files: FileOptions
    placement: Placement | None
    may_spread: bool  # Whether the device is only the default, so that a model too large for it may be spread.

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
        may_spread = placement is None and device is None
        if placement:
            if device is not None:
                raise ValueError(f"Give device or {'max_memory' if device_map is None else 'device_map'}, not both.")
            device = placement.main_device
        elif device is None:
            device = default_device()
        try:
            device = torch.device(device)
        except RuntimeError as error:
            raise UnknownDeviceError(
                f"device must be such as 'cpu', 'cuda' or 'cuda:1', got {device!r}: {error}"
            ) from None
        check_device(device)
        dtype = dtype or torch_dtype or fastest_dtype(device)
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {_DTYPES}, got {dtype!r}.")
        return cls(device, dtype, kernels, vision_precision, files, placement, may_spread)

    def place(self, model: Model, max_length: int = MAX_LENGTH) -> Model:
        """Give a model on the CPU its precision and its devices, with room for `max_length` tokens in its cache."""
        if self.kernels == "auto":
            warn_of_slow_layers(model, self.device)
            if self.vision_precision == "auto":
                allow_low_precision(model)
        model.to(self.dtype)
        reserve = reserve_for(model, self.dtype, max_length)
        plan = self.placement.plan(model, reserve) if self.placement else self._spread(model, reserve, max_length)
        advice = f"The weights do not fit on {self.device}. Use a smaller quantization, or "
        advice += "lower max_memory (--max-memory)." if plan else f"{SPREAD}."
        move = partial(dispatch, model, plan) if plan else partial(model.to, self.device)
        with_advice(move, advice, free=partial(model.to_empty, device="meta"))
        return model

    def _spread(self, model: Any, reserve: int, max_length: int) -> dict[str, Place] | None:
        """The plan of `device_map="auto"` if the default GPU is too small, with a warning."""
        if not self.may_spread or self.device.type != "cuda":
            return None
        weights, free = sum(weight.nbytes for weight in model.parameters()), free_bytes(self.device)
        if weights + reserve <= free:
            return None
        plan = Placement.of_free_memory("auto").plan(model, reserve)
        away = offloaded_parts(plan)
        message = (
            f"{self.device} has {free / 1e9:.1f} GB free, too little for {weights / 1e9:.1f} GB of weights and "
            f"{reserve / 1e9:.1f} GB to run them, so mllama_gguf places them as device_map='auto' does."
        )
        if decoder := [part for part in away if part not in ("v", "mm")]:
            size = sum(weight.nbytes for part in decoder for weight in model.get_submodule(part).parameters())
            fitting = (
                (min(max_length, RESERVED_TOKENS) - size // model.text_config.token_bytes(self.dtype) - 1) // 256 * 256
            )
            shorter = f" or max_length={fitting} (--max-length)" if fitting > 0 else ""
            message += f" {size / 1e9:.1f} GB of them are copied to the GPU for every token, which is slow."
            message += f" A smaller quantization{shorter} would avoid that."
        elif away:
            message += " The vision tower is copied to the GPU for each image, and decoding is as fast as ever."
        warn_once(message)
        return plan
