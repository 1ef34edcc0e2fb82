"""The keywords that every loader takes, and the placing of a filled model by them."""

import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, Self, TypeVar, get_args

import torch
from torch import nn

from mllama_gguf.loaders import FileOptions, HubOptions
from mllama_gguf.packing.device_map import STRATEGIES, Partition, Place, Placement, dispatch, plan_if_too_large
from mllama_gguf.packing.devices import check_device, default_device, fastest_dtype, named_device
from mllama_gguf.packing.memory import SPREAD, warn_if_spilled, with_advice
from mllama_gguf.quant.layers import Kernels, Precision, check_kernels, check_precision, warn_of_slow_layers

Model = TypeVar("Model", bound=nn.Module)
VisionPrecision = Literal["auto", "full"]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# They choose among diffusers' own ways to read weights, or allow code that we never run.
_WITHOUT_EFFECT = {"low_cpu_mem_usage", "use_safetensors", "offload_state_dict", "trust_remote_code", "resume_download"}
_NOT_HONOURED = {
    "variant": "name the quantization in the source or in gguf_file=",
    "proxies": "set HTTPS_PROXY, which the Hub's client reads",
    "mirror": "set HF_ENDPOINT, which the Hub's client reads",
    **dict.fromkeys(["use_flashpack", "use_onnx", "from_flax", "dduf_file"], "the weights are in a GGUF file"),
    **dict.fromkeys(["config", "original_config", "config_revision"], "the file's own keys give the configuration"),
    **dict.fromkeys(["custom_pipeline", "custom_revision", "load_connected_pipeline"], "the class is the one you call"),
    "output_loading_info": "a missing or unexpected tensor is an error, so there is none",
    "parallel_config": "packed weights do not run in parallel across processes",
}


def check_vision_precision(precision: object) -> None:
    if precision not in get_args(VisionPrecision):
        raise ValueError(f"vision_precision must be 'auto' or 'full', got {precision!r}.")


def _without_idle(options: dict[str, Any]) -> dict[str, Any]:
    """Less diffusers' keywords that ask for nothing of a GGUF file. One that we cannot honour is an error."""
    for name, why in _NOT_HONOURED.items():
        if options.get(name):
            raise ValueError(f"{name}={options[name]!r:.80} cannot be honoured: {why}.")
    return {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT and name not in _NOT_HONOURED}


def _compute_dtype(config: Any) -> torch.dtype | None:
    """Of diffusers' `GGUFQuantizationConfig`, which asks for what we do anyway."""
    if config is None:
        return None
    if getattr(config, "quant_method", None) != "gguf" or getattr(config, "modules_to_not_convert", None):
        raise ValueError(
            f"quantization_config={type(config).__name__}(...) cannot be honoured: the weights stay as the file has "
            "them. Leave it out, or pass a plain GGUFQuantizationConfig."
        )
    return config.compute_dtype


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
    """For a model that has one layout and one device."""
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
    precision: Precision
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
        precision: Precision = "auto",
        vision_precision: VisionPrecision = "auto",
        torch_dtype: torch.dtype | str | None = None,
        quantization_config: Any = None,
        **of_files: Any,
    ) -> Self:
        files = FileOptions.parse(**_without_idle(of_files))
        check_kernels(kernels)
        check_precision(precision)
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
        asked = _compute_dtype(quantization_config)
        dtype = dtype or torch_dtype or asked or fastest_dtype(device)
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {_DTYPES}, got {dtype!r}.")
        return cls(device, dtype, kernels, precision, vision_precision, files, placement, is_default)

    @classmethod
    def takes(cls, keyword: str) -> bool:
        own = [
            *inspect.signature(cls.parse).parameters,
            *(each.name for each in (*fields(FileOptions), *fields(HubOptions))),
        ]
        return keyword in (*own, *_WITHOUT_EFFECT, *_NOT_HONOURED)

    @classmethod
    def of_component(cls, **options: Any) -> Self:
        """For a part of a diffusers pipeline, which like diffusers' own stays on the CPU unless told otherwise."""
        is_placed = any(options.get(name) is not None for name in ("device", "device_map", "max_memory"))
        return cls.parse(**options if is_placed else options | {"device": "cpu"})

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
        warn_if_spilled(self.device)
        return model
