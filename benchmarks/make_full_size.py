"""Write a GGUF with the tensors, shapes and types of Llama 3.2 Vision in Q4_K_M, and random weights.

    python benchmarks/make_full_size.py OUT.gguf [--size 11b|90b] [--hollow]

It measures speed and memory. Its answers are noise, and its vocabulary has the real size but made-up words.
--hollow leaves the matrices as holes of zeros, which take no disk.
"""

import itertools
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, TokenType
from tokenizers.pre_tokenizers import ByteLevel

from harness import Rows, main
from random_weights import Entry, random_tensor, write_gguf

F32, F16, Q4_K, Q6_K = (GGMLQuantizationType[name] for name in ("F32", "F16", "Q4_K", "Q6_K"))
KV, VOCABULARY = 1024, 128256
V_WIDTH, V_FFN, V_LAYERS, V_GLOBAL, V_TOKENS, TAPS = 1280, 5120, 32, 8, 1601, [3, 7, 15, 23, 30]
TILES_BY_ASPECT_ID = [0, 1, 2, 3, 4, 2, 4, 3, 4]
SPECIAL = {
    128000: "<|begin_of_text|>",
    128001: "<|end_of_text|>",
    128004: "<|finetune_right_pad_id|>",
    128006: "<|start_header_id|>",
    128007: "<|end_header_id|>",
    128008: "<|eom_id|>",
    128009: "<|eot_id|>",
    128256: "<|image|>",
}


class Size(NamedTuple):
    width: int
    ffn: int
    layers: int

    @property
    def cross_layers(self) -> list[int]:
        return list(range(3, self.layers, 5))


SIZES = {"11b": Size(4096, 14336, 40), "90b": Size(8192, 28672, 100)}


def mixed(index: int, layers: int) -> GGMLQuantizationType:
    """Q4_K_M gives 6 bits to the first and last eighth of the layers, and to every third between."""
    eighth = layers // 8
    return Q6_K if index < eighth or index >= 7 * eighth or (index - eighth) % 3 == 2 else Q4_K


def text_tensors(size: Size) -> Iterator[Entry]:
    width, ffn, layers = size
    yield "token_embd.weight", (VOCABULARY + 8, width), Q4_K
    yield "output.weight", (VOCABULARY, width), Q6_K
    yield "output_norm.weight", (width,), F32
    yield "rope_freqs.weight", (64,), F32
    for index in range(layers):
        vectors = {"attn_norm.weight": width, "ffn_norm.weight": width}
        matrices = {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
        if index in size.cross_layers:
            vectors |= {"cross_attn_attn_gate": 1, "cross_attn_mlp_gate": 1}
            vectors |= {"cross_attn_q_norm.weight": 128, "cross_attn_k_norm.weight": 128}
            names = [f"cross_attn_{letter}_proj" for letter in "qkvo"]
        else:
            names = ["attn_q", "attn_k", "attn_v", "attn_output"]
        matrices |= {name: (rows, width) for name, rows in zip(names, (width, KV, KV, width), strict=True)}
        for name, length in vectors.items():
            yield f"blk.{index}.{name}", (length,), F32
        for name, shape in matrices.items():
            yield f"blk.{index}.{name}.weight", shape, mixed(index, layers) if name in ("attn_v", "ffn_down") else Q4_K


def vision_tensors(width: int) -> Iterator[Entry]:
    yield "mm.0.weight", (width, V_WIDTH * (1 + len(TAPS))), F16
    yield "mm.0.bias", (width,), F32
    yield "v.patch_embd.weight", (V_WIDTH, 3, 14, 14), F16
    for name in ("class_embd", "pre_ln.weight", "pre_ln.bias", "post_ln.weight", "post_ln.bias"):
        yield f"v.{name}", (V_WIDTH,), F32
    for name, shape in {
        "position_embd": (V_TOKENS, V_WIDTH),
        "tile_position_embd": (9, 4 * V_TOKENS * V_WIDTH),
        "pre_tile_position_embd": (9, 4 * V_WIDTH),
        "post_tile_position_embd": (9, 4 * V_WIDTH),
    }.items():
        yield f"v.{name}.weight", shape, F32
        yield f"v.{name}.gate", (1,), F32
    layers = [f"v.blk.{i}" for i in range(V_LAYERS)] + [f"v.global.blk.{i}" for i in range(V_GLOBAL)]
    for index, layer in enumerate(layers):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            yield f"{layer}.{name}.weight", (V_WIDTH, V_WIDTH), mixed(index, len(layers)) if name == "attn_v" else F16
        yield f"{layer}.ffn_up.weight", (V_FFN, V_WIDTH), F16
        yield f"{layer}.ffn_down.weight", (V_WIDTH, V_FFN), F16
        yield f"{layer}.ffn_up.bias", (V_FFN,), F32
        for name in ("ffn_down.bias", "attn_norm.weight", "attn_norm.bias", "ffn_norm.weight", "ffn_norm.bias"):
            yield f"{layer}.{name}", (V_WIDTH,), F32
        if index >= V_LAYERS:
            yield f"{layer}.attn_gate", (1,), F32
            yield f"{layer}.ffn_gate", (1,), F32


def vocabulary() -> tuple[list[str], list[str], list[str]]:
    """The ordinary tokens, their merges, and the special tokens that follow them."""
    spellings = itertools.chain.from_iterable(
        itertools.product(string.ascii_lowercase + "Ġ", repeat=n) for n in (2, 3, 4)
    )
    words = ["".join(letters) for letters in itertools.islice(spellings, 128000 - 256)]
    merges = [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))][:280147]
    special = [SPECIAL.get(index, f"<|reserved_{index}|>") for index in range(128000, VOCABULARY + 1)]
    return [*sorted(ByteLevel.alphabet()), *words], merges, special


