"""The three programs: the model's own `forward`, with every tensor that it touches as an argument.

B is the batch, S a prompt's length, N the images in a row, T an image's tiles and P a tile's tokens.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from mllama_gguf.engine.batch import ForwardBatch, KeyValues, KVView, causal_mask, image_token_mask
from mllama_gguf.mllama.network import Mllama

Tensors = dict[str, Tensor]
Ranges = dict[str, tuple[int, int]]  # The least and the most of each size that varies.

_OF_ENCODE = "cross_attn_k_proj", "cross_attn_k_norm", "cross_attn_v_proj"


def state_names(kind: str, layers: int) -> list[str]:
    return [f"{kind}.{layer}.{part}" for layer in range(layers) for part in KeyValues._fields]


def _layers(tensors: Tensors, kind: str) -> list[KeyValues]:
    own = [tensor for name, tensor in tensors.items() if name.startswith(f"{kind}.")]
    return list(map(KeyValues, own[::2], own[1::2]))


class Program:
    """Takes its inputs, then its state, then its weights, as one flat list. No weight is left inside it."""

    name: ClassVar[str]
    axes: ClassVar[Mapping[str, Mapping[int, str]]] = {}  # For inputs and outputs, the names of axes that vary.

    def __init__(self, model: Mllama, ranges: Ranges) -> None:
        self.model, self.ranges = model, ranges
        self.weights = {name: weight.detach() for name, weight in model.named_parameters() if self.reads(name)}

    def reads(self, weight: str) -> bool:
        raise NotImplementedError

    def compute(self, inputs: Tensors, state: Tensors, weights: Tensors) -> Tensors:
        raise NotImplementedError

    def dynamic_axes(self, name: str) -> dict[int, str]:
        axes = self.axes.get(name.partition(".")[0], {})
        return {axis: size for axis, size in axes.items() if size in self.ranges}

    def run(self, inputs: Tensors, state: Tensors) -> Tensors:
        return self.compute(inputs, state, self.weights)

    def trace(self, inputs: Tensors, state: Tensors) -> ExportedProgram:
        groups, program = (inputs, state, self.weights), self

        class Flat(nn.Module):  # The model is no child of it, or export would take in its parameters.
            def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
                given = iter(tensors)
                return tuple(program.compute(*({name: next(given) for name in group} for group in groups)).values())

        sizes = {size: Dim(size, min=least, max=most) for size, (least, most) in self.ranges.items()}
        shapes = [{axis: sizes[size] for axis, size in self.dynamic_axes(name).items()} for name in inputs]
        examples = tuple(tensor for group in groups for tensor in group.values())
        shapes += [{}] * (len(examples) - len(shapes))
        return torch.export.export(Flat(), examples, dynamic_shapes=(tuple(shapes),), strict=False)

    def _forward(self, weights: Tensors, **arguments: Any) -> Any:
        return torch.func.functional_call(self.model, weights, kwargs=arguments)


def _encodes(weight: str) -> bool:
    return weight.startswith(("v.", "mm.")) or any(part in weight for part in _OF_ENCODE)


class Encode(Program):
    """One image `[1, 1, T, 3, size, size]` to each cross-attention layer's keys and values, `[1, K, T * P, E]`."""

    name = "encode"
    axes: ClassVar = {"pixel_values": {2: "tiles"}, "aspect_ratio_mask": {2: "tiles"}}

    def reads(self, weight: str) -> bool:
        return _encodes(weight)

    def compute(self, inputs: Tensors, state: Tensors, weights: Tensors) -> Tensors:
        tokens = torch.arange(inputs["pixel_values"].shape[2] * self.model.tower.config.tile_tokens)
        layers = self._forward(weights, **inputs, image_tokens=tokens).image_kv
        return dict(zip(state_names("image", len(layers)), (part for layer in layers for part in layer), strict=True))


class _Text(Program):
    def reads(self, weight: str) -> bool:
        return not _encodes(weight) and (self.model.v is not None or not self._is_cross(weight))

    def _is_cross(self, weight: str) -> bool:
        return weight.startswith(tuple(f"blk.{index}." for index in self.model.text_config.cross_layers))

    def _logits(
        self, inputs: Tensors, positions: Tensor, window: int, last: Tensor | None, state: Tensors, weights: Tensors
    ) -> Tensors:
        text, images = KVView(_layers(state, "cache"), causal_mask(positions, window)), None
        if (tiles := inputs.get("cross_attention_mask")) is not None:
            images = KVView(_layers(state, "image"), image_token_mask(tiles, self.model.tower.config.tile_tokens))
        batch = ForwardBatch(inputs["input_ids"], positions, text, images, last)
        return {"logits": self._forward(weights, batch=batch).logits[:, 0]}


class Prefill(_Text):
    """Reads `input_ids` `[B, S]`, padded on the right, and gives the logits after each row's first `lengths`."""

    name = "prefill"
    axes: ClassVar = {"input_ids": {1: "length"}, "cross_attention_mask": {1: "length"}}

    def compute(self, inputs: Tensors, state: Tensors, weights: Tensors) -> Tensors:
        # Padding lands in the slots past the prompt, each of which a decoding step fills before it looks there.
        rows, length = inputs["input_ids"].shape
        positions = torch.arange(length).repeat(rows, 1)
        return self._logits(inputs, positions, length, inputs["lengths"] - 1, state, weights)


class Decode(_Text):
    """Writes `input_ids` `[B, 1]` at `positions` `[B, 1]`, and gives the logits after them."""

    name = "decode"

    def compute(self, inputs: Tensors, state: Tensors, weights: Tensors) -> Tensors:
        return self._logits(inputs, inputs["positions"], state["cache.0.keys"].shape[2], None, state, weights)
