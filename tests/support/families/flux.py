"""Flux and the models that keep its names."""

import torch

from support.families.family import TOKENS, Family, grid, seeded
from support.families.keys import feed_forward, fuse_streams, mlp, rename, swap

IN_OUT = ("in_layer", "out_layer")
SINGLE = {
    ".norm.linear.": ".modulation.lin.",
    ".attn.linear1.": ".linear1.",
    ".attn.to_qkv_mlp_proj.": ".linear1.",
    ".attn.to_out.": ".linear2.",
    ".proj_out.": ".linear2.",
    ".attn.norm_q.weight": ".norm.query_norm.scale",
    ".attn.norm_k.weight": ".norm.key_norm.scale",
    "^single_transformer_blocks.": "^single_blocks.",
}
OTHERS = {
    "^transformer_blocks.": "^double_blocks.",
    ".norm1.linear.": ".img_mod.lin.",
    ".norm1_context.linear.": ".txt_mod.lin.",
    ".attn.qkv.": ".img_attn.qkv.",
    ".attn.added_qkv.": ".txt_attn.qkv.",
    ".attn.norm_q.weight": ".img_attn.norm.query_norm.scale",
    ".attn.norm_k.weight": ".img_attn.norm.key_norm.scale",
    ".attn.norm_added_q.weight": ".txt_attn.norm.query_norm.scale",
    ".attn.norm_added_k.weight": ".txt_attn.norm.key_norm.scale",
    ".attn.to_out.0.": ".img_attn.proj.",
    ".attn.to_add_out.": ".txt_attn.proj.",
    **feed_forward(".ff", ".img_mlp"),
    **feed_forward(".ff_context", ".txt_mlp"),
    **mlp("time_text_embed.timestep_embedder", "time_in", *IN_OUT),
    **mlp("time_text_embed.guidance_embedder", "guidance_in", *IN_OUT),
    **mlp("time_text_embed.text_embedder", "vector_in", *IN_OUT),
    "^x_embedder.": "img_in.",
    "^context_embedder.": "txt_in.",
    "^proj_out.": "final_layer.linear.",
    "^norm_out.linear.": "final_layer.adaLN_modulation.1.",
}
FLUX2 = {
    "^time_guidance_embed.": "time_text_embed.",
    ".linear_in.": ".net.0.proj.",
    ".linear_out.": ".net.2.",
    "_img.linear.": "_img.lin.",
    "_txt.linear.": "_txt.lin.",
    "_modulation.linear.": "_modulation.lin.",
}
FLUX3 = {
    "^norm_out.linear.": "final_layer.image.adaLN_modulation.1.",
    ".linear.": ".lin.",
    "^proj_out.": "final_layer.image.linear.",
    **mlp("^timestep_embedder", "time_in", *IN_OUT),
    "^x_embedders.": "emb_in.",
    "^context_embedder.": "txt_in.",
    "^mode_blocks.": "content_mode_blocks.",
    "^single_transformer_blocks.": "single_blocks.",
    **{f".attn.to_{part}.": f".{part}_proj." for part in "qkv"},
    ".attn.to_out.0.": ".attn_out.",
    ".attn.norm_q.weight": ".norm.query_norm.scale",
    ".attn.norm_k.weight": ".norm.key_norm.scale",
    ".ff.linear_": ".mlp_",
}


def _flux(state):
    state = swap(fuse_streams(state), "^norm_out.")
    return rename(rename(state, SINGLE, "^single_transformer_blocks."), OTHERS)


def _chroma(state):
    state = rename(state, {".weight": ".scale"}, "^distilled_guidance_layer.norms.")
    return _flux(rename(state, {".linear_1.": ".in_layer.", ".linear_2.": ".out_layer."}))


def _flux2(state):
    return _flux(rename(state, FLUX2))


def _inputs(normal, axes=3):
    return {
        "hidden_states": normal(1, 6, 32),
        "encoder_hidden_states": normal(1, TOKENS, 96),
        "timestep": torch.tensor([0.4]),
        "img_ids": grid(1, 2, 3, 1)[:, :axes],
        "txt_ids": torch.zeros(TOKENS, axes),
    }


SMALL = {
    "in_channels": 32,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "joint_attention_dim": 96,
    "axes_dims_rope": [8, 12, 12],
}
FAMILIES = {
    "FluxTransformer2DModel": Family(
        SMALL | {"pooled_projection_dim": 32, "guidance_embeds": True},
        seeded(lambda normal: _inputs(normal) | {"pooled_projections": normal(1, 32), "guidance": torch.tensor([3.5])}),
        _flux,
    ),
    "ChromaTransformer2DModel": Family(
        SMALL | {"approximator_hidden_dim": 96, "approximator_layers": 1}, seeded(_inputs), _chroma
    ),
    "Flux2Transformer2DModel": Family(
        SMALL | {"axes_dims_rope": [8, 8, 8, 8]},
        seeded(lambda normal: _inputs(normal, axes=4) | {"guidance": torch.tensor([3.5])}),
        _flux2,
    ),
    "Flux3Transformer2DModel": Family(
        SMALL | {"cond_in_channels": 32, "axes_dims_rope": [8, 8, 8, 8]},
        seeded(lambda normal: _inputs(normal, axes=4)),
        lambda state: rename(swap(state, "^norm_out."), FLUX3),
    ),
}
