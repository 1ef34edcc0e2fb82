"""What the network must know of the hooks on its modules, diffusers' group offloading among them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from mllama_gguf.internals import group_offload_hook, has_forward_hooks


def has_hooks(module: nn.Module) -> bool:
    """torch's, or those that accelerate and diffusers lay over `forward`."""
    return has_forward_hooks(module) or "forward" in module.__dict__


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Hooks, adapters, patches and subclasses need their modules to be called."""
    return (
        type(module) is kind
        and not has_hooks(module)
        and getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__  # Or the class is patched.
    )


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
