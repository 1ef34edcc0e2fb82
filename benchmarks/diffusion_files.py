"""The files of diffusion pipelines, with published shapes and names, and random weights."""

import re
import string
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import diffusers
import torch
from gguf import GGMLQuantizationType as Q
from gguf import TokenType
from safetensors.torch import save_file

from harness import ROOT, import_from
from random_weights import write_gguf

_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d")


def _support(name: str) -> ModuleType:
    import_from(ROOT / "examples", "toy")  # The tests' helpers use it.
    return import_from(ROOT / "tests", f"support.{name}")


def empty_transformer(class_name: str, config: Mapping[str, Any]) -> diffusers.ModelMixin:
    with torch.device("meta"):
        return getattr(diffusers, class_name)(**config)


def write_transformer(file: Path, model: diffusers.ModelMixin) -> None:
    """The blocks' matrices are in Q4_K, and the others in F16."""

    def qtype(name: str, weight: torch.Tensor) -> Q:
        return Q.F32 if weight.ndim != 2 else Q.Q4_K if _BLOCK.search(name) else Q.F16

    state = _support("loose_files").original(model)
    entries = [(name, tuple(weight.shape), qtype(name, weight)) for name, weight in state.items()]
    write_gguf(file, {"general.architecture": "diffusion"}, entries)


def write_vae(file: Path, name: str) -> None:
    vaes = _support("vaes")
    class_name, _, published = vaes.VAES[name]
    torch.manual_seed(0)
    save_file(vaes.original(getattr(diffusers, class_name)(**published)), file)


def write_t5(file: Path, blocks: int) -> None:
    width, ffn, heads, buckets, pieces, vocabulary = 4096, 10240, 64, 32, 32000, 32128
    entries = [("token_embd", (vocabulary, width), Q.Q8_0), ("enc.blk.0.attn_rel_b", (buckets, heads), Q.F32)]
    entries.append(("enc.output_norm", (width,), Q.F32))
    for index in range(blocks):
        entries += [(f"enc.blk.{index}.{part}_norm", (width,), Q.F32) for part in ("attn", "ffn")]
        entries += [(f"enc.blk.{index}.attn_{part}", (width, width), Q.Q4_K) for part in "qkvo"]
        entries += [(f"enc.blk.{index}.ffn_{part}", (ffn, width), Q.Q4_K) for part in ("gate", "up")]
        entries.append((f"enc.blk.{index}.ffn_down", (width, ffn), Q.Q8_0 if index % 6 == 0 else Q.Q4_K))

    tokens = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters]
    tokens += [f"▁word{index}" for index in range(len(tokens), pieces)]
    tokens += [f"[PAD{index}]" for index in range(pieces, vocabulary)]
    types = [TokenType.CONTROL, TokenType.CONTROL, TokenType.UNKNOWN, *[TokenType.NORMAL] * (pieces - 3)]
    keys = {
        "general.architecture": "t5encoder",
        "t5encoder.context_length": 512,
        "t5encoder.embedding_length": width,
        "t5encoder.feed_forward_length": ffn,
        "t5encoder.block_count": blocks,
        "t5encoder.attention.head_count": heads,
        "t5encoder.attention.key_length": width // heads,
        "t5encoder.attention.relative_buckets_count": buckets,
        "tokenizer.ggml.model": "t5",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-10.0] * vocabulary,
        "tokenizer.ggml.token_type": [*map(int, types), *[int(TokenType.UNUSED)] * (vocabulary - pieces)],
    }
    write_gguf(file, keys, [(f"{name}.weight", shape, qtype) for name, shape, qtype in entries])
