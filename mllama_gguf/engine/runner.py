"""Turns a step into tensors, and runs the model on them."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mllama_gguf.engine.image_cache import CachedImage
from mllama_gguf.engine.pool import PADDING_SLOT, KVPool
from mllama_gguf.engine.scheduler import Chunk
from mllama_gguf.internals import is_compiled, uncompiled
from mllama_gguf.model import ForwardBatch, KeyValues, KVView, Mllama
from mllama_gguf.model.batch import causal_mask
from mllama_gguf.model.compiling import varying
from mllama_gguf.model.hooks import is_plain
from mllama_gguf.model.text import CrossAttentionLayer, DecoderLayer, SelfAttentionLayer
from mllama_gguf.model.vision import VisionTower
from mllama_gguf.processing.tiling import image_inputs
from mllama_gguf.weights.offloading import device_of, is_hooked

GRAPH_DEVICES = ("cuda",)  # Where a decoding step may be a CUDA graph, which replays one set of shapes and addresses.
_WINDOW_STEP = 256

Array = np.ndarray[Any, Any]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for a CUDA device, which takes a copy of the source before this returns."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class ModelRunner:
    def __init__(self, model: Any, device: torch.device) -> None:
        """`model` is what gets called, and may be compiled."""
        self.model, self.device = model, device
        self.network: Mllama = uncompiled(model)
        self._graphs = device.type in GRAPH_DEVICES

    def text_layout(self) -> list[KeyValues]:
        """Empty tensors with the heads, dtype and device of each self-attention layer's KV cache."""
        config, dtype = self.network.text_config, self.model.dtype
        shape = 2, 1, config.kv_heads, 0, config.head_size
        return [KeyValues(*torch.empty(shape, dtype=dtype, device=at)) for at in self._devices(SelfAttentionLayer)]

    def forward(self, chunks: list[Chunk], new_slots: list[list[int]], text: KVPool, images: KVPool | None) -> Tensor:
        """Write each chunk's KV to its `new_slots`, and return the logits after it, `[chunks, vocabulary]`.

        A prompt's tokens always go through prefill, and an answer's through decode, a row for each. So a token's
        arithmetic is the same however it is scheduled.
        """
        first = chunks[0]
        prefill = first.positions.start < len(first.request.prompt.ids)
        rows: list[tuple[int, list[int]]]  # The chunk and the positions of each.
        if prefill:  # A lone token goes twice, to the same slot, since a length of 1 means decode.
            rows = [(0, list(first.positions) * (2 if len(first.positions) == 1 else 1))]
        else:
            rows = [(index, [position]) for index, chunk in enumerate(chunks) for position in chunk.positions]
        replayed = self._graphs and not prefill

        window = max(2, *(chunk.positions.stop for chunk in chunks))  # A size of 1 would be another compiled variant.
        window = math.ceil(window / _WINDOW_STEP) * _WINDOW_STEP if replayed else window
        slots = _padded([chunks[index].request.slots + new_slots[index] for index, _ in rows], window)
        ids = [[chunks[index].request.token(position) for position in own] for index, own in rows]
        positions = self._input(np.array([own for _, own in rows], np.int64))
        visible = varying(causal_mask(positions, window), 0, 1, 2)
        image_layers = [] if images is None else images.static_layers if replayed else images.layers
        batch = ForwardBatch(
            ids=self._input(np.array(ids, np.int64)),
            positions=positions,
            text=KVView(text.static_layers if replayed else text.layers, visible, self._input(slots)),
            images=self._image_view(chunks, rows, image_layers),
            logit_indices=self._input(np.array([len(first.positions) - 1], np.int64)) if prefill else None,
        )
        logits = self.model(batch=batch).logits[:, 0]
        if len(rows) == len(chunks):
            return logits
        return logits[[end - 1 for end in itertools.accumulate(len(chunk.positions) for chunk in chunks)]]

    def encode(self, image: CachedImage) -> list[KeyValues] | None:
        """Do the next part of an image's encoding. The last returns its keys and values."""
        encoding, image.encoding = image.encoding, None  # If this part fails, the image starts anew.
        if encoding is None:
            assert image.pixels is not None
            config, image.tiles_done = self.network.tower.config, 0
            inputs = {name: each.to(self.device) for name, each in image_inputs([[image.pixels]], config).items()}
            varying(inputs["pixel_values"], 2)
            varying(inputs["aspect_ratio_mask"], 2)
            tokens = varying(torch.arange(len(image.pixels.tiles) * config.tile_tokens, device=self.device), 0)
            output = self.model(**inputs, image_tokens=tokens, in_parts=self._can_pause())
            encoding = output.encoding
        if encoding is not None:
            output = self.model(encoding=encoding)
        image.encoding, image.tiles_done = encoding, image.tiles_done + (output.tiles_done or 0)
        if output.image_kv is None:
            return None
        placed = zip(output.image_kv, self._devices(CrossAttentionLayer), strict=True)
        return [KeyValues(keys.to(device), values.to(device)) for (keys, values), device in placed]

    def _can_pause(self) -> bool:
        """One graph cannot stop halfway, and hooks expect the tower's layers to run in one call of it."""
        tower, whole = self.network.tower, is_compiled(self.model) or "forward" in vars(self.model)
        hooked = any(map(is_hooked, self.network.modules()))
        return is_plain(tower, VisionTower) and not (whole or is_compiled(tower) or hooked)

    def _image_view(
        self, chunks: list[Chunk], rows: list[tuple[int, list[int]]], layers: list[KeyValues]
    ) -> KVView | None:
        """None if no token sees an image. Images out of sight are left out, so a long chat pays only for its latest."""
        slots: list[Array] = []
        visible: list[Array] = []
        for index, positions in rows:
            request = chunks[index].request
            held = [image.slots.numpy() for image in request.images.values() if image.slots is not None]
            slots.append(np.concatenate(held) if held else np.empty(0, np.int64))
            visible.append(request.prompt.sees(positions)[:, list(request.images)].repeat(list(map(len, held)), axis=1))
        if not any(each.any() for each in visible):
            return None
        window = max(map(len, slots))
        masks = np.stack([np.pad(each, ((0, 0), (0, window - each.shape[1]))) for each in visible])
        return KVView(layers, self._input(masks), self._input(_padded(slots, window)))

    def _input(self, array: Array) -> Tensor:
        return varying(upload(torch.from_numpy(np.ascontiguousarray(array)), self.device), *range(array.ndim))

    def _devices(self, kind: type[DecoderLayer]) -> list[torch.device]:
        return [device_of(layer, self.device) for layer in self.network.blk if isinstance(layer, kind)]


def _padded(rows: list[Any], width: int) -> Array:
    table = np.full((len(rows), width), PADDING_SLOT, np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table
