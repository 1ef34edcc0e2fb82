"""The MLlama network. Pure tensor code, shared by eager, compiled and exported use.

Attributes carry the names of the GGUF tensors. Comments give shapes in these letters:

    B batch           S new tokens        W keys attended to (the window)
    N images          T tiles             P tokens of a tile           M image tokens, over all tiles
    D width           H query heads       K key heads                  E head size
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from diffusers.utils import BaseOutput
from torch import Tensor, nn

from mllama_gguf.dynamo import generate_no_code, room_for_variants
from mllama_gguf.engine.batch import ForwardBatch, KeyValues, KVView, image_token_mask, uncached_batch
from mllama_gguf.errors import USE_LOAD_MODEL
from mllama_gguf.mllama import planner
from mllama_gguf.mllama.backends import fused_decoder
from mllama_gguf.mllama.config import TextConfig, VisionConfig
from mllama_gguf.mllama.text import CrossAttentionLayer, SelfAttentionLayer, rotations
from mllama_gguf.mllama.training import Checkpointing, causal_lm_loss
from mllama_gguf.mllama.vision import VisionTower
from mllama_gguf.packing.float16 import affine, normed, widened
from mllama_gguf.packing.offload import visiting

# Keywords of transformers' forward that peft and collators pass, though they ask for nothing.
_UNUSED = "inputs_embeds", "output_attentions", "position_ids", "past_key_values", "cache", "cross_attention_states"


@dataclass
class MllamaModelOutput(BaseOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    image_features: Tensor | None = None
    image_kv: list[KeyValues] | None = None


class Mllama(Checkpointing):
    """Its methods other than `forward` serve the package's other parts, and are not public."""

    allows_int8 = False  # For the planner, on the projector.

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

    @property
    def cross_layers(self) -> list[CrossAttentionLayer]:
        return [layer for layer in self.blk if isinstance(layer, CrossAttentionLayer)]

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
        part: Callable[[], Any] | None = None,
        **others: Any,
    ) -> MllamaModelOutput | tuple[Any, ...]:
        """Given a processor's output, return float32 `logits` `[B, S, vocabulary]`.

        Images with no text give their `image_features` `[B, N, T, P, D]`, which are the projector's output.

        Args:
            labels: `[B, S]`, not shifted, for the `loss`. It leaves out -100, padding and the image token.
            logits_to_keep: Only so many of the last tokens get logits, or those at these indices. 0 is all.
            output_hidden_states: Also return each layer's input, and then the normed last output.
            num_items_in_batch: What the summed loss is divided by, in place of the number of labels.
            return_dict: False returns a tuple.

        The last three keywords are the engine's and the exporter's, and are not public. A `batch` takes the place of
        `input_ids`, and brings its KV caches. With `image_tokens` `[M]`, an image gives those tokens' `image_kv`. A
        `part` of an image's encoding is called, so that compiling the model compiles it.
        """
        _refuse(others)
        if part is not None:
            return part()
        features = None
        with room_for_variants():
            if pixel_values is not None:
                features = self.image_features(pixel_values, aspect_ratio_ids, aspect_ratio_mask, image_tokens)
            if input_ids is not None:
                batch = uncached_batch(input_ids, attention_mask, self.image_view(features, cross_attention_mask))

            if batch is not None:
                logits, states = self.decoder(batch, logits_to_keep, bool(output_hidden_states))
                loss = None
                if labels is not None:
                    mask = None if attention_mask is None else _wanted(attention_mask, None, logits_to_keep)
                    loss = causal_lm_loss(logits, labels, mask, self.text_config, num_items_in_batch)
                output = MllamaModelOutput(loss, logits, states)
            elif features is None:
                raise ValueError("The model needs input_ids.")
            elif image_tokens is None:
                output = MllamaModelOutput(image_features=features.unflatten(2, (-1, self.tower.config.tile_tokens)))
            else:
                output = MllamaModelOutput(image_kv=self.image_kv(features.flatten(0, 1), compact=True))
        return output.to_tuple() if return_dict is False else output

    def image_features(
        self, pixels: Tensor, aspect_ids: Tensor | None, real_tiles: Tensor | None, tokens: Tensor | None
    ) -> Tensor:
        """`[B, N, M, D]`, of all the tiles' tokens or of these."""
        if aspect_ids is None or real_tiles is None:
            raise ValueError("pixel_values needs aspect_ratio_ids and aspect_ratio_mask.")
        # An image is an entry of the batch, so that the others do not change its rounding.
        x = self.tower(pixels.flatten(0, 1), aspect_ids.flatten(), real_tiles.flatten(0, 1)).flatten(1, 2)
        if tokens is not None:
            x = x[:, tokens.to(x.device)]
        return self.project(x).unflatten(0, pixels.shape[:2])

    def project(self, x: Tensor) -> Tensor:
        """The projector's output, for the tower's `[N, M, D * (1 + taps)]`."""
        dtype = self.tower.class_embd.dtype
        out = affine(self.mm, x, dtype, partial(planner.image_linear, self, self.mm))
        return out.half() if dtype == torch.float16 else out

    def image_kv(self, features: Tensor, *, compact: bool = False) -> list[KeyValues]:
        """Each cross-attention layer's, `[N, K, M, E]`, for `features` `[N, M, D]`."""
        layers = []
        for layer in self.blk:
            with visiting(layer):
                if isinstance(layer, CrossAttentionLayer):
                    kv = KeyValues(*self.checkpointed(layer.cross_attention_kv, features))
                    layers.append(layer.attend.compact(kv) if compact else kv)
        return layers

    def image_view(self, features: Tensor | None, cross_attention_mask: Tensor | None) -> KVView | None:
        """With each row's images side by side, `[B, K, N * M, E]`."""
        if features is None:
            return None
        if cross_attention_mask is None:
            raise ValueError("pixel_values needs input_ids and a cross_attention_mask.")
        layers = self.image_kv(features.flatten(0, 1))
        for index, kv in enumerate(layers):
            layers[index] = kv.map(lambda x: x.unflatten(0, features.shape[:2]).transpose(1, 2).flatten(2, 3))
        return KVView(layers, image_token_mask(cross_attention_mask, self.tower.config.tile_tokens))

    def decoder(
        self, batch: ForwardBatch, logits_to_keep: int | Tensor = 0, keeps_states: bool = False
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """The logits, and if they are kept, the hidden states."""
        dtype, states = self.output_norm.weight.dtype, []
        x = self.token_embd(batch.ids).to(dtype)  # peft's `prepare_model_for_kbit_training` casts only parameters.
        if batch.planned is not None:
            generate_no_code()
            return self.head(_wanted(fused_decoder.run(x, batch.planned.handle), batch.logit_indices, 0)), None
        rotation = rotations(batch.positions, self.text_config)
        steps, head = planner.plan(self, batch, x)

        x = widened(x)
        for step in steps:
            if keeps_states and step.layers:
                states.append(x.to(dtype))
            x = step.run(x, rotation)
        hidden_states = (*states, normed(self.output_norm, x)) if keeps_states else None
        return head(_wanted(x, batch.logit_indices, logits_to_keep)), hidden_states

    def head(self, x: Tensor) -> Tensor:
        return self.output(normed(self.output_norm, x)).float()


def _wanted(x: Tensor, of_each_row: Tensor | None, of_all: int | Tensor) -> Tensor:
    """The tokens of `x` `[B, S, ...]` that get logits."""
    if of_each_row is not None:
        return x[torch.arange(x.shape[0], device=x.device), of_each_row.to(x.device)][:, None]
    if isinstance(of_all, Tensor):
        return x[:, of_all.to(x.device)]
    return x[:, -of_all:] if of_all else x


def _refuse(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name != "use_cache" and not (name in _UNUSED and (value is None or value is False)):
            raise TypeError(f"MllamaModel.forward() does not support the keyword argument {name!r}. {USE_LOAD_MODEL}")
