"""The image transformers that are not named like Flux."""

import torch

from support import diffusion
from support.families.family import TOKENS, Family, mask, seeded
from support.families.keys import ADDED_QKV, QKV, feed_forward, fuse, mlp, rename, swap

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
NEXT_ATTENTION = {".to_out.0.": ".out.", ".norm_q.": ".q_norm.", ".norm_k.": ".k_norm."}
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


def _sd3(state):
    # The last block's text stream has only a scale and a shift, like the final layer.
    last = max(int(key.split(".")[1]) for key in state if key.startswith("transformer_blocks."))
    state = swap(state, "^norm_out.", f"^transformer_blocks.{last}.norm1_context.")
    return rename(fuse(fuse(state, "qkv", QKV), "added_qkv", ADDED_QKV), SD3)


def _inputs(normal, batch=1, timestep=400.0):
    return {
        "hidden_states": normal(batch, 8, 4, 6),
        "encoder_hidden_states": normal(batch, TOKENS, 96),
        "timestep": torch.full([batch], timestep),
    }


HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}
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
}
