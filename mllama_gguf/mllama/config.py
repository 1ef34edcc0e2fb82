"""The model's sizes, read from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from mllama_gguf.loaders.decoder import MAX_LAYERS, DecoderSizes, rope_frequencies
from mllama_gguf.mllama.checkpoint import Checkpoint


@dataclass(frozen=True)
class TextConfig:
    vocab_size: int
    embedding_rows: int  # More than vocab_size: the image token has an embedding but no logit.
    width: int
    ffn_width: int
    layers: int
    cross_layers: Sequence[int]
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope_frequencies: Sequence[float]  # Not a buffer, which `.to(dtype)` would round.
    tied_output: bool = False

    def token_bytes(self, dtype: torch.dtype) -> int:
        """Of one token in the KV cache."""
        return 2 * self.kv_heads * self.head_size * (self.layers - len(self.cross_layers)) * dtype.itemsize

    def image_token_bytes(self, dtype: torch.dtype) -> int:
        """Of one token in the image cache."""
        return 2 * self.kv_heads * self.head_size * len(self.cross_layers) * dtype.itemsize

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        keys, tensors, prefix = checkpoint.metadata, checkpoint.tensors, checkpoint.architecture
        sizes, cross_layers = DecoderSizes.read(keys), []
        layers = sizes.layers
        if prefix == "mllama":
            cross_layers = sorted(set(keys.get_list("mllama.attention.cross_attention_layers", int)))
            if not 0 < len(cross_layers) < layers or cross_layers[0] < 0 or cross_layers[-1] >= layers:
                raise keys.error(f"the cross-attention layers {cross_layers[:32]} do not fit {layers} layers")

        if "token_embd.weight" not in tensors:
            raise checkpoint.tensor_error("token_embd.weight", "is missing")
        rows = tensors["token_embd.weight"].shape[0]
        vocab_size = tensors.get("output.weight", tensors["token_embd.weight"]).shape[0]
        if max(vocab_size, len(keys.get_list("tokenizer.ggml.tokens", str, []))) > rows:
            raise checkpoint.tensor_error("token_embd.weight", f"has {rows} rows, too few for the vocabulary")

        base = 500000.0 if prefix == "mllama" else 10000.0
        return cls(
            vocab_size=vocab_size,
            embedding_rows=rows,
            **sizes._asdict(),
            cross_layers=cross_layers,
            norm_eps=keys.positive(f"{prefix}.attention.layer_norm_rms_epsilon", 1e-5),
            rope_frequencies=rope_frequencies(keys, tensors, sizes.head_size, base).tolist(),
            tied_output=prefix == "llama" and "output.weight" not in tensors,
        )


@dataclass(frozen=True)
class VisionConfig:
    width: int
    ffn_width: int
    layers: int
    global_layers: int
    taps: Sequence[int]  # The layers whose inputs join the final features. One past the last is its output.
    heads: int
    norm_eps: float
    tile_size: int
    patch_size: int
    max_tiles: int
    alike_empty_tiles: bool = True  # Whether one empty tile can stand for all of an image's empty tiles.

    @property
    def tile_tokens(self) -> int:
        return (self.tile_size // self.patch_size) ** 2 + 1

    @property
    def grids(self) -> list[tuple[int, int]]:
        """The (rows, columns) of aspect ids 1, 2, and so on. Id 0 means no image."""
        return [(r, c) for r in range(1, self.max_tiles + 1) for c in range(1, self.max_tiles // r + 1)]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self | None:
        if checkpoint.vision is None:
            return None
        keys = checkpoint.vision.metadata
        config = cls(
            width=keys.size("mllama.vision.embedding_length"),
            ffn_width=keys.size("mllama.vision.feed_forward_length"),
            layers=keys.size("mllama.vision.block_count", limit=MAX_LAYERS),
            global_layers=keys.size("mllama.vision.global.block_count", limit=MAX_LAYERS),
            taps=sorted(set(keys.get_list("mllama.vision.intermediate_layers_indices", int))),
            heads=keys.size("mllama.vision.attention.head_count"),
            norm_eps=keys.positive("mllama.vision.attention.layer_norm_epsilon", 1e-5),
            tile_size=keys.size("mllama.vision.image_size", limit=4096),
            patch_size=keys.size("mllama.vision.patch_size"),
            max_tiles=keys.size("mllama.vision.max_num_tiles", 4, limit=16),
        )
        if config.width % config.heads:
            raise keys.error(f"{config.heads} vision heads do not fit a width of {config.width}")
        if config.tile_size % config.patch_size:
            raise keys.error(f"patches of {config.patch_size} pixels do not fit tiles of {config.tile_size}")
        if not config.taps or config.taps[0] < 0 or config.taps[-1] > config.layers:
            raise keys.error(f"the intermediate layers {config.taps[:32]} do not fit {config.layers} vision layers")
        return config
