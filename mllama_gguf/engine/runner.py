"""Turns a step into tensors, and runs the model on them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mllama_gguf.engine.image_cache import CachedImage
from mllama_gguf.engine.pool import PADDING_SLOT, KVPool
from mllama_gguf.engine.request import Request
from mllama_gguf.engine.scheduler import Chunk
from mllama_gguf.internals import is_compiled, uncompiled
from mllama_gguf.model import ForwardBatch, KeyValues, KVView, Mllama, fused
from mllama_gguf.model.batch import causal_mask
from mllama_gguf.model.compiling import varying
from mllama_gguf.model.hooks import is_plain
from mllama_gguf.model.text import CrossAttentionLayer, DecoderLayer, SelfAttentionLayer
from mllama_gguf.model.vision import VisionTower
from mllama_gguf.processing.tiling import image_inputs
from mllama_gguf.quant import QuantEmbedding, QuantLinear
from mllama_gguf.weights.offloading import device_of, is_hooked

GRAPH_DEVICES = ("cuda",)  # Where a decoding step may be a CUDA graph, which replays one set of shapes and addresses.
_WINDOW_STEP = 256

Array = np.ndarray[Any, Any]


class Row(NamedTuple):
    """One row of a batch: some tokens of a prefill, or one token to decode."""

    ids: list[int]
    positions: list[int]
    slots: list[int]  # Of every token up to its last.
    request: Request | None = None  # Whose images it sees.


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

    def forward(
        self, chunks: list[Chunk], new_slots: list[list[int]], text: KVPool, images: KVPool | None
    ) -> list[Tensor]:
        """Write each chunk's KV to its `new_slots`. Each gets the logits after it and after each drafted token.

        A prompt's tokens always go through prefill, and an answer's through decode, a row for each. So a token's
        arithmetic is the same however it is scheduled.
        """
        rows: list[Row] = []
        ends = []
        for chunk, own in zip(chunks, new_slots, strict=True):
            request, ids, slots = chunk.request, chunk.ids, chunk.request.slots + own
            if chunk.positions.start < len(request.prompt.ids):
                copies = 2 if len(ids) == 1 else 1  # A lone token goes twice, to one slot, since 1 means decode.
                rows.append(Row(ids * copies, list(chunk.positions) * copies, slots, request))
            else:
                numbered = enumerate(ids, chunk.positions.start)
                rows += (Row([token], [position], slots[: position + 1], request) for position, token in numbered)
            ends.append(len(rows))
        logits = self.run(rows, text, images)
        return [logits[end - 1 - len(chunk.draft) : end] for chunk, end in zip(chunks, ends, strict=True)]

    def run(self, rows: list[Row], text: KVPool, images: KVPool | None = None) -> Tensor:
        """The logits after each row, `[rows, vocabulary]`. A prefill has one row."""
        first = rows[0].positions
        prefill = len(first) > 1
        replayed = self._graphs and not prefill

        window = max(2, *(len(row.slots) for row in rows))  # A size of 1 would be another compiled variant.
        window = math.ceil(window / _WINDOW_STEP) * _WINDOW_STEP if replayed else window
        slots = self._input(_padded([row.slots for row in rows], window))
        positions = self._input(np.array([row.positions for row in rows], np.int64))
        visible = varying(causal_mask(positions, window), 0, 1, 2)
        batch = ForwardBatch(
            ids=self._input(np.array([row.ids for row in rows], np.int64)),
            positions=positions,
            text=KVView(text.static_layers if replayed else text.layers, visible, slots),
            images=self._image_view(rows, images.static_layers if replayed else images.layers) if images else None,
            logit_indices=self._input(np.array([first[-1] - first[0]], np.int64)) if prefill else None,
        )
        return self.model(batch=batch).logits[:, 0]

    def is_batch_invariant(self, *, with_images: bool) -> bool:
        """Whether a decode row gets the same bits beside others as alone, when the model is as it now stands."""
        network, output = self.network, self.network.output
        compiled = is_compiled(self.model) or is_compiled(network) or network.compiled_decoder is not None
        if self.device.type != "cpu" or compiled or not (is_plain(output, QuantLinear) and output.native):
            return False
        if type(network.token_embd) not in (QuantEmbedding, nn.Embedding):  # An adapter's matmul is torch's.
            return False
        if not is_plain(network.output_norm, nn.RMSNorm):
            return False
        layers = [layer for layer in network.blk if with_images or isinstance(layer, SelfAttentionLayer)]
        parts = fused.grouped(layers, torch.empty(0, dtype=self.model.dtype, device=self.device))
        return all(isinstance(part, list) for part in parts)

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

    def _image_view(self, rows: list[Row], layers: list[KeyValues]) -> KVView | None:
        """None if no token sees an image. Images out of sight are left out, so a long chat pays only for its latest."""
        slots: list[Array] = []
        visible: list[Array] = []
        for _, positions, _, request in rows:
            assert request is not None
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
