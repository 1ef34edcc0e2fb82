"""Whether a module is as it was loaded, so that other code may do its work, and a way to give it a method."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from mllama_gguf.internals import has_forward_hooks


def has_hooks(module: nn.Module) -> bool:
    """torch's, or those that accelerate and diffusers lay over `forward`."""
    return has_forward_hooks(module) or "forward" in module.__dict__


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Hooks, adapters, patches and subclasses need their modules to be called."""
    return type(module) is kind and not has_hooks(module) and not is_patched(kind)


def is_patched(kind: type[nn.Module]) -> bool:
    """A wrapper from one of its own bases, as transformers has for gradient checkpointing, is no patch."""
    return getattr(kind.forward, "__globals__", {}).get("__name__") not in [base.__module__ for base in kind.__mro__]


def needs_gradients(parts: Iterable[nn.Module], inputs: Sequence[Tensor] = ()) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(each.requires_grad for each in (*inputs, *(weight for part in parts for weight in part.parameters())))


class InstanceMethod:
    """A method to set on one object. Unlike a bound method it makes no cycle, so `del model` frees the weights."""

    def __init__(self, function: Callable[..., Any], owner: object) -> None:
        self._function, self._owner = function, weakref.ref(owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._owner(), *args, **kwargs)

    def unbound(self) -> Callable[[object], Self]:
        """Gives the same method for another owner."""
        return partial(type(self), self._function)

    def __reduce__(self) -> tuple[type[Self], tuple[Callable[..., Any], object]]:
        """In a copy of the owner, it belongs to the copy."""
        return type(self), (self._function, self._owner())
