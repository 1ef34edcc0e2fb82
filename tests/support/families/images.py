"""The image transformers that are not named like Flux."""

import torch

from support import diffusion
from support.families.family import HEADS, TOKENS, Family, grid, mask, seeded
from support.families.keys import ADDED_QKV, QK_NORMS, QKV, feed_forward, fuse, mlp, rename, swap

SD3 = {
    "^transformer_blocks.": "joint_blocks.",
    ".attn.": ".x_block.attn.",
    ".attn2.": ".x_block.attn2.",
    ".x_block.attn.added_qkv.": ".context_block.attn.qkv.",
    ".x_block.attn.to_add_out.": ".context_block.attn.proj.",
    ".x_block.attn.norm_added_": ".context_block.attn.ln_",
    ".norm_q.": ".ln_q.",
    ".norm_k.": ".ln_k.",
    ".to_out.0.": ".proj.",
    ".norm1.linear.": ".x_block.adaLN_modulation.1.",
    ".norm1_context.linear.": ".context_block.adaLN_modulation.1.",
    **feed_forward(".ff", ".x_block.mlp", "fc1", "fc2"),
    **feed_forward(".ff_context", ".context_block.mlp", "fc1", "fc2"),
    **mlp("time_text_embed.timestep_embedder", "t_embedder.mlp"),
    **mlp("time_text_embed.text_embedder", "y_embedder.mlp"),
    "^pos_embed.pos_embed": "pos_embed",
    "^pos_embed.proj.": "x_embedder.proj.",
    "^proj_out.": "final_layer.linear.",
    "^norm_out.linear.": "final_layer.adaLN_modulation.1.",
}
NEXT_ATTENTION = QK_NORMS | {".to_out.0.": ".out."}
Z_IMAGE = NEXT_ATTENTION | {"^all_final_layer.2-1.": "final_layer.", "^all_x_embedder.2-1.": "x_embedder."}
LUMINA2 = NEXT_ATTENTION | {
    "^time_caption_embed.caption_embedder.": "cap_embedder.",
    **mlp("time_caption_embed.timestep_embedder", "t_embedder.mlp"),
    **mlp("^norm_out", "final_layer", "adaLN_modulation.1", "linear"),
    ".attn.": ".attention.",
    ".linear_": ".w",
    ".norm1.linear.": ".adaLN_modulation.1.",
    ".norm1.norm.": ".norm1.",
    ".norm1.": ".attention_norm1.",
    ".norm2.": ".attention_norm2.",
}
AURA_JOINT = {
    "^joint_transformer_blocks.": "double_layers.",
    ".ff.": ".mlpX.",
    ".ff_context.": ".mlpC.",
    ".norm1.linear.": ".modX.1.",
    ".norm1_context.linear.": ".modC.1.",
    **{f".add_{part}_proj.": f".w1{part}." for part in "qkv"},
    ".to_add_out.": ".w1o.",
    ".to_out.0.": ".w2o.",
    ".to_": ".w2",
}
AURA = {
    "^single_transformer_blocks.": "single_layers.",
    ".ff.": ".mlp.",
    ".norm1.linear.": ".modCX.1.",
    ".to_out.0.": ".w1o.",
    ".to_": ".w1",
    **mlp("^time_step_proj", "t_embedder.mlp"),
    ".linear_": ".c_fc",
    ".out_projection.": ".c_proj.",
    "^context_embedder.": "cond_seq_linear.",
    "^pos_embed.pos_embed": "positional_encoding",
    "^pos_embed.proj.": "init_x_linear.",
    "^norm_out.linear.": "modF.1.",
    "^proj_out.": "final_linear.",
}
SANA = {
    "^patch_embed.": "x_embedder.",
    **mlp("^time_embed.emb.timestep_embedder", "t_embedder.mlp"),
    "^time_embed.linear.": "t_block.1.",
    **mlp("^caption_projection", "y_embedder.y_proj", "fc1", "fc2"),
    "^caption_norm.": "attention_y_norm.",
    "^transformer_blocks.": "blocks.",
    ".attn1.": ".attn.",
    ".attn2.": ".cross_attn.",
    ".to_q.": ".q_linear.",
    ".to_out.0.": ".proj.",
    **{f".ff.conv_{part}.": f".mlp.{part}_conv.conv." for part in ("inverted", "depth", "point")},
    "^proj_out.": "final_layer.linear.",
    "^scale_shift_table": "final_layer.scale_shift_table",
}
KREA2 = {
    "^img_in.": "first.",
    **mlp("^time_embed", "tmlp"),
    "^time_mod_proj.": "tproj.1.",
    "^txt_in.norm.weight": "txtmlp.0.scale",
    **mlp("^txt_in", "txtmlp", "1", "3"),
    "^text_fusion.": "txtfusion.",
    "^transformer_blocks.": "blocks.",
    "^final_layer.linear.": "last.linear.",
    "^final_layer.norm.weight": "last.norm.scale",
    "^final_layer.scale_shift_table": "last.modulation.lin",
    ".attn.to_gate.": ".attn.gate.",
    ".attn.to_out.0.": ".attn.wo.",
    ".attn.to_": ".attn.w",
    ".norm_q.weight": ".qknorm.qnorm.scale",
    ".norm_k.weight": ".qknorm.knorm.scale",
    ".ff.": ".mlp.",
    ".norm1.weight": ".prenorm.scale",
    ".norm2.weight": ".postnorm.scale",
    ".scale_shift_table": ".mod.lin",
}


