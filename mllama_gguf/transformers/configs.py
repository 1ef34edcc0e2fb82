"""The keywords of transformers' configuration for each text model, read from a file's keys."""

import torch

from mllama_gguf.loaders import Metadata
from mllama_gguf.loaders.decoder import ROPE, DecoderSizes, block_count, linear_rope_factor
from mllama_gguf.transformers.checkpoint import Checkpoint, Settings

# Llama 3's scaling, less its factor. Every published model has these.
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def llama(checkpoint: Checkpoint) -> Settings:
    sizes = decoder(checkpoint, eps=1e-5)
    check_heads(checkpoint.keys, sizes)
    activation = checkpoint.original.text.get("hidden_act", "silu")
    return sizes | {"rope_parameters": llama_rope(checkpoint, 1e4), "hidden_act": activation}


def mistral(checkpoint: Checkpoint) -> Settings:
    return decoder(checkpoint, eps=1e-5) | {"rope_parameters": llama_rope(checkpoint, 1e4), "sliding_window": None}


def qwen(checkpoint: Checkpoint) -> Settings:
    """Without images, the three positions of a Qwen-VL's token are equal, which leaves this plain rotation."""
    return decoder(checkpoint) | {"rope_parameters": _rope(checkpoint.keys, 1e6)}


def gemma2(checkpoint: Checkpoint) -> Settings:
    keys = checkpoint.keys
    return _gemma(checkpoint, period=2, blocks_of_27b=46, window=4096) | {
        "rope_parameters": _rope(keys, 1e4),
        "attn_logit_softcapping": keys.positive("gemma2.attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.positive("gemma2.final_logit_softcapping", 30.0),
    }


def gemma3(checkpoint: Checkpoint) -> Settings:
    keys, cap = checkpoint.keys, "gemma3.final_logit_softcapping"
    local = {"rope_type": "default", "rope_theta": keys.positive("gemma3.rope.freq_base_swa", 1e4)}
    return _gemma(checkpoint, period=6, blocks_of_27b=62, window=None) | {
        "rope_parameters": {"full_attention": _rope(keys, 1e6), "sliding_attention": local},
        "final_logit_softcapping": keys.positive(cap) if keys.get(cap, float, 0.0) else None,
    }


def _gemma(checkpoint: Checkpoint, *, period: int, blocks_of_27b: int, window: int | None) -> Settings:
    """The last block of each `period` attends to everything, and the others to a window."""
    keys, attention, sizes = checkpoint.keys, f"{checkpoint.keys.architecture}.attention", decoder(checkpoint)
    blocks, width, heads = sizes["num_hidden_layers"], sizes["hidden_size"], sizes["num_attention_heads"]
    check_heads(keys, sizes)
    if isinstance(keys.values.get(pattern := f"{attention}.sliding_window_pattern"), list):
        sliding = keys.get_list(pattern, bool)
        if len(sliding) != blocks:
            raise keys.error(f"{pattern} has {len(sliding)} entries for {blocks} blocks")
    else:
        period = keys.size(pattern, period)
        sliding = [(index + 1) % period > 0 for index in range(blocks)]
    if window or f"{attention}.sliding_window" in keys.values:
        sizes["sliding_window"] = keys.size(f"{attention}.sliding_window", window)
    else:
        sliding = [False] * blocks
    # No key records it. As in llama.cpp, the one size that differs is known by its depth.
    scalar = width // heads if blocks == blocks_of_27b else sizes["head_dim"]
    return sizes | {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "query_pre_attn_scalar": checkpoint.original.text.get("query_pre_attn_scalar", scalar),
    }


def t5(checkpoint: Checkpoint) -> Settings:
    keys, prefix = checkpoint.keys, checkpoint.keys.architecture
    return {
        "vocab_size": _embedding_rows(checkpoint),
        "d_model": keys.size(f"{prefix}.embedding_length"),
        "d_ff": keys.size(f"{prefix}.feed_forward_length"),
        "d_kv": keys.size(f"{prefix}.attention.key_length", limit=4096),
        "num_layers": block_count(keys),
        "num_heads": keys.size(f"{prefix}.attention.head_count"),
        "relative_attention_num_buckets": keys.size(f"{prefix}.attention.relative_buckets_count"),
        "layer_norm_epsilon": keys.positive(f"{prefix}.attention.layer_norm_rms_epsilon", 1e-6),
        "feed_forward_proj": "gated-gelu",  # No key records it. Every T5 with a gate has GELU.
    }


def clip(checkpoint: Checkpoint) -> Settings:
    keys, prefix = checkpoint.keys, checkpoint.keys.architecture
    width, projection = keys.size(f"{prefix}.embedding_length"), checkpoint.tensors.get("text_projection.weight")
    return {
        "vocab_size": _embedding_rows(checkpoint),
        "hidden_size": width,
        "intermediate_size": keys.size(f"{prefix}.feed_forward_length"),
        "num_hidden_layers": block_count(keys),
        "num_attention_heads": keys.size(f"{prefix}.attention.head_count"),
        "max_position_embeddings": keys.size(f"{prefix}.context_length"),
        "projection_dim": projection.shape[0] if projection else width,
        "hidden_act": "quick_gelu" if width <= 768 else "gelu",  # OpenAI's, or else OpenCLIP's H and bigG.
        # As the pipelines publish them. With these, transformers pools at the highest token, which is the end.
        "bos_token_id": 0,
        "eos_token_id": 2,
    }


def decoder(checkpoint: Checkpoint, eps: float = 1e-6) -> Settings:
    keys, prefix = checkpoint.keys, checkpoint.keys.architecture
    width, ffn_width, layers, heads, kv_heads, head_size = DecoderSizes.read(keys)
    if not keys.get(f"{prefix}.attention.causal", bool, True):
        raise keys.error("its attention is not causal, which is not supported for this architecture")
    return {
        "vocab_size": _embedding_rows(checkpoint),
        "hidden_size": width,
        "intermediate_size": ffn_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.size(f"{prefix}.context_length", limit=1 << 30),
        "rms_norm_eps": keys.positive(f"{prefix}.attention.layer_norm_rms_epsilon", eps),
        "tie_word_embeddings": not checkpoint.is_encoder and "output.weight" not in checkpoint.tensors,
        "use_cache": not checkpoint.is_encoder,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def check_heads(keys: Metadata, sizes: Settings) -> None:
    if (width := sizes["hidden_size"]) % (heads := sizes["num_attention_heads"]):
        raise keys.error(f"{heads} heads do not fit a width of {width}")


def without_head_size(keys: Metadata, sizes: Settings) -> Settings:
    """For a class that divides the width among the heads."""
    if sizes["head_dim"] * sizes["num_attention_heads"] != sizes["hidden_size"]:
        raise keys.error(f"heads of {sizes['head_dim']} dimensions do not fill a width of {sizes['hidden_size']}")
    return {name: value for name, value in sizes.items() if name != "head_dim"}


def _embedding_rows(checkpoint: Checkpoint) -> int:
    """They may be padded beyond the vocabulary."""
    rows = checkpoint.tensor("token_embd.weight").shape[0]
    if rows < len(checkpoint.keys.get_list("tokenizer.ggml.tokens", str, [])):
        raise checkpoint.tensor_error("token_embd.weight", f"has {rows} rows, too few for the vocabulary")
    return rows


def _rope(keys: Metadata, base: float) -> Settings:
    plain = {"rope_type": "default", "rope_theta": keys.positive(f"{keys.architecture}.rope.freq_base", base)}
    factor = linear_rope_factor(keys)
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


def llama_rope(checkpoint: Checkpoint, base: float) -> Settings:
    """The model runs on the file's own frequencies. This names their scaling, for whoever saves or reads the config."""
    rope, divisors = _rope(checkpoint.keys, base), checkpoint.tensors.get(ROPE)
    if divisors is None or divisors.shape != (DecoderSizes.read(checkpoint.keys).head_size // 2,):
        return rope
    factor = float(torch.nan_to_num(divisors.floats()).max())
    return rope | _LLAMA_3 | {"rope_type": "llama3", "factor": factor} if factor > 1 else rope
