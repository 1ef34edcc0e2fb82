"""The keywords that every loader takes, and the placing of a filled model by them."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, TypeVar, get_args

import torch
from torch import nn

from mllama_gguf.loaders import FileOptions
from mllama_gguf.packing.device_map import STRATEGIES, Partition, Place, Placement, dispatch, plan_if_too_large
from mllama_gguf.packing.devices import check_device, default_device, fastest_dtype, named_device
from mllama_gguf.packing.memory import SPREAD, with_advice
from mllama_gguf.quant.layers import Kernels, check_kernels, warn_of_slow_layers

Model = TypeVar("Model", bound=nn.Module)
VisionPrecision = Literal["auto", "full"]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_vision_precision(precision: object) -> None:
    if precision not in get_args(VisionPrecision):
        raise ValueError(f"vision_precision must be 'auto' or 'full', got {precision!r}.")


def _named_dtype(dtype: torch.dtype | str | None) -> Any:
    """transformers also takes a type's name, and "auto"."""
    named = {str(each).removeprefix("torch."): each for each in _DTYPES} | {"auto": None}
    return named.get(dtype, dtype) if isinstance(dtype, str) else dtype


def refuse_keywords(options: Mapping[str, Any], kind: str, *names: str) -> None:
    """Unless they ask for nothing. `kind` names the model in the error."""
    harmless = {"vision_precision": "auto", "projector": False}
    for name in names:
        if options.get(name) not in (None, harmless.get(name)):
            raise ValueError(f"{name}= does not apply to a {kind}. Leave it out.")


def refuse_options(options: Mapping[str, Any], kind: str, *, takes_projector: bool = False) -> None:
    """For a model that has one layout, no int8 tower and one device."""
    refuse_keywords(options, kind, "layout", "vision_precision", *["projector"] * (not takes_projector))
    wanted = options.get("device_map")
    places = wanted if isinstance(wanted, Mapping) else {"": wanted}
    spreads = list(places) != [""] or places[""] in (*STRATEGIES, "disk")
    if spreads or options.get("max_memory") is not None:
        raise ValueError(
            f"{'device_map' if spreads else 'max_memory'}= cannot spread a {kind} over devices. "
            "Name one device, or load it with device='cpu' and offload it."
        )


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
        dtype: torch.dtype | str | None = None,
        device: str | int | torch.device | None = None,
        device_map: str | int | torch.device | Mapping[str, Place | torch.device] | None = None,
        max_memory: Mapping[Place, int | str] | None = None,
        offload_folder: str | os.PathLike[str] | None = None,  # Never needed: what is offloaded stays in its file.
        kernels: Kernels = "auto",
        vision_precision: VisionPrecision = "auto",
        torch_dtype: torch.dtype | str | None = None,
        **of_files: Any,
    ) -> Self:
        files = FileOptions.parse(**of_files)
        check_kernels(kernels)
        check_vision_precision(vision_precision)
        dtype, torch_dtype = _named_dtype(dtype), _named_dtype(torch_dtype)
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

    def place(
        self, model: Model, partition: Partition | None = None, *, blocks: Collection[str] = (), spread: bool = False
    ) -> Model:
        """Move a filled model from the CPU to its device, or to those of the device map.

        A map needs the model's `partition`, or the class names of its `blocks`. With `spread`, a model that is too
        large for the default GPU is placed as by `device_map="auto"`.
        """
        if self.kernels == "auto":
            warn_of_slow_layers(model, self.device)
        plan, remedy = None, f"{SPREAD}." if partition or blocks else "load it with device='cpu' and offload it."
        if partition and self.placement:
            plan = self.placement.plan(model, partition)
        elif blocks and self.placement:
            plan = self.placement.plan_blocks(model, blocks)
        elif partition and spread and self.is_default_device and self.device.type == "cuda":
            plan = plan_if_too_large(model, partition, self.device)
            vars(model)["is_spread_by_default"] = plan is not None
        advice = f"The weights do not fit on {self.device}. Use a smaller quantization, or "
        advice += "lower max_memory (--max-memory)." if plan else remedy
        move = partial(dispatch, model, plan) if plan else partial(model.to, self.device)
        with_advice(move, advice, free=partial(model.to_empty, device="meta"))
        return model
