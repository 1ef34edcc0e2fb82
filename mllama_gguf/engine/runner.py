"""Turns a step into tensors, and runs the model on them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mllama_gguf.dynamo import mark_dynamic
from mllama_gguf.engine.batch import ForwardBatch, KeyValues, KVView
from mllama_gguf.engine.graphs import BATCH_SIZES, DecodeGraphs
from mllama_gguf.engine.image_cache import CachedImage
from mllama_gguf.engine.inputs import FILLER, Array, Row, image_view, slot_table, upload, window_for
from mllama_gguf.engine.model import Model, Plan
from mllama_gguf.engine.pool import KVPool
from mllama_gguf.engine.scheduler import Chunk
from mllama_gguf.internals import network_of
from mllama_gguf.quant import gpu

_TEXT_ARRAYS = 4  # The inputs of a step that sees no image.


class ModelRunner:
    def __init__(self, model: Any, device: torch.device) -> None:
        """`model` is what gets called, and may be compiled."""
        self.model, self.device = model, device
        self.network: Model = network_of(model)
        self.on_gpu = gpu.is_gpu(device)
        self._graphs = DecodeGraphs(self.network, device) if self.on_gpu else None
        self._text_window = self._image_window = 0  # Of a GPU's decoding steps. They only grow, so graphs last.
        self._launched: tuple[list[Row], Tensor] | None = None  # By `launch_ahead`, with their logits.
        self.is_replaying = False  # Whether the latest step was a CUDA graph's.
        # By whether a step sees images. They are kept only for a caller that watches the model, and drops them.
        self.plans: dict[bool, Plan] | None = None

    def forward(
        self, chunks: list[Chunk], new_slots: list[list[int]], text: KVPool, images: KVPool | None
    ) -> list[Tensor]:
        """Write each chunk's KV to its `new_slots`. Each gets the logits after it and after each drafted token."""
        rows = list(map(self._rows, chunks, new_slots))
        parts = self.run([row for own in rows for row in own], text, images).split(list(map(len, rows)))
        counts = (1 + len(chunk.draft) for chunk in chunks)
        return [part if len(part) == count else part[-count:] for part, count in zip(parts, counts, strict=True)]

    def launch_ahead(
        self, chunks: list[Chunk], new_slots: list[list[int]], text: KVPool, images: KVPool | None
    ) -> None:
        """Start a decoding step if it has a graph, without calling the model. The next `run` may take its logits."""
        assert self._graphs
        rows = [row for own in map(self._rows, chunks, new_slots) for row in own]
        logits = self._graphs.replay(*self._graph_inputs(rows, text, images), self.model)
        self._launched = None if logits is None else (rows, logits)

    def run(self, rows: list[Row], text: KVPool, images: KVPool | None = None) -> Tensor:
        """The logits after each row, `[rows, vocabulary]`, until the next step. A prefill has one row."""
        launched, self._launched, self.is_replaying = self._launched, None, False
        first, count = rows[0].positions, len(rows)
        graphs = self._graphs if len(first) == 1 and count <= BATCH_SIZES[-1] else None
        if graphs is None or graphs.is_hooked(self.model):
            tensors = list(map(self._input, self._arrays(rows)))
            last = self._input(np.array([first[-1] - first[0]], np.int64)) if len(first) > 1 else None
            return self._call(tensors, text.layers, images.layers if images else [], last)

        logits: Tensor | None
        if launched and launched[0] == rows:
            logits = launched[1]
        else:
            arrays, caches = self._graph_inputs(rows, text, images)
            if (logits := graphs.replay(arrays, caches, self.model)) is None:
                return graphs.run(arrays, caches, self.model, lambda inputs: self._call(inputs, *caches))[:count]
        self.is_replaying = True
        return logits[:count]

    def _rows(self, chunk: Chunk, new_slots: list[int]) -> list[Row]:
        """A prompt's tokens always go through prefill, and an answer's through decode, a row for each.

        So a token's arithmetic is the same however it is scheduled. The two agree bit for bit only for block formats.
        """
        request, ids, slots = chunk.request, chunk.ids, chunk.request.slots + new_slots
        if chunk.positions.start < len(request.prompt.ids):
            # A lone token goes twice, to one slot, since 1 means decode. On a GPU it may as well be decoded.
            copies = 2 if len(ids) == 1 and not self.on_gpu else 1
            return [Row(ids * copies, list(chunk.positions) * copies, slots, request)]
        numbered = enumerate(ids, chunk.positions.start)
        return [Row([token], [position], slots[: position + 1], request) for position, token in numbered]

    def _graph_inputs(
        self, rows: list[Row], text: KVPool, images: KVPool | None
    ) -> tuple[list[Array], tuple[list[KeyValues], list[KeyValues]]]:
        """The arrays, with filler up to a graph's size, and the caches that they index."""
        size = next((size for size in BATCH_SIZES if size >= len(rows)), len(rows))
        arrays = self._arrays(rows + [FILLER] * (size - len(rows)))
        return arrays, (text.static_layers, images.static_layers if images and len(arrays) > _TEXT_ARRAYS else [])

    def _call(
        self, tensors: list[Tensor], text: list[KeyValues], images: list[KeyValues], last: Tensor | None = None
    ) -> Tensor:
        ids, positions, visible, slots, *of_images = tensors
        seen = KVView(images, *of_images) if of_images else None
        batch = ForwardBatch(ids, positions, KVView(text, visible, slots), seen, last)
        plans = {} if self.plans is None else self.plans
        if (with_images := seen is not None) not in plans:
            plans[with_images] = self.network.plan(self.model, batch)
        return self.model(batch=plans[with_images](batch)).logits[:, 0]

    def _arrays(self, rows: list[Row]) -> list[Array]:
        """The ids, the positions, and a `KVView`'s `visible` and `slots`: for text, and for images if any is seen."""
        positions = np.array([row.positions for row in rows], np.int64)
        image_slots, image_lengths = zip(*map(image_view, rows), strict=True)
        text_window = max(2, *(len(row.slots) for row in rows))  # A size of 1 would be another compiled variant.
        image_window = max(map(len, image_slots))
        if self.on_gpu and positions.shape[1] == 1:
            text_window = self._text_window = max(self._text_window, window_for(text_window))
            if image_window:
                image_window = self._image_window = max(self._image_window, window_for(image_window))

        views = [(positions + 1, slot_table([row.slots for row in rows], text_window, repeat_first=True))]
        if image_window:
            views.append((np.stack(image_lengths), slot_table(image_slots, image_window)))
        arrays: list[Array] = [np.array([row.ids for row in rows], np.int64), positions]
        for lengths, slots in views:
            arrays += lengths if self.on_gpu else np.arange(slots.shape[1]) < lengths[..., None], slots
        return arrays

    def is_batch_invariant(self, *, with_images: bool) -> bool:
        """Whether a decode row gets the same bits beside others as alone, when the model is as it now stands."""
        return self.device.type == "cpu" and self.network.is_batch_invariant(with_images=with_images)

    def encode(self, image: CachedImage) -> list[KeyValues] | None:
        """Do the next step of an image's encoding. The last returns its keys and values."""
        encoding, image.encoding = image.encoding, None  # If this step fails, the image starts anew.
        if encoding is None:
            assert image.pixels is not None
            encoding, image.tiles_done = self.network.encode_image(self.model, image.pixels, self.device), 0
        try:
            image.tiles_done += next(encoding)
        except StopIteration as finished:
            return finished.value
        image.encoding = encoding
        return None

    def _input(self, array: Array) -> Tensor:
        return mark_dynamic(upload(torch.from_numpy(np.ascontiguousarray(array)), self.device), *range(array.ndim))
