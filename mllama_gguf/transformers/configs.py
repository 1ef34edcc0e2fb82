"""The keywords of transformers' configuration for each family, read from a file's keys."""

from collections.abc import Set
from typing import Any

from mllama_gguf.loaders import Metadata, ModelFile
from mllama_gguf.loaders.decoder import MAX_LAYERS, DecoderSizes, block_count, linear_rope_factor
from mllama_gguf.loaders.defaults import read_defaults
from mllama_gguf.transformers.checkpoint import Checkpoint, Settings


def embedding_rows(file: ModelFile, name: str = "token_embd.weight") -> int:
    """transformers' `vocab_size`, which may be padded beyond the vocabulary."""
    keys = file.metadata
    if name not in file.tensors:
        raise keys.tensor_error(name, "is missing")
    if (rows := file.tensors[name].shape[0]) < len(keys.get_list("tokenizer.ggml.tokens", str, [])):
        raise keys.tensor_error(name, f"has {rows} rows, too few for the vocabulary")
    return rows


def token_ids(tokenizer: Any) -> Settings:
    return {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}


def generation(keys: Metadata, tokenizer: Any, stop_ids: Set[int], original: Settings) -> Settings:
    """The converter copies a few of the `original` settings, and never `do_sample`. So those come first if known."""
    settings = token_ids(tokenizer)
    settings["eos_token_id"] = sorted(stop_ids, key=lambda stop: (stop != tokenizer.eos_token_id, stop)) or None
    if original:
        return settings | original
    stored = read_defaults(keys, {})
    if keys.get("general.sampling.temp", float, 0.0) > 0:
        settings |= {name: stored[name] for name in stored.keys() & {"temperature", "top_k", "top_p", "min_p"}}
        settings["do_sample"] = True
    return settings | {name: stored[name] for name in stored.keys() & {"repetition_penalty"}}


