"""`fuse_qkv_projections` for packed layers, which diffusers also calls to load a LoKr trained on fused ones."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mllama_gguf.diffusion.layers import AdoptedLinear
from mllama_gguf.internals import children
from mllama_gguf.packing.lora import is_packed
from mllama_gguf.packing.offload import is_hooked
from mllama_gguf.quant.parameter import packed_parameter

_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def fuse_qkv_projections(model: Any) -> None:
    """diffusers' own runs on empty dense layers, and so chooses what to fuse and which processors to use."""
    groups = {
        (attention, name): parts
        for path, attention in model.named_modules()
        for name in _FUSED
        if (parts := _checked_parts(path, attention, name))
    }
    names = {name for parts in _FUSED.values() for name in parts}  # It takes the type from to_q, fused or not.
    layers: dict[tuple[nn.Module, str], Any] = {
        (attention, name): layer
        for attention, _ in groups
        for name, layer in children(attention).items()
        if name in names and is_packed(layer)
    }
    try:
        for (attention, name), layer in layers.items():
            has_bias, dtype = layer.bias is not None, layer.compute_dtype
            setattr(attention, name, nn.Linear(layer.in_features, layer.out_features, has_bias, "meta", dtype))
        type(model).fuse_qkv_projections(model)
    finally:
        for (attention, name), layer in layers.items():
            setattr(attention, name, layer)
    for (attention, name), parts in groups.items():
        if type(children(attention).get(name)) is nn.Linear:
            setattr(attention, name, _concatenated(parts))


@contextmanager
def without_fused_copies(model: nn.Module) -> Iterator[None]:
    """For saving. The projections that they were made from are still there."""
    copies = {
        (attention, name): children(attention)[name]
        for attention in model.modules()
        for name, parts in _FUSED.items()
        if all(children(attention).get(each) is not None for each in (name, *parts))
        and hasattr(attention, "fused_projections")
        and not hasattr(children(attention)[name], "base_layer")  # An adapter is refused, and never dropped.
    }
    try:
        for attention, name in copies:
            setattr(attention, name, None)
        yield
    finally:
        for (attention, name), layer in copies.items():
            setattr(attention, name, layer)


def _checked_parts(path: str, attention: nn.Module, fused: str) -> list[Any]:
    """The packed layers that would make up `fused`, if any."""
    parts = [children(attention).get(name) for name in _FUSED[fused]]
    is_cross = getattr(attention, "is_cross_attention", False)
    if not hasattr(attention, "fuse_projections") or None in parts or (is_cross and fused == "to_qkv"):
        return []
    layers: list[Any] = [layer for part in parts if part for layer in part.modules()]
    if not any(map(is_packed, layers)):
        return []
    if len(layers) > len(parts) or any(map(is_hooked, layers)):
        cause = "have an adapter or are offloaded"
    elif len({(type(layer), getattr(layer, "qtype", None), layer.in_features) for layer in layers}) > 1:
        cause = "differ in type"
    else:
        return layers
    raise ValueError(
        f"Cannot fuse the projections of {path}, whose weights are packed and {cause}. "
        "Leave them unfused, or call the model's dequantize() first."
    )


def _concatenated(parts: list[Any]) -> AdoptedLinear:
    first = parts[0]
    # A copy of the first in all but its tensors.
    layer = copy.deepcopy(first, {id(tensor): tensor for tensor in first.parameters()})
    layer.out_features = sum(part.out_features for part in parts)
    layer.weight = packed_parameter(torch.cat([part.weight.data for part in parts]), first.qtype)
    if first.bias is not None:
        layer.bias = nn.Parameter(torch.cat([part.bias.data for part in parts]), requires_grad=False)
    return layer
