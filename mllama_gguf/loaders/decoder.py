"""What GGUF's conventions say of any decoder: the keys of its sizes, and the order of rows under a rotary embedding."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.tensors import StoredTensor

MAX_LAYERS = 256  # The deepest published models have about 120.
ROPE = "rope_freqs.weight"  # It is part of the configuration, and no weight.


class DecoderSizes(NamedTuple):
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def read(cls, keys: Metadata) -> Self:
        prefix = keys.architecture
        if keys.get(f"{prefix}.expert_count", int, 0):
            raise keys.error("this is a mixture of experts, which is not supported")
        if keys.get(f"{prefix}.attention.temperature_scale", float, 0.0):
            raise keys.error("its attention is scaled by position, as in Ministral 3, which is not supported")
        width, heads = keys.size(f"{prefix}.embedding_length"), keys.size(f"{prefix}.attention.head_count")
        kv_heads = keys.size(f"{prefix}.attention.head_count_kv", heads)
        head_size = keys.size(f"{prefix}.attention.key_length", 1 if width % heads else width // heads, limit=4096)
        if head_size % 2 or heads % kv_heads:
            raise keys.error(f"{heads} heads and {kv_heads} key heads do not fit a width of {width}")
        return cls(width, keys.size(f"{prefix}.feed_forward_length"), block_count(keys), heads, kv_heads, head_size)


def block_count(keys: Metadata) -> int:
    return keys.size(f"{keys.architecture}.block_count", limit=MAX_LAYERS)


def linear_rope_factor(keys: Metadata) -> float:
    """What every rotary frequency is divided by. Other kinds of scaling in the keys are refused."""
    rope = f"{keys.architecture}.rope"
    if (scaling := keys.get(f"{rope}.scaling.type", str, "linear")) not in ("linear", "none"):
        raise keys.error(f"rope scaling of type {scaling!r:.80} is not supported")
    key = f"{rope}.scaling.factor" if f"{rope}.scaling.factor" in keys.values else f"{rope}.scale_linear"
    return keys.positive(key) if scaling == "linear" and keys.get(key, float, 0.0) else 1.0  # 0 means none.


def rope_frequencies(keys: Metadata, tensors: Mapping[str, StoredTensor], head_size: int, base: float) -> Tensor:
    """float32 `[head_size / 2]`, with the file's scaling. `base` is for a file that names none."""
    rope = f"{keys.architecture}.rope"
    if (turned := keys.size(f"{rope}.dimension_count", head_size)) != head_size:
        raise keys.error(f"{rope}.dimension_count is {turned}, but a head has {head_size} dimensions")
    base = keys.positive(f"{rope}.freq_base", base)
    frequencies = 1 / base ** (torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size)
    frequencies /= linear_rope_factor(keys)
    if divisors := tensors.get(ROPE):  # The only record of Llama 3's scaling.
        if divisors.shape != frequencies.shape:
            raise keys.error(f"rope_freqs.weight has the shape {divisors.shape}, expected ({head_size // 2},)")
        frequencies /= divisors.floats()
    if not (frequencies.isfinite() & (frequencies >= 0)).all():
        raise keys.error("the rope scaling, in the keys or in rope_freqs.weight, is not positive")
    return frequencies


def interleaved(rows: Tensor, head_size: int) -> Tensor:
    """Within each head, row 2i becomes transformers' row i, and row 2i + 1 its row i + head_size / 2."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def deinterleaved(rows: Tensor, head_size: int) -> Tensor:
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