def tokenizer_keys() -> dict[str, Any]:
    ordinary, merges, special = vocabulary()
    keys = {
        "model": "gpt2",
        "pre": "llama-bpe",
        "tokens": ordinary + special,
        "token_type": [TokenType.NORMAL] * len(ordinary) + [TokenType.CONTROL] * len(special),
        "scores": [float(index) for index in range(VOCABULARY + 1)],
        "merges": merges,
        "bos_token_id": 128000,
        "eos_token_id": 128009,
        "eos_token_ids": [128001, 128008, 128009],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def model_keys(size: Size) -> dict[str, Any]:
    keys = {
        "attention.cross_attention_layers": size.cross_layers,
        "attention.head_count": size.width // 128,
        "attention.head_count_kv": 8,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "block_count": size.layers,
        "context_length": 131072,
        "embedding_length": size.width,
        "feed_forward_length": size.ffn,
        "rope.dimension_count": 128,
        "rope.freq_base": 500000.0,
        "vocab_size": VOCABULARY,
        "vision.attention.head_count": 16,
        "vision.attention.layer_norm_epsilon": 1e-5,
        "vision.block_count": V_LAYERS,
        "vision.embedding_length": V_WIDTH,
        "vision.feed_forward_length": V_FFN,
        "vision.global.block_count": V_GLOBAL,
        "vision.image_size": 560,
        "vision.intermediate_layers_indices": TAPS,
        "vision.max_num_tiles": 4,
        "vision.num_channels": 3,
        "vision.patch_size": 14,
    }
    general = {"general.architecture": "mllama", "general.file_type": 15}
    return general | {f"mllama.{key}": value for key, value in keys.items()}


def write(out: Path, size: Size, *, hollow: bool) -> None:
    def values(rng: np.random.Generator, name: str, shape: tuple, qtype: GGMLQuantizationType) -> np.ndarray | None:
        if hollow and len(shape) > 1:
            return None
        data = random_tensor(rng, name, shape, qtype)
        if "tile_position" in name and len(shape) > 1:  # As in Meta's checkpoints, empty tiles have no embedding.
            for row, tiles in zip(data.reshape(9, 4, -1), TILES_BY_ASPECT_ID, strict=True):
                row[tiles:] = 0
        return data

    write_gguf(out, model_keys(size) | tokenizer_keys(), [*text_tensors(size), *vision_tensors(size.width)], values)


def make_full_size(out: Path, *, size: Literal["11b", "90b"] = "11b", hollow: bool = False) -> Rows:
    if out.exists():
        raise SystemExit(f"{out} already exists.")
    write(out, SIZES[size], hollow=hollow)
    yield {"File": out, "GB": out.stat().st_size / 1e9}


if __name__ == "__main__":
    raise SystemExit(main(make_full_size))
