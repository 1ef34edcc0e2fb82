"""Keeps the bits that a 16-bit compute type rounds off a model's float weights, so that a save can write them.

Only a weight that needs one gets a copy. It is on the CPU, and off the file's map, which a model on a GPU lets go.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from gguf import GGMLQuantizationType
from torch import Tensor, nn

from mllama_gguf.loaders import StoredTensor


def is_rounded(values: Tensor, dtype: torch.dtype) -> bool:
    return values.dtype != dtype and not torch.equal(values.to(dtype).to(values.dtype), values)


def copied(tensor: StoredTensor) -> StoredTensor:
    """In a form that can be pickled, and that deep copies of a model share."""
    return replace(tensor, read=tensor.read().clone().flatten)


def keep(owner: nn.Module, sources: Mapping[str, StoredTensor]) -> None:
    """By the names of the module's own tensors. They go on the module, whose path peft and other wrappers change."""
    if sources:
        vars(owner)["unrounded"] = {**_kept(owner), **sources}


def keep_before_cast(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            has_values = tensor.is_floating_point() and not tensor.is_meta
            if has_values and name not in _kept(module) and is_rounded(tensor.detach(), dtype):
                data = tensor.detach().to("cpu", torch.float32, copy=True).flatten().view(torch.uint8)
                keep(module, {name: StoredTensor(data.flatten, GGMLQuantizationType.F32, tuple(tensor.shape))})


def unrounded(owner: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """`tensor` in float32 on the CPU, with the file's bits wherever casts are all that changed it."""
    values, source = tensor.to("cpu", torch.float32), _kept(owner).get(name)
    if source is None or source.shape != values.shape:
        return values
    exact = source.floats()
    for earlier in torch.bfloat16, torch.float16:  # It may have been cast twice, as to 16 bits and back.
        if torch.equal(exact.to(earlier).to(tensor.dtype).float(), values):
            return exact
    return torch.where(exact.to(tensor.dtype).float() == values, exact, values)


def _kept(owner: nn.Module) -> Mapping[str, StoredTensor]:
    return vars(owner).get("unrounded", {})
