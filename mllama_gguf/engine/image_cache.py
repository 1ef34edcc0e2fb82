"""The cross-attention KV cache: each image's keys and values, held once for all the requests that see it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.engine.model import Encoding
from mllama_gguf.engine.pool import Budget, KVPool
from mllama_gguf.processing.prompt import TiledImage
from mllama_gguf.quant import library


@dataclass(eq=False)
class CachedImage:
    key: Hashable  # From `Request.image_key`.
    pixels: TiledImage | None  # Until it is encoded.
    slots: "np.ndarray[Any, Any] | None" = None  # Once it is: one for each token.
    encoding: Encoding | None = None  # In between.
    tiles_done: int = 0  # By the latest encoding.
    users: int = 0


class ImageCache:
    """An image that no request holds is idle, and the least recently used is evicted first."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.pool: KVPool | None = None  # The first encoding decides its dtype.
        self._images: dict[Hashable, CachedImage] = {}
        self._idle: OrderedDict[CachedImage, None] = OrderedDict()

    def find(self, key: Hashable) -> CachedImage | None:
        return self._images.get(key)

    def acquire(self, key: Hashable, image: TiledImage) -> CachedImage:
        """It may still have to be encoded."""
        cached = self._images.setdefault(key, CachedImage(key, image))
        self._idle.pop(cached, None)
        cached.users += 1
        return cached

    def release(self, cached: CachedImage, *, keep: bool) -> None:
        cached.users -= 1
        if cached.users:
            return
        if cached.slots is None or not keep:
            self._remove(cached)
        else:
            self._idle[cached] = None

    def store(self, cached: CachedImage, layers: list[KeyValues]) -> None:
        """`layers` are `[1, K, M, E]`, each on its layer's device. They leave the list as they are copied."""
        cached.encoding = None  # It holds them too.
        self.pool = self.pool or KVPool(layers, self.budget, growth=1)
        slots = self.pool.reserve(layers[0].keys.shape[2], self._evict)
        index = torch.tensor(slots, device="cpu")
        # A blocking copy would wait for the tower, while the host could be launching the prefill.
        indices = {at: index.to(at, non_blocking=at.type == "cuda") for at in {layer.keys.device for layer in layers}}
        for pooled in self.pool.layers:
            if pooled.keys.is_cpu:  # So that the pool grows by no more than the list has shrunk.
                library.release_memory()
            for target, source in zip(pooled, layers.pop(0), strict=True):
                target.index_copy_(2, indices[target.device], source)
        self.pool.take(slots)
        cached.pixels, cached.slots = None, index.numpy()

    def _evict(self) -> bool:
        if not self._idle:
            return False
        self._remove(self._idle.popitem(last=False)[0])
        return True

    def _remove(self, cached: CachedImage) -> None:
        cached.encoding = None
        del self._images[cached.key]
        if self.pool and cached.slots is not None:
            self.pool.free(cached.slots.tolist())
