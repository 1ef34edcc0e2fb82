"""What the engine asks of a model."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from mllama_gguf.engine.batch import ForwardBatch, KeyValues
from mllama_gguf.processing.prompt import TiledImage

# An image's encoding, in steps. Each yields the number of tiles that it took through a layer, which measures its work.
# The result is each cross-attention layer's keys and values.
Encoding = Generator[int, None, list[KeyValues]]

# Gives a batch as the model takes it best. It does for a compiled model what need not be traced, or done at every step.
Plan = Callable[[ForwardBatch], ForwardBatch]


class CacheSizes(NamedTuple):
    token_bytes: int
    image_token_bytes: int
    tile_tokens: int  # 0 without a vision tower, as is the next.
    max_tiles: int
    is_native: bool  # Whether the CPU kernels read the caches.


class Model(Protocol):
    """An `nn.Module` whose `forward(batch=ForwardBatch)` gives `logits`. It may be compiled, or inside peft's model."""

    @property
    def vocab_size(self) -> int:
        """Of the logits."""

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def cache_sizes(self, dtype: torch.dtype, device: torch.device) -> CacheSizes: ...

    def text_layout(self, device: torch.device) -> list[KeyValues]:
        """Empty tensors with the heads, dtype and device of each self-attention layer's KV cache."""

    def decoder_modules(self) -> list[nn.Module]:
        """All below it that a `ForwardBatch` may pass through."""

    def decoding_weights(self, *, with_images: bool) -> list[nn.Parameter]:
        """Those that one decoding step reads."""

    def is_batch_invariant(self, *, with_images: bool) -> bool:
        """On a CPU: whether a decode row gets the same bits beside others as alone."""

    def plan(self, caller: Any, batch: ForwardBatch) -> Plan:
        """For batches that see images if this one does, until the model changes. `caller` is it, or what wraps it."""

    def encode_image(self, caller: Any, image: TiledImage, device: torch.device) -> Encoding:
        """`caller` is this model, or what wraps it."""

    def prefill_work(self, positions: range) -> float:
        """The multiplications for some tokens of a prompt."""

    def encoding_work(self, image: TiledImage, tiles_done: int) -> float:
        """The multiplications that are left of an image's encoding."""
