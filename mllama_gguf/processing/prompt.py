"""A tokenized prompt, and which of its tokens see which image."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

Content = list[int | bytes]  # Token ids, with each image's digest in place of its token.


@dataclass(frozen=True, eq=False)
class TiledImage:
    tiles: Tensor  # [real tiles, 3, size, size], row by row. uint8, or float32 if they are normalized already.
    aspect_id: int

    @cached_property
    def digest(self) -> bytes:
        """Equal for images that the model cannot tell apart, whatever form they came in."""
        return hashlib.sha256(bytes([self.aspect_id]) + self.tiles.numpy().tobytes()).digest()


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    images: list[TiledImage]
    spans: list[range]  # For each image, the positions that see it.
    tools_end: int = 0  # Meta's template lists tools inside the first question. Up to here counts as a whole message.

    def content(self) -> Content:
        content: Content = list(self.ids)
        for image, span in zip(self.images, self.spans, strict=True):
            content[span.start] = image.digest
        return content

    def sees(self, positions: Sequence[int]) -> "np.ndarray[Any, Any]":
        """bool `[positions, images]`. Every cross-attention mask is made from this."""
        starts, stops = np.array([(span.start, span.stop) for span in self.spans], np.int64).reshape(-1, 2).T
        places = np.array(positions, np.int64)[:, None]
        return (starts <= places) & (places < stops)

    def cross_attention_mask(self, positions: Sequence[int], images: int, tiles: int) -> Tensor:
        """transformers' form, `[positions, images, tiles]`: 1 for each real tile of an image that a token sees."""
        mask = np.zeros((len(positions), images, tiles), np.int64)
        real = np.arange(tiles) < np.array([len(image.tiles) for image in self.images])[:, None]
        mask[:, : len(self.images)] = self.sees(positions)[:, :, None] & real
        return torch.from_numpy(mask)


def image_spans(ids: list[int], image_id: int | None) -> list[range]:
    """An image is visible from its token to the next image's. Adjacent ones end together, the last ones never."""
    spans: list[range] = []
    for position in reversed([index for index, token in enumerate(ids) if token == image_id]):
        if not spans:
            stop = sys.maxsize
        elif spans[-1].start == position + 1:
            stop = spans[-1].stop
        else:
            stop = spans[-1].start
        spans.append(range(position, stop))
    return spans[::-1]
