"""transformers' names for the modules of each family, and llama.cpp's names for the same."""

import re
from functools import partial

from mllama_gguf.packing.state_dict import Rename

Names = dict[str, str]  # From a module's path in the model to its name in a file. `{}` is a block's number.

# The same decoder lies at another depth in a text model, a causal model and a vision-language model.
_WRAPPERS = re.compile(r"^(?:model\.|language_model\.|text_model\.)+")


def _stored_name(names: Names, name: str) -> str:
    """A file's name for the tensor that has `name` in the model's state dict. One that it does not know stays."""
    module, _, kind = (bare := _WRAPPERS.sub("", name)).rpartition(".")
    before, *block = re.split(r"\.(\d+)\.", module, maxsplit=1)
    stored = names.get(f"{before}.{{}}.{block[1]}" if block else module)
    return f"{stored.format(*block)}.{kind}" if stored else names.get(bare, name)


def _table(*parts: Names) -> Rename:
    return partial(_stored_name, {own: stored for part in parts for own, stored in part.items()})


def _under(path: str, stored: str, names: Names) -> Names:
    return {path + own: stored + theirs for own, theirs in names.items()}


_GATED_MLP = {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}


def _decoder(norms: Names) -> Names:
    block = {
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        "self_attn.o_proj": "attn_output",
        "input_layernorm": "attn_norm",
    }
    outer = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
    return outer | _under("layers.{}.", "blk.{}.", block | _GATED_MLP | norms)


_CLIP_BLOCK = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def _siglip(path: str) -> Names:
    outer = {
        "embeddings.patch_embedding": "patch_embd",
        "embeddings.position_embedding": "position_embd",
        "post_layernorm": "post_ln",
    }
    return _under(path, "v.", outer | _under("encoder.layers.{}.", "blk.{}.", _CLIP_BLOCK))


def _qwen_tower(mlp: Names, others: Names) -> Names:
    block = {"attn.qkv": "attn_qkv", "attn.proj": "attn_out", "norm1": "ln1", "norm2": "ln2"}
    names = {"patch_embed.proj": "v.patch_embd"} | _under("blocks.{}.", "v.blk.{}.", block | mlp) | others
    return _under("visual.", "", names)


_T5_BLOCK = {
    **{f"layer.0.SelfAttention.{part}": f"attn_{part}" for part in "qkvo"},
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.DenseReluDense.wi_0": "ffn_gate",
    "layer.1.DenseReluDense.wi_1": "ffn_up",
    "layer.1.DenseReluDense.wo": "ffn_down",
    "layer.1.layer_norm": "ffn_norm",
}
_LLAMA = _decoder({"post_attention_layernorm": "ffn_norm"})
_GEMMA = _decoder(
    {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
)
_GEMMA_PROJECTOR = {"mm_input_projection_weight": "input_projection.weight", "mm_soft_emb_norm": "soft_emb_norm"}
_QWEN2_MERGER = {"merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2"}
_QWEN3_MERGERS = {
    **_under("merger.", "", {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}),
    **_under(
        "deepstack_merger_list.{}.", "v.deepstack.{}.", {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
    ),
    "pos_embed": "v.position_embd",
}

T5 = _table(
    {"shared": "token_embd", "encoder.final_layer_norm": "enc.output_norm"},
    _under("encoder.block.{}.", "enc.blk.{}.", _T5_BLOCK),
)
CLIP = _table(
    _under("embeddings.", "", {"token_embedding": "token_embd", "position_embedding": "position_embd"}),
    _under("encoder.layers.{}.", "blk.{}.", _CLIP_BLOCK),
    {"final_layer_norm": "output_norm"},
)
LLAMA = _table(_LLAMA)
GEMMA = _table(_GEMMA, _siglip("vision_tower."), _under("multi_modal_projector.", "mm.", _GEMMA_PROJECTOR))
IDEFICS3 = _table(_LLAMA, _siglip("vision_model."), {"connector.modality_projection.proj": "mm.model.fc"})
QWEN2_VL = _table(_LLAMA, _qwen_tower(_GATED_MLP, _QWEN2_MERGER))
QWEN3_VL = _table(_LLAMA, _qwen_tower({"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}, _QWEN3_MERGERS))
