"""The whole network, behind one `forward`."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils import BaseOutput
from torch import Tensor, nn

from mllama_gguf.dynamo import mark_dynamic, room_for_variants
from mllama_gguf.engine.batch import ForwardBatch, KeyValues, KVView, image_token_mask, uncached_batch
from mllama_gguf.mllama.backends import cpu, triton
from mllama_gguf.mllama.config import TextConfig, VisionConfig
from mllama_gguf.mllama.float16 import normed, widened
from mllama_gguf.mllama.regions import sized_alike
from mllama_gguf.mllama.text import CrossAttentionLayer, SelfAttentionLayer, rotations
from mllama_gguf.mllama.training import Checkpointing, causal_lm_loss
from mllama_gguf.mllama.vision import VisionTower
from mllama_gguf.packing.hooks import in_group, visiting

# An image's encoding, in parts. Each yields the number of tiles that it took through a layer, which measures its work.
# The last yields each cross-attention layer's keys and values.
Encoding = Iterator[int | list[KeyValues]]

# Keywords of transformers' forward that peft and collators pass, though they ask for nothing.
_UNUSED = "inputs_embeds", "output_attentions", "position_ids", "past_key_values", "cache", "cross_attention_states"


@dataclass
class MllamaModelOutput(BaseOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    image_features: Tensor | None = None
    image_kv: list[KeyValues] | None = None
    encoding: Encoding | None = None
    tiles_done: int | None = None


class Mllama(Checkpointing):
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
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        num_items_in_batch: int | Tensor | None = None,
        return_dict: bool | None = None,
        batch: ForwardBatch | None = None,
        image_tokens: Tensor | None = None,
        in_parts: bool = False,
        encoding: Encoding | None = None,
        **others: Any,
    ) -> MllamaModelOutput | tuple[Any, ...]:
        """Given a processor's output, return float32 `logits` `[B, S, vocabulary]`.

        Images with no text give their `image_features` `[B, N, T, P, D]`, which are the projector's output.

        Args:
            labels: `[B, S]`, not shifted, for the `loss`. It leaves out -100, and the image token, which has no logit.
            logits_to_keep: Only so many of the last tokens get logits, or those at these indices. 0 is all.
            output_hidden_states: Also return each layer's input, and then the normed last output.
            num_items_in_batch: What the summed loss is divided by, in place of the number of labels.
            return_dict: False returns a tuple.

        The engine and the exporter do all their work through this method too, in forms that are not public:

        - A `batch` gives `logits`.
        - An image with `image_tokens` `[M]`, which leave out its empty tiles, gives their `image_kv`.
        - With `in_parts`, that gives an `encoding` instead. Each call with it does one part and gives its
          `tiles_done`, or for the last, the `image_kv`.
        """
        for name, value in others.items():
            if name != "use_cache" and not (name in _UNUSED and (value is None or value is False)):
                raise TypeError(f"MllamaModel.forward() does not support the keyword argument {name!r}")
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
                given = pixel_values, aspect_ratio_ids, aspect_ratio_mask
                if input_ids is None and image_tokens is None and not in_parts:
                    features = self.image_features(*given)
                    return (features,) if return_dict is False else MllamaModelOutput(image_features=features)
                parts = self.encode_images(*given, image_tokens, in_parts)
                if in_parts:
                    return MllamaModelOutput(encoding=parts)
                image_kv: Any = list(parts)[-1]
                if image_tokens is not None:
                    return MllamaModelOutput(image_kv=image_kv)
                if cross_attention_mask is None:
                    raise ValueError("pixel_values needs input_ids and a cross_attention_mask.")
                images = KVView(image_kv, image_token_mask(cross_attention_mask, self.tower.config.tile_tokens))
            if input_ids is None:
                raise ValueError("The model needs input_ids.")

            states: list[Tensor] | None = [] if output_hidden_states else None
            logits = self.decoder(uncached_batch(input_ids, attention_mask, images), states, logits_to_keep)
            loss = None if labels is None else causal_lm_loss(logits, labels, self.text_config, num_items_in_batch)
            output = MllamaModelOutput(loss, logits, tuple(states) if states else None)
            return output.to_tuple() if return_dict is False else output

    def image_features(self, pixels: Tensor, aspect_ids: Tensor, real_tiles: Tensor) -> Tensor:
        features = self.tower(*_tower_inputs(pixels, aspect_ids, real_tiles)).flatten(1, 2)
        return self.tower.multiply(self.mm, features).view(*pixels.shape[:3], self.tower.config.tile_tokens, -1)

    def encode_images(
        self, pixels: Tensor, aspect_ids: Tensor, real_tiles: Tensor, tokens: Tensor | None, in_parts: bool
    ) -> Encoding:
        """The tower, the projector, and each cross-attention layer's KV. On a CPU, floats go a tile at a time."""
        inputs = _tower_inputs(pixels, aspect_ids, real_tiles)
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
                    kv = KeyValues(*self.checkpointed(layer.cross_attention_kv, features))
                    layers.append(kv.map(side_by_side) if tokens is None else layer.attend.compact(kv))
        yield layers

    def decoder(self, batch: ForwardBatch, states: list[Tensor] | None = None, keep: int | Tensor = 0) -> Tensor:
        """The logits. Without a KV cache, `states` gains the hidden states, and `keep` is `logits_to_keep`."""
        text, images, dtype = batch.text, batch.images, self.output_norm.weight.dtype
        x, rotation = self.token_embd(batch.ids), rotations(batch.positions, self.text_config)
        if x.dtype != dtype:  # peft's `prepare_model_for_kbit_training` casts only the parameters.
            x = x.to(dtype)
        layers = [
            layer
            for layer in self.blk
            if images is not None or isinstance(layer, SelfAttentionLayer) or in_group(layer)
        ]
        by_triton = triton.takes(batch, x)
        parts, x = cpu.grouped(layers, x) if text.layers else layers, widened(x)
        # The marks serve layers that are compiled one by one.
        visible = mark_dynamic(text.visible, *range(text.visible.ndim))
        context = mark_dynamic(batch.positions, 0, 1), mark_dynamic(rotation, 0, 1), visible
        text_kv, image_kv = iter(text.layers), iter(images.layers if images else [])
        for part in parts:
            if states is not None and (images is not None or isinstance(part, SelfAttentionLayer)):
                states.append(x.to(dtype))
            if by_triton and isinstance(part, SelfAttentionLayer) and triton.can_fuse(part):
                x = triton.self_attention_layer(part, x, batch.positions, rotation, next(text_kv), text)
            elif isinstance(part, SelfAttentionLayer):
                kv = sized_alike(next(text_kv, None), text)
                x = self.checkpointed(part, mark_dynamic(x, 0, 1), *context, kv, text.slots)
            elif isinstance(part, list) and isinstance(part[0], SelfAttentionLayer):
                x = cpu.self_attention_layers(part, x, *context, [next(text_kv) for _ in part], text.slots)
            elif images is None:
                with visiting(part):  # type: ignore[arg-type]
                    pass
            elif by_triton and triton.can_fuse(part):
                x = triton.cross_attention_layer(part, x, next(image_kv), images)
            elif isinstance(part, list):
                x = cpu.cross_attention_layer(part[0], x, next(image_kv), images.visible, images.slots)
            else:
                kv = sized_alike(next(image_kv), images)
                x = self.checkpointed(part, mark_dynamic(x, 0, 1), kv, images.visible, images.slots)
        if states is not None:
            states.append(normed(self.output_norm, x))
        if batch.logit_indices is not None:
            x = x[torch.arange(x.shape[0], device=x.device), batch.logit_indices.to(x.device)][:, None]
        elif isinstance(keep, Tensor):
            x = x[:, keep.to(x.device)]
        elif keep:
            x = x[:, -keep:]
        logits = triton.logits(self.output_norm, self.output, x) if by_triton else None
        return self.output(normed(self.output_norm, x)).float() if logits is None else logits


def _tower_inputs(pixels: Tensor, aspect_ids: Tensor, real_tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # A place without an image counts as one real tile, so that its attention has keys. No text attends to it.
    real_tiles = real_tiles.bool() | (torch.arange(pixels.shape[2], device=pixels.device) == 0)
    return pixels.flatten(0, 1), aspect_ids.flatten(), real_tiles.flatten(0, 1)


def __getattr__(name: str) -> Any:
    """diffusers recorded this path for the first release's `MllamaModel`, in other people's saved pipelines."""
    if name == "MllamaModel":
        return importlib.import_module("mllama_gguf").MllamaModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
