"""Whether a module is as it was loaded, so that other code may do its work without calling it."""

from typing import Any

from torch import nn

from mllama_gguf.internals import has_forward_hooks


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
