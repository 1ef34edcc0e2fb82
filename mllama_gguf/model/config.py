"""The model's sizes, read from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from mllama_gguf.loaders import Checkpoint

MAX_LAYERS = 256  # The 90B has 100.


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
    norm_eps: float
    rope_frequencies: Sequence[float]  # Not a buffer, which `.to(dtype)` would round.

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        keys, tensors = checkpoint.metadata, checkpoint.tensors
        width, heads = keys.size("mllama.embedding_length"), keys.size("mllama.attention.head_count")
        kv_heads = keys.size("mllama.attention.head_count_kv", heads)
        if width % (2 * heads) or heads % kv_heads:
            raise keys.error(f"{heads} heads and {kv_heads} key heads do not fit a width of {width}")
        layers = keys.size("mllama.block_count", limit=MAX_LAYERS)
        cross_layers = sorted(set(keys.get_list("mllama.attention.cross_attention_layers", int)))
        if not 0 < len(cross_layers) < layers or cross_layers[0] < 0 or cross_layers[-1] >= layers:
            raise keys.error(f"the cross-attention layers {cross_layers[:32]} do not fit {layers} layers")
        if "output.weight" not in tensors:
            raise keys.error("the tensor output.weight is missing")

        head_size = width // heads
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies = 1 / keys.positive("mllama.rope.freq_base", 500000.0) ** exponents
        if divisors := tensors.get("rope_freqs.weight"):  # The file's only record of rope scaling.
            if divisors.shape != frequencies.shape:
                raise keys.error(f"rope_freqs.weight has the shape {divisors.shape}, expected ({head_size // 2},)")
            frequencies /= divisors.floats()

        return cls(
            vocab_size=tensors["output.weight"].shape[0],
            embedding_rows=tensors["token_embd.weight"].shape[0],
            width=width,
            ffn_width=keys.size("mllama.feed_forward_length"),
            layers=layers,
            cross_layers=cross_layers,
            heads=heads,
            kv_heads=kv_heads,
            norm_eps=keys.positive("mllama.attention.layer_norm_rms_epsilon", 1e-5),
            rope_frequencies=frequencies.tolist(),
        )


@dataclass(frozen=True)
class VisionConfig:
    width: int
    ffn_width: int
    layers: int
    global_layers: int
    taps: Sequence[int]  # The layers whose inputs join the final features.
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
    def read(cls, checkpoint: Checkpoint) -> Self:
        keys = checkpoint.metadata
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
        if not config.taps or config.taps[0] < 0 or config.taps[-1] >= config.layers:
            raise keys.error(f"the intermediate layers {config.taps[:32]} do not fit {config.layers} vision layers")
        return config