def _sd3(state):
    # The last block's text stream has only a scale and a shift, like the final layer.
    last = max(int(key.split(".")[1]) for key in state if key.startswith("transformer_blocks."))
    state = swap(state, "^norm_out.", f"^transformer_blocks.{last}.norm1_context.")
    return rename(fuse(fuse(state, "qkv", QKV), "added_qkv", ADDED_QKV), SD3)


def _aura(state):
    return rename(rename(swap(state, "^norm_out."), AURA_JOINT, "^joint_"), AURA)


def _sana(state):
    state = rename(fuse(fuse(state, "qkv", QKV, ".attn1."), "kv_linear", QKV[1:]), SANA)
    # The converter insists on two tensors that it then discards.
    caption = state["y_embedder.y_proj.fc1.weight"]
    return state | {
        "pos_embed": caption.new_zeros(1, 4, caption.shape[0]),
        "y_embedder.y_embedding": caption.new_zeros(TOKENS, caption.shape[1]),
    }


def _krea2(state):
    return {
        key: weight.flatten() if key.endswith(".mod.lin") else weight for key, weight in rename(state, KREA2).items()
    }


def _inputs(normal, batch=1, timestep=400.0):
    return {
        "hidden_states": normal(batch, 8, 4, 6),
        "encoder_hidden_states": normal(batch, TOKENS, 96),
        "timestep": torch.full([batch], timestep),
    }


def _qwen21_inputs(normal):
    return _inputs(normal, timestep=0.4) | {
        "hidden_states": normal(1, 8, 32),
        "img_shapes": [[(1, 2, 4)]],
        "img_mask": torch.tensor([[False] * TOKENS + [True] * 2]),  # A slot stands for four of the image's tokens.
    }


def _krea2_inputs(normal):
    return {
        "hidden_states": normal(1, 6, 32),
        "encoder_hidden_states": normal(1, TOKENS, 2, 96),
        "timestep": torch.tensor([0.4]),
        "position_ids": torch.cat([torch.zeros(TOKENS, 3), grid(1, 2, 3)]),
        "encoder_attention_mask": mask(4),
    }


def _ideogram_inputs(normal):
    return {
        "hidden_states": normal(1, TOKENS + 6, 32),
        "timestep": torch.tensor([0.4]),
        "encoder_hidden_states": normal(1, TOKENS, 96),
        "position_ids": torch.cat([grid(TOKENS, 1, 1), grid(1, 2, 3) + TOKENS]).long()[None],
        "segment_ids": None,
        "indicator": torch.tensor([[3] * TOKENS + [2] * 6]),  # Text, and then the image.
    }


def _ernie_inputs(normal):
    return {
        "hidden_states": normal(1, 32, 2, 3),
        "timestep": torch.tensor([400.0]),
        "text_bth": normal(1, TOKENS, 96),
        "text_lens": torch.tensor([4]),
    }


