"""The inputs of one pass through the decoder. The caller owns the KV caches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class KeyValues(NamedTuple):
    """One layer's keys and values, `[rows, K, capacity, E]` each."""

    keys: Tensor
    values: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "KeyValues":
        return KeyValues(change(self.keys), change(self.values))


class KVView(NamedTuple):
    """The part of a KV cache that a batch attends to: W keys for each row.

    With `slots`, the cache is a pool of one row that the whole batch shares, so several rows may read the same keys.
    Without them it has a row for each of the batch's, whose first W keys are meant.

    On a GPU the engine gives lengths in place of a mask: each token sees so many of its row's first `slots`. A prefill
    is then one row. Its tokens are the last of the text's keys, and each sees all of the images' keys or none.
    """

    layers: list[KeyValues]
    visible: Tensor  # A mask, bool [B, S, W], or lengths, int64 [B, S].
    slots: Tensor | None = None  # [B, W]: where each key is in the pool.


class ForwardBatch(NamedTuple):
    """A decoding step if S is 1, and otherwise a prefill."""

    ids: Tensor  # [B, S]
    positions: Tensor  # [B, S]. With a KV cache, also the tokens' places in the window, where they are written.
    text: KVView  # For self-attention. With no layers there is no cache, and the window is the tokens themselves.
    images: KVView | None  # For cross-attention.
    logit_indices: Tensor | None  # [B]: the one token of each row whose logits are wanted. None is every token.
    planned: Any = None  # The model's own, from its `Plan`.

    def caches(self) -> dict[bool, Iterator[KeyValues]]:
        """Each layer's in turn, by whether it is a cross-attention layer."""
        return {False: iter(self.text.layers), True: iter(self.images.layers if self.images else [])}


def uncached_batch(ids: Tensor, attention_mask: Tensor | None, images: KVView | None) -> ForwardBatch:
    """Whole sequences, padded on either side."""
    present = torch.ones_like(ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    places = torch.arange(present.shape[1], device=ids.device)
    # Padding attends to itself, since a fully masked row would give NaN.
    visible = ((places < places[:, None]) & present[:, None]) | (places == places[:, None])
    return ForwardBatch(ids, (present.cumsum(-1) - 1).clamp(min=0), KVView([], visible), images, None)


def is_mask(visible: Tensor) -> bool:
    return visible.dtype == torch.bool


def causal_mask(positions: Tensor, window: int) -> Tensor:
    return torch.arange(window, device=positions.device) <= positions[..., None]


def image_token_mask(cross_attention_mask: Tensor, tile_tokens: int) -> Tensor:
    """bool `[B, S, M]`, from transformers' mask of tiles, `[B, S, N, T]`."""
    return (cross_attention_mask != 0).flatten(2).repeat_interleave(tile_tokens, dim=2)
