"""The memory behind both caches: keys and values, by slot. A slot holds one token for every layer."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mllama_gguf.dynamo import mark_dynamic
from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.internals import mark_static_address
from mllama_gguf.packing.memory import warn_if_spilled

PADDING_SLOT = 0  # It is no request's, so that no request's NaN reaches the masked keys of another.
_SLOT_STEP = 128


class Budget(NamedTuple):
    """In slots."""

    idle: int  # The pool grows past this size only for what is in use, and not to keep what might be used again.
    limit: int  # On what is in use. Only a request that runs alone may pass it.
    least: int = 0  # The pool's first size. When it grows, its addresses change, and CUDA graphs are recorded anew.


class KVPool:
    """It grows as slots are needed, and never shrinks."""

    def __init__(self, like: list[KeyValues], budget: Budget, growth: float = 1.5) -> None:
        """`like` gives each layer's heads, dtype and device. Each time, the pool grows by `growth` at least."""
        self.budget, self._growth = budget, growth
        self.layers = [layer.map(_only_padding) for layer in like]
        self.capacity = 1
        self._free: list[int] = []  # The last is used first.
        self._static: list[KeyValues] = []

    @property
    def used(self) -> int:
        return self.capacity - 1 - len(self._free)

    @property
    def static_layers(self) -> list[KeyValues]:
        """The same memory, for CUDA graphs to use in place. Steps that write to `layers` get no graph."""
        if not self._static:
            self._static = [layer.map(_static_alias) for layer in self.layers]
        return self._static

    def reserve(self, count: int, evict: Callable[[], bool]) -> list[int]:
        """Slots to write to. They stay free until `take`, so a step that fails has nothing to undo.

        `evict` frees some slots that are not in use, or returns False if there are none.
        """
        while len(self._free) < count and self.used + count > self.budget.idle and evict():
            pass
        if len(self._free) < count:
            self._grow(self.used + count + 1)
        return self._free[: -count - 1 : -1]

    def take(self, slots: list[int]) -> None:
        for slot in slots:
            if self._free[-1] == slot:
                self._free.pop()
            else:
                self._free.remove(slot)

    def free(self, slots: list[int]) -> None:
        self._free += reversed(slots)

    def _grow(self, needed: int) -> None:
        most = self.budget.idle if needed - 1 <= self.budget.idle else self.budget.limit
        wanted = max(needed, self.budget.least, min(self.capacity * self._growth, most))
        capacity = math.ceil(wanted / _SLOT_STEP) * _SLOT_STEP
        self._static = []
        for index, layer in enumerate(self.layers):  # One at a time, so that there is never a second copy of all.
            self.layers[index] = layer.map(lambda old: _enlarged(old, capacity))
        self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self.capacity = capacity
        for device in {layer.keys.device for layer in self.layers}:
            warn_if_spilled(device)


def _only_padding(like: Tensor) -> Tensor:
    return like.new_zeros(1, like.shape[1], 1, like.shape[3])


def _enlarged(old: Tensor, capacity: int) -> Tensor:
    with torch.inference_mode(False):  # A later call may be outside that mode.
        new = torch.empty(1, old.shape[1], capacity, old.shape[3], dtype=old.dtype, device=old.device)
    new[:, :, : old.shape[2]] = old
    return mark_dynamic(new, 2)


def _static_alias(tensor: Tensor) -> Tensor:
    mark_static_address(alias := mark_dynamic(tensor.detach(), 2))
    return alias
