"""transformers' names for the modules of each family, and llama.cpp's names for the same."""

import re

Names = dict[str, str]  # From a module's path in the model to its name in a file. `{}` is a block's number.


def stored_name(names: Names, name: str) -> str:
    """A file's name for the tensor that has `name` in the model's state dict."""
    module, _, kind = name.rpartition(".")
    before, *block = re.split(r"\.(\d+)\.", module, maxsplit=1)
    stored = names[f"{before}.{{}}.{block[1]}"].format(block[0]) if block else names[module]
    return f"{stored}.{kind}"


def _under(path: str, stored: str, names: Names) -> Names:
    return {path + own: stored + theirs for own, theirs in names.items()}


def _decoder(path: str, norms: Names | None = None) -> Names:
    block = {
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
        "self_attn.o_proj": "attn_output",
        "input_layernorm": "attn_norm",
        **(norms or {"post_attention_layernorm": "ffn_norm"}),
    }
    outer = {"embed_tokens": "token_embd", "norm": "output_norm"}
    return _under(path, "", outer | _under("layers.{}.", "blk.{}.", block)) | {"lm_head": "output"}


def _siglip(path: str) -> Names:
    block = {
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
        "layer_norm1": "ln1",
        "layer_norm2": "ln2",
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
    }
    outer = {
        "embeddings.patch_embedding": "patch_embd",
        "embeddings.position_embedding": "position_embd",
        "post_layernorm": "post_ln",
    }
    return _under(path, "v.", outer | _under("encoder.layers.{}.", "blk.{}.", block))


_T5_BLOCK = {
    **{f"layer.0.SelfAttention.{part}": f"attn_{part}" for part in "qkvo"},
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.DenseReluDense.wi_0": "ffn_gate",
    "layer.1.DenseReluDense.wi_1": "ffn_up",
    "layer.1.DenseReluDense.wo": "ffn_down",
    "layer.1.layer_norm": "ffn_norm",
}
T5 = {
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    **_under("encoder.block.{}.", "enc.blk.{}.", _T5_BLOCK),
}
LLAMA = QWEN3 = _decoder("model.")
QWEN2_VL = _decoder("model.language_model.")
GEMMA = _decoder(
    "",
    {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
)
IDEFICS3 = {
    **_decoder("model.text_model."),
    **_siglip("model.vision_model."),
    "model.connector.modality_projection.proj": "mm.model.fc",
}