def llama(checkpoint: Checkpoint) -> Settings:
    file = checkpoint.text
    sizes = _decoder(file, eps=1e-5)
    _check_heads(file.metadata, sizes)
    return sizes | {
        "vocab_size": embedding_rows(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "rope_parameters": _rope(file, 1e4),
        "hidden_act": checkpoint.original.text.get("hidden_act", "silu"),
        "use_cache": True,
    }


def idefics3(checkpoint: Checkpoint) -> Settings:
    keys, text, vision = checkpoint.vision_keys, llama(checkpoint), _siglip(checkpoint)
    side, scale = vision["image_size"] // vision["patch_size"], keys.size("clip.vision.projector.scale_factor")
    if not side or side % scale:
        raise keys.error(f"a tile of {side} patches a side cannot be merged in squares of {scale}")
    return {
        "text_config": text | {"model_type": "llama"},
        "vision_config": vision,
        "scale_factor": scale,
        "image_token_id": checkpoint.text.metadata.get_list("tokenizer.ggml.tokens", str).index("<image>"),
        "tie_word_embeddings": text["tie_word_embeddings"],
    }


def t5(file: ModelFile) -> Settings:
    keys, prefix = file.metadata, file.metadata.architecture
    return {
        "d_model": keys.size(f"{prefix}.embedding_length"),
        "d_ff": keys.size(f"{prefix}.feed_forward_length"),
        "d_kv": keys.size(f"{prefix}.attention.key_length", limit=4096),
        "num_layers": block_count(keys),
        "num_heads": keys.size(f"{prefix}.attention.head_count"),
        "relative_attention_num_buckets": keys.size(f"{prefix}.attention.relative_buckets_count"),
        "layer_norm_epsilon": keys.positive(f"{prefix}.attention.layer_norm_rms_epsilon", 1e-6),
        "feed_forward_proj": "gated-gelu",  # No key records it. Every T5 with a gate has GELU.
    }


def qwen3(file: ModelFile) -> Settings:
    return _decoder(file) | {"rope_parameters": _rope(file, 1e6)}


def qwen2_vl(file: ModelFile) -> Settings:
    keys, sizes = file.metadata, _decoder(file)
    head_size = sizes.pop("head_dim")
    if head_size * sizes["num_attention_heads"] != sizes["hidden_size"]:
        raise keys.error(f"heads of {head_size} dimensions do not fill a width of {sizes['hidden_size']}")
    sections = keys.get_list("qwen2vl.rope.dimension_sections", int)[:3]  # Time, height and width.
    if 2 * sum(sections) != head_size or min(sections) < 0:
        raise keys.error(f"the rope sections {sections} do not fit heads of {head_size} dimensions")
    text = sizes | {"rope_parameters": _rope(file, 1e6) | {"mrope_section": sections}}
    return {"text_config": text, "vision_config": {"depth": 0}}


def gemma2(file: ModelFile) -> Settings:
    return _gemma(file, period=2, blocks_of_27b=46, window=4096) | {
        "rope_parameters": _rope(file, 1e4),
        "attn_logit_softcapping": file.metadata.positive("gemma2.attn_logit_softcapping", 50.0),
    }


def gemma3(file: ModelFile) -> Settings:
    local = {"rope_type": "default", "rope_theta": file.metadata.positive("gemma3.rope.freq_base_swa", 1e4)}
    rope = {"full_attention": _rope(file, 1e6), "sliding_attention": local}
    return _gemma(file, period=6, blocks_of_27b=62, window=None) | {"rope_parameters": rope}


def _gemma(file: ModelFile, *, period: int, blocks_of_27b: int, window: int | None) -> Settings:
    """The last block of each `period` attends to everything, and the others to a window."""
    keys, attention, sizes = file.metadata, f"{file.metadata.architecture}.attention", _decoder(file)
    blocks, width, heads = sizes["num_hidden_layers"], sizes["hidden_size"], sizes["num_attention_heads"]
    _check_heads(keys, sizes)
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


def _siglip(checkpoint: Checkpoint) -> Settings:
    keys = checkpoint.vision_keys
    sizes = {
        "hidden_size": keys.size("clip.vision.embedding_length"),
        "intermediate_size": keys.size("clip.vision.feed_forward_length"),
        "num_hidden_layers": keys.size("clip.vision.block_count", limit=MAX_LAYERS),
        "num_attention_heads": keys.size("clip.vision.attention.head_count"),
        "image_size": keys.size("clip.vision.image_size"),
        "patch_size": keys.size("clip.vision.patch_size"),
        "layer_norm_eps": keys.positive("clip.vision.attention.layer_norm_epsilon", 1e-6),
        # The converter sets `clip.use_gelu` whatever the model has.
        "hidden_act": checkpoint.original.vision.get("hidden_act", "gelu_pytorch_tanh"),
    }
    _check_heads(keys, sizes)
    return sizes


def _check_heads(keys: Metadata, sizes: Settings) -> None:
    if (width := sizes["hidden_size"]) % (heads := sizes["num_attention_heads"]):
        raise keys.error(f"{heads} heads do not fit a width of {width}")


def _decoder(file: ModelFile, eps: float = 1e-6) -> Settings:
    keys, prefix = file.metadata, file.metadata.architecture
    width, ffn_width, layers, heads, kv_heads, head_size = DecoderSizes.read(keys)
    if not keys.get(f"{prefix}.attention.causal", bool, True):
        raise keys.error("its attention is not causal, which is not supported for this architecture")
    return {
        "hidden_size": width,
        "intermediate_size": ffn_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.size(f"{prefix}.context_length", limit=1 << 30),
        "rms_norm_eps": keys.positive(f"{prefix}.attention.layer_norm_rms_epsilon", eps),
        "use_cache": False,  # An encoder generates nothing.
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _rope(file: ModelFile, base: float) -> Settings:
    keys, rope = file.metadata, f"{file.metadata.architecture}.rope"
    plain = {"rope_type": "default", "rope_theta": keys.positive(f"{rope}.freq_base", base)}
    factor = linear_rope_factor(keys)
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}
