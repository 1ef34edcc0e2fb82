"""Puts a file's tensors into a model of diffusers or transformers, with our layers for its matrices, and saves them."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType
from torch import Tensor, nn

from mllama_gguf.diffusion.layers import AdoptedLinear
from mllama_gguf.errors import warn_once
from mllama_gguf.loaders import StoredTensor
from mllama_gguf.packing.device_map import STRATEGIES
from mllama_gguf.packing.memory import with_advice
from mllama_gguf.packing.offload import has_weights_away
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.packing.save import Origin, SaveOptions, save_tensors
from mllama_gguf.packing.state_dict import described_tensors
from mllama_gguf.quant.layers import Kernels, QuantEmbedding, warn_of_slow_layers

_LARGE = 1 << 28  # Bytes of expanded matrices that are worth a warning.


def check_options(options: Mapping[str, Any], kind: str) -> None:
    """Refuse the loading keywords that only our own model can follow."""
    for name, harmless in {"projector": False, "layout": None, "vision_precision": "auto"}.items():
        if options.get(name) not in (None, harmless):
            raise ValueError(f"{name}= does not apply to a {kind}. Leave it out.")
    wanted = options.get("device_map")
    places = wanted if isinstance(wanted, Mapping) else {"": wanted}
    spreads = list(places) != [""] or places[""] in (*STRATEGIES, "disk")
    if spreads or options.get("max_memory") is not None:
        raise ValueError(
            f"{'device_map' if spreads else 'max_memory'}= cannot spread a {kind} over devices. "
            "Name one device, or load it with device='cpu' and use the pipeline's offloading."
        )


def slots(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that a file must hold. A tied parameter is listed once, under its first name."""
    named: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        named.setdefault(tensor, name)
    return {name: tensor for tensor, name in named.items()}


def misfits(model: nn.Module, tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, str]]:
    """The name and the fault of each tensor that is missing, surplus or of another shape. Sizes of 1 do not count."""
    wanted = slots(model)
    for name, slot in wanted.items():
        if name not in tensors:
            yield name, "is missing"
        elif [size for size in tensors[name].shape if size != 1] != [size for size in slot.shape if size != 1]:
            yield name, f"has the shape {tensors[name].shape}, but the configuration implies {tuple(slot.shape)}"
    for name in sorted(tensors.keys() - wanted.keys()):
        yield name, "has no place in the model"


def fill(
    model: nn.Module,
    tensors: Mapping[str, StoredTensor],
    kernels: Kernels,
    dtype_of: Callable[[str], torch.dtype],
    is_dense: Callable[[str], bool] = lambda _: False,
) -> None:
    """Give a model whose parameters are on the meta device its `tensors`, which have no `misfits`.

    Each `nn.Linear` and `nn.Embedding` becomes our layer on the file's map, unless it is stored in F32, is of a
    subclass, or `is_dense(path)`. Everything else is expanded to `dtype_of(name)`.
    """
    stored = {slot: replace(tensors[name], shape=tuple(slot.shape)) for name, slot in slots(model).items()}
    loaded: dict[Tensor, Tensor] = {}
    expanded = 0

    def floats(name: str, slot: Tensor) -> Tensor:
        if slot not in loaded:
            values = stored[slot].floats().to(dtype_of(name) if slot.is_floating_point() else slot.dtype)
            loaded[slot] = nn.Parameter(values, requires_grad=False) if isinstance(slot, nn.Parameter) else values
        return loaded[slot]

    for path, module in list(model.named_modules(remove_duplicate=False)):
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        own = {name: slot for name, slot in own.items() if slot in stored}
        if type(module) in (nn.Linear, nn.Embedding) and "weight" in own and not is_dense(path):
            weight, dtype = stored[own["weight"]], dtype_of(f"{path}.weight")
            if not weight.has_whole_rows:
                expanded += math.prod(weight.shape) * dtype.itemsize
            elif weight.qtype != GGMLQuantizationType.F32:
                bias = floats(f"{path}.bias", own["bias"]) if "bias" in own else None
                layer: nn.Module
                if isinstance(module, nn.Linear):
                    layer = AdoptedLinear(weight.packed(), weight.qtype, bias, kernels, dtype)
                else:
                    layer = QuantEmbedding(weight.packed(), weight.qtype).to(dtype)
                    layer.kernels = kernels
                layer.weight = loaded.setdefault(own["weight"], layer.weight)
                model.set_submodule(path, layer)
                continue
        for name, slot in own.items():
            setattr(module, name, floats(f"{path}.{name}".lstrip("."), slot))
    if expanded > _LARGE:
        warn_once(f"The file's blocks cross the rows of some matrices, which are expanded to {expanded / 1e9:.1f} GB.")
    model.eval()


def move(model: nn.Module, options: LoadOptions) -> None:
    """Put a filled model on its device."""
    if options.kernels == "auto":
        warn_of_slow_layers(model, options.device)
    advice = f"The weights do not fit on {options.device}. Use a smaller quantization, or load with device='cpu' "
    advice += "and use the pipeline's offloading."
    with_advice(partial(model.to, options.device), advice, free=partial(model.to_empty, device="meta"))


def save(
    model: nn.Module,
    keys: Mapping[str, Any],
    directory: str | os.PathLike[str],
    options: Mapping[str, Any],
    check: Callable[[Path], object],
    texts: Mapping[str, str] | None = None,
) -> None:
    """Write the tensors under the model's own names, still packed, as one saved GGUF with these `keys`.

    `options` are those of `save_pretrained`, and `texts` other files by their names. Nothing is kept if `check`
    raises for the written file.
    """
    if has_weights_away(model):
        raise ValueError("Cannot save a model whose weights are offloaded. Load it with device='cpu', and save that.")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("Cannot save a model that has an adapter. Unload it first, and save the adapter by itself.")
    parameters = described_tensors(model, str)
    tensors = {
        name: parameters.get(name) or StoredTensor.computed(partial(slot.to, "cpu", torch.float32), tuple(slot.shape))
        for name, slot in slots(model).items()
    }
    tensors = {name: replace(each, shape=each.shape or (1,)) for name, each in tensors.items()}
    save_tensors(tensors, Origin(keys, None), directory, SaveOptions.parse(options), texts=texts, check=check)
