"""Finds the user's hooks on a model. A hook may look at any token, or change it, in another way at every call."""

import itertools
from typing import Any, NamedTuple

from torch import nn

from mllama_gguf.internals import forward_hook_tables
from mllama_gguf.packing.offload import is_hooked


class Hooks(NamedTuple):
    """Their ids."""

    decoder: tuple[int, ...] = ()  # With those of the whole model, and those registered for all modules.
    tower: tuple[int, ...] = ()


class HookFinder:
    """For some modules. It is asked between steps, so it walks no tree."""

    def __init__(self, modules: list[nn.Module], roots: list[nn.Module]) -> None:
        """A `forward` laid over one of the `modules` counts as a hook. `Trainer` leaves one on the `roots`."""
        self._modules, self._attributes = modules, list(map(vars, modules))
        self._tables = forward_hook_tables([*roots, *modules])

    def find(self) -> tuple[int, ...]:
        found = list(itertools.chain.from_iterable(filter(None, self._tables)))
        if any(map(dict.get, self._attributes, itertools.repeat("forward"))):
            found += map(id, filter(None, map(patched_forward, self._modules)))
        return tuple(found)


def patched_forward(module: nn.Module) -> Any:
    """Offloading lays a `forward` over a module too, and leaves the module's own there when it ends."""
    forward = vars(module).get("forward")
    return None if not forward or is_hooked(module) or forward == type(module).forward.__get__(module) else forward
