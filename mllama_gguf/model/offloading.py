"""What the model must know of the hooks that accelerate and diffusers put on its layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def device_of(layer: nn.Module, default: torch.device) -> torch.device:
    """Where the layer computes, which is where its cache must be."""
    device = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    if isinstance(device, int):
        return torch.device("cuda", device)
    return default if device is None else torch.device(device)


def drop_cpu_index(model: nn.Module) -> None:
    """diffusers offloads to "cpu:0" when given the CPU. A move there is a copy, which loses the cache's writes."""
    for module in model.modules():
        hook: Any = getattr(module, "_hf_hook", None)
        if getattr(hook, "execution_device", None) == torch.device("cpu:0"):
            hook.execution_device = torch.device("cpu")


def _group_hook(layer: nn.Module) -> Any:
    registry = getattr(layer, "_diffusers_hook", None)
    return None if registry is None else registry.get_hook("group_offloading")


def in_group(layer: nn.Module) -> bool:
    return _group_hook(layer) is not None


def is_hooked(module: nn.Module) -> bool:
    return hasattr(module, "_hf_hook") or in_group(module)


def has_weights_away(model: nn.Module) -> bool:
    """Groups that are offloaded to the disk leave uninitialised tensors in their place."""
    hooks = filter(None, map(_group_hook, model.modules()))
    return any(weight.is_meta for weight in model.parameters()) or any(h.config.offload_to_disk_path for h in hooks)


def refuse_compiled_groups(model: nn.Module) -> None:
    """Compiled, diffusers' hooks confuse the layers of a group, and some run without their weights."""
    layers = [module for module in model.modules() if in_group(module)]
    compiled = hasattr(model, "_orig_mod") or any(module._compiled_call_impl for module in (model, *layers))
    if compiled and any(_group_hook(layer).config.num_blocks_per_group not in (None, 1) for layer in layers):
        raise ValueError("Compiling gives wrong results with groups of several blocks. Use num_blocks_per_group=1.")


@contextmanager
def visiting(layer: nn.Module) -> Iterator[None]:
    """Stands in for a call of the layer, in a pass that skips it or uses only its parts.

    Group offloading fetches a group's weights when its first layer is called, and drops them after its last.
    """
    hook = _group_hook(layer)
    if hook is not None:
        hook.pre_forward(layer)
    yield
    if hook is not None:
        hook.post_forward(layer, None)
