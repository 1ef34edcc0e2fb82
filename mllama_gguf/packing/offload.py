"""The hooks that accelerate and diffusers put on a model's layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from accelerate.hooks import AlignDevicesHook, CpuOffload
from accelerate.utils import send_to_device
from torch import nn

from mllama_gguf.internals import accelerate_hook, group_offload_hook, is_compiled, own_parameters
from mllama_gguf.packing.hooks import InstanceMethod


def device_of(layer: nn.Module, default: torch.device) -> torch.device:
    """Where the layer computes, which is where its KV cache must be."""
    device = getattr(accelerate_hook(layer), "execution_device", None)
    if isinstance(device, int):
        return torch.device("cuda", device)
    return default if device is None else torch.device(device)


def execution_device(model: Any) -> torch.device:
    """Where the model takes its inputs, wherever its weights wait."""
    hooks = list(map(accelerate_hook, model.modules())) if accelerate_hook(model) else []
    for hook in hooks:
        # diffusers offloads to "cpu:0" when given the CPU. A move there is a copy, which loses the cache's writes.
        if getattr(hook, "execution_device", None) == torch.device("cpu:0"):
            hook.execution_device = torch.device("cpu")
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    found = next((each for each in devices if each is not None), None)
    device = model.device if found is None else torch.device(found)
    return torch.device("cpu") if device.type == "cpu" else device


def has_model_offload(model: nn.Module) -> bool:
    """From `enable_model_cpu_offload`."""
    return isinstance(accelerate_hook(model), CpuOffload)


def offload_when_idle(model: nn.Module) -> None:
    """Under model offloading, move it off its device. diffusers' own way moves the whole pipeline."""
    if has_model_offload(model):
        accelerate_hook(model).init_hook(model)
        torch.cuda.empty_cache()


def keep_cache_while_fetching(model: nn.Module) -> None:
    """For a device map. accelerate empties the GPU's cache after each tensor that it fetches, and so waits for it.

    It does so however many one hook fetches, and a hook for a whole layer would fail once that layer has an adapter.
    """
    fetch = torch.compiler.disable(_fetch)
    for hook in map(accelerate_hook, model.modules()):
        if type(hook) is AlignDevicesHook and hook.offload and not hook.io_same_device:
            hook.pre_forward = InstanceMethod(fetch, hook)
            hook.tied_pointers_to_remove = set()  # Its own `pre_forward` leaves this for `post_forward`.


def _fetch(hook: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    device = hook.execution_device
    for name, empty in module.named_parameters(recurse=False):
        own_parameters(module)[name] = type(empty)(hook.weights_map[name].to(device, empty.dtype), empty.requires_grad)
    return send_to_device(args, device), send_to_device(kwargs, device, skip_keys=hook.skip_keys)


def drop_hook_remains(model: nn.Module) -> None:
    """To remove its hook, accelerate lays a module's own `forward` over it, which would pass for a patch."""
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward


def in_group(layer: nn.Module) -> bool:
    return group_offload_hook(layer) is not None


@contextmanager
def visiting(layer: nn.Module) -> Iterator[None]:
    """Stands in for a call of the layer, in a pass that skips it or uses only its parts.

    Group offloading fetches a group's weights when its first layer is called, and drops them after its last.
    """
    hook = group_offload_hook(layer)
    if hook is not None:
        hook.pre_forward(layer)
    yield
    if hook is not None:
        hook.post_forward(layer, None)


def is_hooked(module: nn.Module) -> bool:
    return accelerate_hook(module) is not None or in_group(module)


def is_offloaded(model: nn.Module) -> bool:
    return any(map(is_hooked, model.modules()))


def has_weights_away(model: nn.Module) -> bool:
    """Groups that are offloaded to the disk leave uninitialised tensors in their place."""
    hooks = filter(None, map(group_offload_hook, model.modules()))
    return any(weight.is_meta for weight in model.parameters()) or any(h.config.offload_to_disk_path for h in hooks)


def refuse_compiled_groups(model: nn.Module, *_: object) -> None:
    """Compiled, diffusers' hooks confuse the layers of a group, and some run without their weights.

    It can be the model's forward pre-hook, and then also sees a `torch.compile` from outside.
    """
    if _has_groups_of_several(model) and (torch.compiler.is_compiling() or any(map(is_compiled, model.modules()))):
        # Dynamo answers an error in what it traces by running that code again, uncompiled.
        torch.compiler.disable(_refuse_groups)()


def _has_groups_of_several(module: nn.Module) -> bool:
    """It runs in every call, and so does not look inside the blocks, nor at the names of a layer's adapters."""
    if hasattr(module, "base_layer"):
        return False
    if isinstance(module, nn.ModuleList | nn.Sequential):
        hook = group_offload_hook(module[0]) if len(module) else None
        return hook is not None and hook.config.num_blocks_per_group not in (None, 1)
    return any(_has_groups_of_several(child) for child in module.children())


def _refuse_groups() -> NoReturn:
    raise ValueError("Compiling gives wrong results with groups of several blocks. Use num_blocks_per_group=1.")
