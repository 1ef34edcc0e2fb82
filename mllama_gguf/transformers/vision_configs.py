"""The same for each vision-language model, from the keys of its text file and its projector."""

from mllama_gguf.loaders import Metadata
from mllama_gguf.loaders.decoder import MAX_LAYERS
from mllama_gguf.transformers import configs
from mllama_gguf.transformers.checkpoint import Checkpoint, Settings

# By the names that a configuration or a processor has for them.
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_IDS = dict(zip(QWEN_TOKENS, (151655, 151656, 151652, 151653), strict=True))  # For a file with no vocabulary.
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def idefics3(checkpoint: Checkpoint) -> Settings:
    tower, scale = _siglip(checkpoint), checkpoint.vision_keys.size("clip.vision.projector.scale_factor")
    _merged_side(checkpoint.vision_keys, tower, scale)
    own = {"scale_factor": scale, "image_token_id": _token_id(checkpoint, "<image>")}
    return _both(configs.llama(checkpoint) | {"model_type": "llama"}, tower) | own


def gemma3(checkpoint: Checkpoint) -> Settings:
    keys, tower = checkpoint.vision_keys, _siglip(checkpoint) | {"vision_use_head": False}
    side = _merged_side(keys, tower, keys.size("clip.vision.projector.scale_factor", 4))
    tokens = {f"{role}_index": _token_id(checkpoint, token) for role, token in GEMMA_TOKENS.items()}
    return _both(configs.gemma3(checkpoint), tower) | tokens | {"mm_tokens_per_image": side**2}


def qwen2_vl(checkpoint: Checkpoint) -> Settings:
    keys, text = checkpoint.vision_keys, configs.without_head_size(checkpoint.keys, _qwen_decoder(checkpoint))
    if not checkpoint.projector:
        return _both(text, {"depth": 0})
    tower, original = _qwen_tower(checkpoint), checkpoint.original.vision
    period = keys.size("clip.vision.n_wa_pattern")  # The last block of each attends to the whole image.
    tower |= {
        "intermediate_size": checkpoint.tensor("v.blk.0.ffn_gate.weight").shape[0],  # Older converters' key is wrong.
        "fullatt_block_indexes": original.get("fullatt_block_indexes", [*range(period - 1, tower["depth"], period)]),
        "window_size": keys.size("clip.vision.window_size", original.get("window_size", 112)),
        "tokens_per_second": original.get("tokens_per_second", 2),
    }
    return _both(text, tower) | _qwen_tokens(checkpoint)


def qwen3_vl(checkpoint: Checkpoint) -> Settings:
    keys, text = checkpoint.vision_keys, _qwen_decoder(checkpoint)
    text["rope_parameters"]["mrope_interleaved"] = True
    if not checkpoint.projector:
        return _both(text, {"depth": 0, "deepstack_visual_indexes": []})
    tower, layers = _qwen_tower(checkpoint), deepstack_layers(keys)
    if (wanted := checkpoint.keys.get("qwen3vl.n_deepstack_layers", int, len(layers))) != len(layers):
        raise keys.error(f"this projector is for another model: it has {len(layers)} deepstack layers, not {wanted}")
    tower |= {
        "intermediate_size": keys.size("clip.vision.feed_forward_length"),
        "num_position_embeddings": (keys.size("clip.vision.image_size") // tower["patch_size"]) ** 2,
        "deepstack_visual_indexes": layers,
    }
    return _both(text, tower) | _qwen_tokens(checkpoint)


def deepstack_layers(keys: Metadata) -> list[int]:
    """The blocks of Qwen3-VL's tower whose output also goes into the decoder's first layers."""
    flags = keys.get_list("clip.vision.is_deepstack_layers", bool)
    if len(flags) != (blocks := keys.size("clip.vision.block_count")):
        raise keys.error(f"clip.vision.is_deepstack_layers has {len(flags)} entries for {blocks} blocks")
    return [index for index, flag in enumerate(flags) if flag]


def _both(text: Settings, tower: Settings) -> Settings:
    return {"text_config": text, "vision_config": tower, "tie_word_embeddings": text["tie_word_embeddings"]}


def _token_id(checkpoint: Checkpoint, token: str) -> int:
    """Older files of Gemma 3 end just before its image token, which needs no embedding."""
    tokens = checkpoint.keys.get_list("tokenizer.ggml.tokens", str)
    return tokens.index(token) if token in tokens else len(tokens)


def _tower(checkpoint: Checkpoint, activation: str) -> Settings:
    keys = checkpoint.vision_keys
    sizes = {
        "hidden_size": keys.size("clip.vision.embedding_length"),
        "num_hidden_layers": keys.size("clip.vision.block_count", limit=MAX_LAYERS),
        "num_attention_heads": keys.size("clip.vision.attention.head_count"),
        "patch_size": keys.size("clip.vision.patch_size"),
        # The converter sets `clip.use_gelu` whatever the model has.
        "hidden_act": checkpoint.original.vision.get("hidden_act", activation),
    }
    configs.check_heads(keys, sizes)
    return sizes


def _siglip(checkpoint: Checkpoint) -> Settings:
    keys = checkpoint.vision_keys
    return _tower(checkpoint, "gelu_pytorch_tanh") | {
        "intermediate_size": keys.size("clip.vision.feed_forward_length"),
        "image_size": keys.size("clip.vision.image_size"),
        "layer_norm_eps": keys.positive("clip.vision.attention.layer_norm_epsilon", 1e-6),
    }


def _merged_side(keys: Metadata, tower: Settings, scale: int) -> int:
    side = tower["image_size"] // tower["patch_size"]
    if not side or side % scale:
        raise keys.error(f"a tile of {side} patches a side cannot be merged in squares of {scale}")
    return side // scale


def _qwen_decoder(checkpoint: Checkpoint) -> Settings:
    keys, text = checkpoint.keys, configs.qwen(checkpoint)
    sections = keys.get_list(f"{keys.architecture}.rope.dimension_sections", int)[:3]  # Time, height and width.
    if 2 * sum(sections) != text["head_dim"] or len(sections) < 3 or min(sections) < 0:
        raise keys.error(f"the rope sections {sections} do not fit heads of {text['head_dim']} dimensions")
    text["rope_parameters"]["mrope_section"] = sections
    return text


def _qwen_tower(checkpoint: Checkpoint) -> Settings:
    keys, is_first = checkpoint.vision_keys, checkpoint.keys.architecture == "qwen2vl"
    tower = _tower(checkpoint, "silu" if is_first else "gelu_pytorch_tanh")
    tower["depth"], tower["num_heads"] = tower.pop("num_hidden_layers"), tower.pop("num_attention_heads")
    if (head_size := tower["hidden_size"] // tower["num_heads"]) % 4:
        raise keys.error(f"heads of {head_size} dimensions cannot be rotated by row and by column")
    return tower | {
        "spatial_merge_size": keys.size("clip.vision.spatial_merge_size", 2),
        "out_hidden_size": checkpoint.tensor("mm.2.weight").shape[0],
    }


def _qwen_tokens(checkpoint: Checkpoint) -> Settings:
    if "tokenizer.ggml.tokens" not in checkpoint.keys.values:
        return {f"{role}_id": index for role, index in _QWEN_IDS.items()}
    return {f"{role}_id": _token_id(checkpoint, token) for role, token in QWEN_TOKENS.items()}
