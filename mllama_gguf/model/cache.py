"""What attention remembers between calls. The caller owns all of it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mllama_gguf.model.config import TextConfig


class KeyValues(NamedTuple):
    """One layer's keys and values, `[B, K, slots, E]` each."""

    keys: Tensor
    values: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "KeyValues":
        return KeyValues(change(self.keys), change(self.values))


# One entry for each self-attention layer, written in place. A token's slot is its position.
Cache = list[KeyValues]


def allocate_cache(config: TextConfig, rows: int, slots: int, dtype: torch.dtype, device: torch.device) -> Cache:
    # Zeros, since masking does not hide a NaN in a slot that a shorter row has yet to fill.
    def zeros() -> Tensor:
        return torch.zeros(rows, config.kv_heads, slots, config.head_size, dtype=dtype, device=device)

    try:
        return [KeyValues(zeros(), zeros()) for _ in range(config.layers - len(config.cross_layers))]
    except RuntimeError as error:
        raise torch.OutOfMemoryError(
            f"No memory for a cache of {rows} x {slots} tokens. Ask for fewer new tokens, or fewer prompts at once."
        ) from error


class ImageMemory(NamedTuple):
    """The images that some text attends to."""

    layers: list[KeyValues]  # One entry of M slots for each cross-attention layer.
    visible: Tensor  # bool [B, S, M]
