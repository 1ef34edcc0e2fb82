"""Between transformers' names for tensors, GGUF's, and our parameters'."""

import re

from mllama_gguf.loaders.adapter import TensorName

# transformers has moved the decoder and the head among these wrappers, and peft adds its own.
_WRAPPERS = re.compile(r"^(?:base_model\.|model\.|language_model\.)+")

_TEXT_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    "self_attn.o_proj": "attn_output",
}
_VISION_LAYER = _TEXT_LAYER | {
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "gate_attn": "attn_gate",
    "gate_ffn": "ffn_gate",
}
_TEXT_LAYER |= {
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"cross_attn.{x}": f"cross_attn_{x}" for x in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")},
    **{f"cross_attn_{x}_gate": f"cross_attn_{x}_gate" for x in ("attn", "mlp")},
}
_VISION = {
    "class_embedding": "class_embd",
    "patch_embedding": "patch_embd",
    "layernorm_pre": "pre_ln",
    "layernorm_post": "post_ln",
    "gated_positional_embedding.embedding": "position_embd.weight",
    "gated_positional_embedding.tile_embedding": "tile_position_embd",
    "gated_positional_embedding.gate": "tile_position_embd.gate",  # 1 less it is the gate of `position_embd`.
    **{f"{x}_tile_positional_embedding.embedding": f"{x}_tile_position_embd" for x in ("pre", "post")},
    **{f"{x}_tile_positional_embedding.gate": f"{x}_tile_position_embd.gate" for x in ("pre", "post")},
    **{f"transformer.layers.#.{hf}": f"blk.#.{ours}" for hf, ours in _VISION_LAYER.items()},
    **{f"global_transformer.layers.#.{hf}": f"global.blk.#.{ours}" for hf, ours in _VISION_LAYER.items()},
}
_TO_GGUF = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "multi_modal_projector": "mm.0",
    **{f"layers.#.{hf}": f"blk.#.{ours}" for hf, ours in _TEXT_LAYER.items()},
    **{f"vision_model.{hf}": f"v.{ours}" for hf, ours in _VISION.items()},
}
_TO_HF = {ours: hf for hf, ours in _TO_GGUF.items()} | {
    "v.position_embd.gate": "vision_model.gated_positional_embedding.gate"
}


def file_name(parameter: str) -> str:
    return parameter.replace("global_blk", "global.blk").replace(".table.", ".").replace("mm.", "mm.0.")


def gguf_name(name: str) -> str | None:
    """None for a tensor that the model does not have."""
    return _translated(_WRAPPERS.sub("", name), _TO_GGUF)


def hf_name(name: str) -> str:
    """Without the wrappers."""
    return _translated(name, _TO_HF) or name


def adapter_tensor(name: str) -> TensorName | None:
    """From transformers' name, or from ours."""
    if found := gguf_name(name):
        return TensorName(found, in_file_order=False)
    return None if hf_name(ours := file_name(name)) == ours else TensorName(ours, in_file_order=True)


def _translated(name: str, table: dict[str, str]) -> str | None:
    layer = re.search(r"(?<=layers\.)\d+|(?<=blk\.)\d+", name)
    general = name.replace(layer[0], "#", 1) if layer else name
    stem, _, kind = general.rpartition(".")
    found = table.get(general) or (f"{table[stem]}.{kind}" if stem in table and kind in ("weight", "bias") else None)
    return found.replace("#", layer[0]) if found and layer else found