FAMILIES = {
    "HiDreamImageTransformer2DModel": Family(
        diffusion.HIDREAM, lambda: diffusion.inputs("hidream") | {"return_dict": False}
    ),
    "SD3Transformer2DModel": Family(
        HEADS
        | {
            "sample_size": 8,
            "in_channels": 8,
            "out_channels": 8,
            "num_layers": 2,
            "joint_attention_dim": 96,
            "caption_projection_dim": 64,
            "pooled_projection_dim": 32,
            "pos_embed_max_size": 6,
            "dual_attention_layers": [0],
            "qk_norm": "rms_norm",
        },
        seeded(lambda normal: _inputs(normal) | {"pooled_projections": normal(1, 32)}),
        _sd3,
    ),
    "QwenImageTransformer2DModel": Family(
        HEADS
        | {
            "in_channels": 32,
            "out_channels": 8,
            "num_layers": 1,
            "joint_attention_dim": 96,
            "axes_dims_rope": [8, 12, 12],
        },
        seeded(
            lambda normal: (
                _inputs(normal, timestep=0.4)
                | {
                    "hidden_states": normal(1, 6, 32),
                    "encoder_hidden_states_mask": mask(4),
                    "img_shapes": [[(1, 2, 3)]],
                }
            )
        ),
    ),
    "ZImageTransformer2DModel": Family(
        {
            "in_channels": 8,
            "dim": 96,  # The MLP is 8/3 as wide.
            "n_layers": 1,
            "n_refiner_layers": 1,
            "n_heads": 3,
            "n_kv_heads": 3,
            "cap_feat_dim": 64,
            "axes_dims": [8, 12, 12],
            "axes_lens": [64, 16, 16],
        },
        seeded(lambda normal: {"x": [normal(8, 1, 4, 6)], "t": torch.tensor([0.4]), "cap_feats": [normal(TOKENS, 64)]}),
        lambda state: rename(fuse(state, "qkv", QKV), Z_IMAGE),
    ),
    "Lumina2Transformer2DModel": Family(
        {
            "sample_size": 8,
            "in_channels": 8,
            "hidden_size": 96,
            "num_layers": 1,
            "num_refiner_layers": 1,
            "num_attention_heads": 3,  # Three to one, as the converter splits q, k and v.
            "num_kv_heads": 1,
            "multiple_of": 32,
            "axes_dim_rope": [8, 12, 12],
            "axes_lens": [32, 16, 16],
            "cap_feat_dim": 96,
        },
        seeded(lambda normal: _inputs(normal, batch=2, timestep=0.4) | {"encoder_attention_mask": mask(TOKENS, 3)}),
        lambda state: rename(fuse(state, "qkv", QKV), LUMINA2),
    ),
    "AuraFlowTransformer2DModel": Family(
        HEADS
        | {
            "sample_size": 8,
            "in_channels": 8,
            "out_channels": 8,
            "num_mmdit_layers": 1,
            "num_single_dit_layers": 1,
            "joint_attention_dim": 96,
            "caption_projection_dim": 64,
            "pos_embed_max_size": 16,
        },
        seeded(lambda normal: _inputs(normal, timestep=0.4)),
        _aura,
    ),
    "SanaTransformer2DModel": Family(
        HEADS
        | {
            "sample_size": 8,
            "in_channels": 8,
            "out_channels": 8,
            "num_layers": 1,
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 32,
            "cross_attention_dim": 64,
            "caption_channels": 96,
        },
        seeded(_inputs),
        _sana,
    ),
    "QwenImage21Transformer2DModel": Family(
        HEADS
        | {"in_channels": 32, "out_channels": 32, "num_layers": 1, "context_in_dim": 96, "axes_dims_rope": [8, 12, 12]},
        seeded(_qwen21_inputs),
        lambda state: fuse(state, "gate_up", ("gate_layer", "proj"), ".img_mlp."),
    ),
    "Krea2Transformer2DModel": Family(
        HEADS
        | {
            "in_channels": 32,
            "num_layers": 1,
            "num_key_value_heads": 1,
            "intermediate_size": 128,
            "timestep_embed_dim": 32,
            "text_hidden_dim": 96,
            "num_text_layers": 2,
            "text_num_attention_heads": 3,
            "text_num_key_value_heads": 3,
            "text_intermediate_size": 128,
            "num_layerwise_text_blocks": 1,
            "num_refiner_text_blocks": 1,
            "axes_dims_rope": [8, 12, 12],
        },
        seeded(_krea2_inputs),
        _krea2,
    ),
    "Ideogram46Transformer2DModel": Family(
        HEADS
        | {
            "in_channels": 32,
            "ref_in_channels": 64,
            "num_layers": 1,
            "intermediate_size": 128,
            "adaln_dim": 32,
            "llm_features_dim": 96,
            "mrope_section": [6, 5, 5],
        },
        seeded(_ideogram_inputs),
        lambda state: rename(fuse(state, "qkv", QKV), {".to_out.0.": ".o."}),
    ),
    # Its last layer starts at zero, and so does its output until the weights are replaced.
    "ErnieImageTransformer2DModel": Family(
        {
            "hidden_size": 64,
            "num_attention_heads": 2,
            "num_layers": 1,
            "ffn_hidden_size": 128,
            "in_channels": 32,
            "out_channels": 32,
            "text_in_dim": 96,
            "rope_axes_dim": [8, 12, 12],
        },
        seeded(_ernie_inputs),
    ),
}
