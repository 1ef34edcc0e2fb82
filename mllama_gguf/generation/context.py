"""What the model has read so far, kept so that the next call need not read it again."""

import copy
import weakref
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from mllama_gguf.generation.images import ImageStore
from mllama_gguf.model import Cache, ImageMemory, MllamaModel
from mllama_gguf.model.cache import allocate_cache
from mllama_gguf.model.compiling import varying
from mllama_gguf.processing import Prompt

PREFILL_CHUNK = 512  # Tokens at a time, which bounds the memory for activations.
_SLOT_STEP = 256

Content = list[int | bytes]  # Token ids, with each image's digest in place of its token.


class Context:
    """A cache with a row for each prompt, a record of what each row holds, and the encoded images.

    The record never claims more than the cache holds, so a context stays sound if a call is interrupted.
    """

    def __init__(self, model: MllamaModel, device: torch.device) -> None:
        self.images = ImageStore(device)
        self._model, self._dtype, self.device = weakref.ref(model), model.dtype, device
        self._cache: Cache = []
        self._rows: list[Content] = []

    def suits(self, model: MllamaModel, device: torch.device) -> bool:
        return self._model() is model and self._dtype == model.dtype and self.device == device

    def without_cache(self) -> Self:
        """A context that shares this one's images."""
        other = copy.copy(self)
        other._cache, other._rows = [], []
        return other

    def prefill(self, model: MllamaModel, prompts: list[Prompt], length: int) -> Tensor:
        """Read each prompt into a row with room for `length` tokens, and return the logits of what comes next.

        Rows are read one by one, so uneven prompts cost no padding.
        """
        contents = [_content(prompt) for prompt in prompts]
        # The last token is always read anew, for its logits.
        self._reuse(model, [content[:-1] for content in contents], length)
        unread = [len(row) for row in self._rows]  # Where the rest of each prompt starts.
        logits = []
        for row, (prompt, content) in enumerate(zip(prompts, contents, strict=True)):
            self.swap(0, row)  # Read in the first row, since dynamo compiles anew for a slice at another offset.
            for chunk in _chunks(prompt, unread[row]):
                self.images.keep_for(prompts, unread)
                images = self.images.memory(model, [(prompt, chunk)])
                last = self._forward(model, [prompt.ids[chunk.start : chunk.stop]], images)
                self._rows[0] += content[chunk.start : chunk.stop]
                unread[row] = chunk.stop
            self.swap(0, row)
            logits.append(last)
        return torch.cat(logits)

    def decode(self, model: MllamaModel, tokens: list[int], images: ImageMemory | None) -> Tensor:
        """Add one token to each of the first rows, and return their logits."""
        logits = self._forward(model, [[token] for token in tokens], images)
        for content, token in zip(self._rows, tokens, strict=False):
            content.append(token)
        return logits

    def swap(self, a: int, b: int) -> None:
        if a != b:
            first, second = self._rows[a], self._rows[b]
            self._rows[a], self._rows[b] = [], []
            filled = max(len(first), len(second))
            for tensor in _tensors(self._cache):
                tensor[[a, b], :, :filled] = tensor[[b, a], :, :filled]
            self._rows[a], self._rows[b] = second, first

    def _reuse(self, model: MllamaModel, contents: list[Content], length: int) -> None:
        """Make a row for each content, filled with the longest start of it that the cache holds."""
        matches = [
            max(((_shared_start(content, old), row) for row, old in enumerate(self._rows)), default=(0, 0))
            for content in contents
        ]
        old, self._rows = self._cache, []
        # One slot stays spare: attending to all of them would be another compiled variant.
        if len(contents) > 1 or not old or len(old[0].keys) > 1 or old[0].keys.shape[2] <= length:
            slots = (length // _SLOT_STEP + 1) * _SLOT_STEP
            self._cache = allocate_cache(model.text_config, len(contents), slots, self._dtype, self.device)
            for source, target in zip(_tensors(old), _tensors(self._cache), strict=False):
                for row, (count, old_row) in enumerate(matches):
                    target[row, :, :count] = source[old_row, :, :count]
        self._rows = [content[:count] for content, (count, _) in zip(contents, matches, strict=True)]

    def _forward(self, model: MllamaModel, ids: list[list[int]], images: ImageMemory | None) -> Tensor:
        count, starts = len(ids[0]), [len(content) for content in self._rows[: len(ids)]]
        window = max(max(starts) + count, 2)  # A size of 1 would be another compiled variant.
        positions = [range(start, start + count) for start in starts]
        return model(
            input_ids=varying(torch.tensor(ids, device=self.device), 0, 1),
            attention_mask=varying(torch.ones(len(ids), window, dtype=torch.bool, device=self.device), 0, 1),
            positions=varying(torch.tensor(positions, device=self.device), 0, 1),
            # Detached, so that dynamo does not trace each slice back to the whole cache.
            cache=[layer.map(lambda tensor: varying(tensor[: len(ids)].detach(), 0, 2)) for layer in self._cache],
            images=images,
        ).logits[:, -1]


def _chunks(prompt: Prompt, start: int) -> Iterator[range]:
    """A chunk ends where an image goes out of sight, so that few images' keys are in memory at once."""
    while start < len(prompt.ids):
        stop = min(start + PREFILL_CHUNK, len(prompt.ids), *(span.stop for span in prompt.spans if span.stop > start))
        yield range(start, stop)
        start = stop


def _tensors(cache: Cache) -> list[Tensor]:
    return [tensor for layer in cache for tensor in layer]


def _content(prompt: Prompt) -> Content:
    content: Content = list(prompt.ids)
    for image, span in zip(prompt.images, prompt.spans, strict=True):
        content[span.start] = image.digest
    return content


def _shared_start(a: Content, b: Content) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
