"""The files of diffusion pipelines, with published shapes and names, and random weights."""

import re
import string
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import diffusers
import torch
import transformers
from gguf import GGMLQuantizationType as Q
from gguf import TokenType
from safetensors.torch import save_file

from harness import ROOT, cache_pages, import_from
from make_full_size import mixed
from random_weights import write_gguf

_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d")


def _support(name: str) -> ModuleType:
    import_from(ROOT / "examples", "toy")  # The tests' helpers use it.
    return import_from(ROOT / "tests", f"support.{name}")


def made(file: Path, write: Callable[..., None], *args: Any) -> Path:
    """Written unless it is there, and in the page cache."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write(file, *args)
    cache_pages(file)
    return file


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


def random_vae(name: str) -> diffusers.ModelMixin:
    class_name, _, published = _support("vaes").VAES[name]
    torch.manual_seed(0)
    return getattr(diffusers, class_name)(**published).eval()


def write_vae(file: Path, name: str) -> None:
    save_file(_support("vaes").original(random_vae(name)), file)


def write_clip_l(file: Path) -> None:
    config = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    state = transformers.CLIPTextModel(config).half().state_dict()
    save_file({f"text_model.{name.removeprefix('text_model.')}": weight for name, weight in state.items()}, file)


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


def write_qwen3(file: Path) -> None:
    """Qwen3-4B in Q4_K_M, with a few words in a vocabulary of the real size."""
    width, ffn, layers, heads, kv_heads, head, vocabulary = 2560, 9728, 36, 32, 8, 128, 151936
    vectors = {"attn_norm": width, "ffn_norm": width, "attn_q_norm": head, "attn_k_norm": head}
    matrices = {"attn_q": (heads * head, width), "attn_output": (width, heads * head), "ffn_down": (width, ffn)}
    matrices |= dict.fromkeys(["attn_k", "attn_v"], (kv_heads * head, width))
    matrices |= dict.fromkeys(["ffn_gate", "ffn_up"], (ffn, width))
    entries = [("token_embd", (vocabulary, width), Q.Q6_K), ("output_norm", (width,), Q.F32)]
    for index in range(layers):
        types = dict.fromkeys(["attn_v", "ffn_down"], mixed(index, layers))
        entries += [(f"blk.{index}.{name}", (length,), Q.F32) for name, length in vectors.items()]
        entries += [(f"blk.{index}.{name}", shape, types.get(name, Q.Q4_K)) for name, shape in matrices.items()]

    keys = _support("llama").vocabulary_keys() | {
        "general.architecture": "qwen3",
        "qwen3.context_length": 40960,
        "qwen3.embedding_length": width,
        "qwen3.feed_forward_length": ffn,
        "qwen3.block_count": layers,
        "qwen3.attention.head_count": heads,
        "qwen3.attention.head_count_kv": kv_heads,
        "qwen3.attention.key_length": head,
        "qwen3.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3.rope.freq_base": 1e6,
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.padding_token_id": 0,
    }
    unused = range(len(keys["tokenizer.ggml.tokens"]), vocabulary)
    keys["tokenizer.ggml.tokens"] += [f"[PAD{index}]" for index in unused]
    keys["tokenizer.ggml.token_type"] += [int(TokenType.UNUSED)] * len(unused)
    write_gguf(file, keys, [(f"{name}.weight", shape, qtype) for name, shape, qtype in entries])
