"""What attention remembers between calls. The caller owns all of it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class KeyValues(NamedTuple):
    """One layer's keys and values, `[B, K, slots, E]` each."""

    keys: Tensor
    values: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "KeyValues":
        return KeyValues(change(self.keys), change(self.values))


# One entry for each self-attention layer, written in place. A token's slot is its position.
Cache = list[KeyValues]


class ImageMemory(NamedTuple):
    """The images that some text attends to."""

    layers: list[KeyValues]  # One entry of M slots for each cross-attention layer.
    visible: Tensor  # bool [B, S, M]
