"""The keywords of transformers' configuration for each family, read from a file's keys."""

from typing import Any

from mllama_gguf.mllama.checkpoint import Checkpoint
from mllama_gguf.transformers.names import block_count


def t5(checkpoint: Checkpoint) -> dict[str, Any]:
    keys, prefix = checkpoint.metadata, checkpoint.architecture
    return {
        "d_model": keys.size(f"{prefix}.embedding_length"),
        "d_ff": keys.size(f"{prefix}.feed_forward_length"),
        "d_kv": keys.size(f"{prefix}.attention.key_length", limit=4096),
        "num_layers": block_count(checkpoint),
        "num_heads": keys.size(f"{prefix}.attention.head_count"),
        "relative_attention_num_buckets": keys.size(f"{prefix}.attention.relative_buckets_count"),
        "layer_norm_epsilon": keys.positive(f"{prefix}.attention.layer_norm_rms_epsilon", 1e-6),
        "feed_forward_proj": "gated-gelu",  # No key records it. Every T5 with a gate has GELU.
    }


def qwen3(checkpoint: Checkpoint) -> dict[str, Any]:
    return _decoder(checkpoint) | {"rope_parameters": _rope(checkpoint, 1e6)}


def qwen2_vl(checkpoint: Checkpoint) -> dict[str, Any]:
    keys, sizes = checkpoint.metadata, _decoder(checkpoint)
    head_size = sizes.pop("head_dim")
    if head_size * sizes["num_attention_heads"] != sizes["hidden_size"]:
        raise keys.error(f"heads of {head_size} dimensions do not fill a width of {sizes['hidden_size']}")
    sections = keys.get_list("qwen2vl.rope.dimension_sections", int)[:3]  # Time, height and width.
    if 2 * sum(sections) != head_size or min(sections) < 0:
        raise keys.error(f"the rope sections {sections} do not fit heads of {head_size} dimensions")
    text = sizes | {"rope_parameters": _rope(checkpoint, 1e6) | {"mrope_section": sections}}
    return {"text_config": text, "vision_config": {"depth": 0}}


def gemma2(checkpoint: Checkpoint) -> dict[str, Any]:
    return _gemma(checkpoint, period=2, blocks_of_27b=46, window=4096) | {
        "rope_parameters": _rope(checkpoint, 1e4),
        "attn_logit_softcapping": checkpoint.metadata.positive("gemma2.attn_logit_softcapping", 50.0),
    }


def gemma3(checkpoint: Checkpoint) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": checkpoint.metadata.positive("gemma3.rope.freq_base_swa", 1e4)}
    rope = {"full_attention": _rope(checkpoint, 1e6), "sliding_attention": local}
    return _gemma(checkpoint, period=6, blocks_of_27b=62, window=None) | {"rope_parameters": rope}


def _gemma(checkpoint: Checkpoint, *, period: int, blocks_of_27b: int, window: int | None) -> dict[str, Any]:
    """The last block of each `period` attends to everything, and the others to a window."""
    keys, attention, sizes = checkpoint.metadata, f"{checkpoint.architecture}.attention", _decoder(checkpoint)
    blocks, width, heads = sizes["num_hidden_layers"], sizes["hidden_size"], sizes["num_attention_heads"]
    if width % heads:
        raise keys.error(f"{heads} heads do not fit a width of {width}")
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
    return sizes | {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        # No key records it. As in llama.cpp, the one size that differs is known by its depth.
        "query_pre_attn_scalar": width // heads if blocks == blocks_of_27b else sizes["head_dim"],
    }


def _decoder(checkpoint: Checkpoint) -> dict[str, Any]:
    keys, prefix = checkpoint.metadata, checkpoint.architecture
    width, heads = keys.size(f"{prefix}.embedding_length"), keys.size(f"{prefix}.attention.head_count")
    kv_heads = keys.size(f"{prefix}.attention.head_count_kv", heads)
    head_size = keys.size(f"{prefix}.attention.key_length", 1 if width % heads else width // heads, limit=4096)
    if head_size % 2 or heads % kv_heads:
        raise keys.error(f"{heads} heads and {kv_heads} key heads do not fit a width of {width}")
    if not keys.get(f"{prefix}.attention.causal", bool, True):
        raise keys.error("its attention is not causal, which is not supported for this architecture")
    return {
        "hidden_size": width,
        "intermediate_size": keys.size(f"{prefix}.feed_forward_length"),
        "num_hidden_layers": block_count(checkpoint),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.size(f"{prefix}.context_length", limit=1 << 30),
        "rms_norm_eps": keys.positive(f"{prefix}.attention.layer_norm_rms_epsilon", 1e-6),
        "use_cache": False,  # Nothing is generated.
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _rope(checkpoint: Checkpoint, base: float) -> dict[str, Any]:
    keys, rope = checkpoint.metadata, f"{checkpoint.architecture}.rope"
    plain = {"rope_type": "default", "rope_theta": keys.positive(f"{rope}.freq_base", base)}
    if (scaling := keys.get(f"{rope}.scaling.type", str, "linear")) not in ("linear", "none"):
        raise keys.error(f"rope scaling of type {scaling!r:.80} is not supported")
    if scaling == "none" or keys.get(f"{rope}.scaling.factor", float, 1.0) in (0, 1):  # 0 means none.
        return plain
    return plain | {"rope_type": "linear", "factor": keys.positive(f"{rope}.scaling.factor")}
