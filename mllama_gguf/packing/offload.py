"""The hooks that accelerate and diffusers put on a model's layers."""

import torch
from torch import nn

from mllama_gguf.internals import accelerate_hook, group_offload_hook, is_compiled
from mllama_gguf.packing.hooks import in_group


def device_of(layer: nn.Module, default: torch.device) -> torch.device:
    """Where the layer computes, which is where its KV cache must be."""
    device = getattr(accelerate_hook(layer), "execution_device", None)
    if isinstance(device, int):
        return torch.device("cuda", device)
    return default if device is None else torch.device(device)


def drop_cpu_index(model: nn.Module) -> None:
    """diffusers offloads to "cpu:0" when given the CPU. A move there is a copy, which loses the cache's writes."""
    for hook in map(accelerate_hook, model.modules()):
        if getattr(hook, "execution_device", None) == torch.device("cpu:0"):
            hook.execution_device = torch.device("cpu")


def drop_hook_remains(model: nn.Module) -> None:
    """To remove its hook, accelerate lays a module's own `forward` over it, which would pass for a patch."""
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward


def is_hooked(module: nn.Module) -> bool:
    return accelerate_hook(module) is not None or in_group(module)


def has_weights_away(model: nn.Module) -> bool:
    """Groups that are offloaded to the disk leave uninitialised tensors in their place."""
    hooks = filter(None, map(group_offload_hook, model.modules()))
    return any(weight.is_meta for weight in model.parameters()) or any(h.config.offload_to_disk_path for h in hooks)


def refuse_compiled_groups(model: nn.Module) -> None:
    """Compiled, diffusers' hooks confuse the layers of a group, and some run without their weights."""
    layers = [module for module in model.modules() if in_group(module)]
    several = any(group_offload_hook(layer).config.num_blocks_per_group not in (None, 1) for layer in layers)
    if several and any(map(is_compiled, (model, *layers))):
        raise ValueError("Compiling gives wrong results with groups of several blocks. Use num_blocks_per_group=1.")
