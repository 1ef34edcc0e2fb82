"""The whole network, behind one `forward`."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils import BaseOutput
from torch import Tensor, nn

from mllama_gguf.model import fused, fused_gpu
from mllama_gguf.model.batch import ForwardBatch, KeyValues, KVView, image_token_mask
from mllama_gguf.model.compiling import room_for_variants, varying
from mllama_gguf.model.config import TextConfig, VisionConfig
from mllama_gguf.model.float16 import normed, widened
from mllama_gguf.model.hooks import in_group, visiting
from mllama_gguf.model.regions import sized_alike
from mllama_gguf.model.text import CrossAttentionLayer, SelfAttentionLayer, rotations
from mllama_gguf.model.vision import VisionTower

# An image's encoding, in parts. Each yields the number of tiles that it took through a layer, which measures its work.
# The last yields each cross-attention layer's keys and values.
Encoding = Iterator[int | list[KeyValues]]


@dataclass
class MllamaModelOutput(BaseOutput):
    logits: Tensor | None = None
    image_kv: list[KeyValues] | None = None
    encoding: Encoding | None = None
    tiles_done: int | None = None


class Mllama(nn.Module):
    """The network. Its methods other than `forward` serve the package's other parts, and are not public."""

    def __init__(self, text: TextConfig, vision: VisionConfig | None) -> None:
        super().__init__()
        self.text_config = text
        self.v = VisionTower(vision) if vision else None
        if vision:
            self.mm = nn.Linear(vision.width * (1 + len(vision.taps)), text.width)
        self.token_embd = nn.Embedding(text.embedding_rows, text.width)
        self.blk = nn.ModuleList(
            CrossAttentionLayer(text) if index in text.cross_layers else SelfAttentionLayer(text)
            for index in range(text.layers)
        )
        self.output_norm = nn.RMSNorm(text.width, text.norm_eps)
        self.output = nn.Linear(text.width, text.vocab_size, bias=False)
        if text.tied_output:
            self.output.weight = self.token_embd.weight

    @property
    def tower(self) -> VisionTower:
        if self.v is None:
            raise ValueError("This model was loaded without a vision tower, so it takes no pixel_values.")
        return self.v

    def decoding_weights(self, *, with_images: bool) -> list[nn.Parameter]:
        """Those that one decoding step reads."""
        modules: list[nn.Module] = [self.output_norm, self.output]
        for layer in self.blk:
            if isinstance(layer, SelfAttentionLayer):
                modules.append(layer)
            elif with_images:
                modules += (m for name, m in layer.named_children() if not name.endswith(("k_proj", "v_proj")))
        return [parameter for module in modules for parameter in module.parameters()]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        aspect_ratio_ids: Tensor | None = None,
        aspect_ratio_mask: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        *,
        batch: ForwardBatch | None = None,
        image_tokens: Tensor | None = None,
        in_parts: bool = False,
        encoding: Encoding | None = None,
    ) -> MllamaModelOutput:
        """Given a processor's output, return float32 `logits` `[B, S, vocabulary]`.

        The engine and the exporter do all their work through this method too, in forms that are not public:

        - A `batch` gives `logits`.
        - An image with `image_tokens` `[M]`, which leave out its empty tiles, gives their `image_kv`.
        - With `in_parts`, that gives an `encoding` instead. Each call with it does one part and gives its
          `tiles_done`, or for the last, the `image_kv`.
        """
        with room_for_variants():
            if batch is not None:
                return MllamaModelOutput(logits=self.decoder(batch))
            if encoding is not None:
                done = next(encoding)
                return MllamaModelOutput(tiles_done=done) if isinstance(done, int) else MllamaModelOutput(image_kv=done)

            images = None
            if pixel_values is not None:
                if aspect_ratio_ids is None or aspect_ratio_mask is None:
                    raise ValueError("pixel_values needs aspect_ratio_ids and aspect_ratio_mask.")
                parts = self.encode_images(pixel_values, aspect_ratio_ids, aspect_ratio_mask, image_tokens, in_parts)
                if in_parts:
                    return MllamaModelOutput(encoding=parts)
                image_kv: Any = list(parts)[-1]
                if image_tokens is not None:
                    return MllamaModelOutput(image_kv=image_kv)
                if input_ids is None or cross_attention_mask is None:
                    raise ValueError("pixel_values needs input_ids and a cross_attention_mask.")
                visible = image_token_mask(cross_attention_mask, self.tower.config.tile_tokens)
                images = KVView(image_kv, visible)
            if input_ids is None:
                raise ValueError("The model needs input_ids.")

            present = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
            places = torch.arange(present.shape[1], device=input_ids.device)
            # Padding attends to itself, since a fully masked row would give NaN.
            visible = ((places < places[:, None]) & present[:, None]) | (places == places[:, None])
            positions = (present.cumsum(-1) - 1).clamp(min=0)
            return MllamaModelOutput(
                self.decoder(ForwardBatch(input_ids, positions, KVView([], visible), images, None))
            )

    def encode_images(
        self, pixels: Tensor, aspect_ids: Tensor, real_tiles: Tensor, tokens: Tensor | None, in_parts: bool
    ) -> Encoding:
        """The tower, the projector, and each cross-attention layer's KV. On a CPU, floats go a tile at a time."""
        # A place without an image counts as one real tile, so that its attention has keys. No text attends to it.
        real_tiles = real_tiles.bool() | (torch.arange(pixels.shape[2], device=pixels.device) == 0)
        inputs = pixels.flatten(0, 1), aspect_ids.flatten(), real_tiles.flatten(0, 1)
        first: Any = self.tower.blk[0]
        by_tiles = in_parts and pixels.is_cpu and first.attend.native
        features: Any = None
        for features in self.tower.parts(*inputs, by_tiles) if in_parts else [self.tower(*inputs)]:
            if not isinstance(features, Tensor):
                yield features
        if tokens is None:
            features = features.flatten(1, 2)  # An image is an entry, so that the others do not change its rounding.
        else:
            features = features.reshape(pixels.shape[0], -1, features.shape[-1])
            # Real tiles come first. A slice saves a copy, but would compile anew when it takes every tile.
            features = features[:, : len(tokens)] if in_parts else features[:, tokens.to(features.device)]
        if by_tiles and not self.tower.can_round(features, self.mm):
            features = list(features.split(self.tower.config.tile_tokens, dim=1))
            for tile in range(len(features)):
                features[tile] = self.mm(features[tile])
                yield 1
            features = torch.cat(features, dim=1)
        else:
            features = self.tower.multiply(self.mm, features)

        def side_by_side(x: Tensor) -> Tensor:
            """From `[B * images, H, M, E]` to `[B, H, images * M, E]`."""
            return x.unflatten(0, pixels.shape[:2]).transpose(1, 2).flatten(2, 3)

        layers = []
        for layer in self.blk:
            if isinstance(layer, CrossAttentionLayer):
                yield 0
            with visiting(layer):
                if isinstance(layer, CrossAttentionLayer):
                    kv = KeyValues(*layer.cross_attention_kv(features))
                    layers.append(kv.map(side_by_side) if tokens is None else layer.attend.compact(kv))
        yield layers

    def decoder(self, batch: ForwardBatch) -> Tensor:
        text, images = batch.text, batch.images
        x, rotation = self.token_embd(batch.ids), rotations(batch.positions, self.text_config)
        layers = [
            layer
            for layer in self.blk
            if images is not None or isinstance(layer, SelfAttentionLayer) or in_group(layer)
        ]
        by_triton = fused_gpu.takes(batch, x)
        parts, x = fused.grouped(layers, x) if text.layers else layers, widened(x)
        # The marks serve layers that are compiled one by one.
        visible = varying(text.visible, *range(text.visible.ndim))
        context = varying(batch.positions, 0, 1), varying(rotation, 0, 1), visible
        text_kv, image_kv = iter(text.layers), iter(images.layers if images else [])
        for part in parts:
            if by_triton and isinstance(part, SelfAttentionLayer) and fused_gpu.can_fuse(part):
                x = fused_gpu.self_attention_layer(part, x, batch.positions, rotation, next(text_kv), text)
            elif isinstance(part, SelfAttentionLayer):
                x = part(varying(x, 0, 1), *context, sized_alike(next(text_kv, None), text), text.slots)
            elif isinstance(part, list) and isinstance(part[0], SelfAttentionLayer):
                x = fused.self_attention_layers(part, x, *context, [next(text_kv) for _ in part], text.slots)
            elif images is None:
                with visiting(part):  # type: ignore[arg-type]
                    pass
            elif by_triton and fused_gpu.can_fuse(part):
                x = fused_gpu.cross_attention_layer(part, x, next(image_kv), images)
            elif isinstance(part, list):
                x = fused.cross_attention_layer(part[0], x, next(image_kv), images.visible, images.slots)
            else:
                x = part(varying(x, 0, 1), sized_alike(next(image_kv), images), images.visible, images.slots)
        if batch.logit_indices is not None:
            x = x[torch.arange(x.shape[0], device=x.device), batch.logit_indices.to(x.device)][:, None]
        logits = fused_gpu.logits(self.output_norm, self.output, x) if by_triton else None
        return self.output(normed(self.output_norm, x)).float() if logits is None else logits


def __getattr__(name: str) -> Any:
    """diffusers recorded this path for the first release's `MllamaModel`, in other people's saved pipelines."""
    if name == "MllamaModel":
        return importlib.import_module("mllama_gguf").MllamaModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
