"""Wan and the models built on it."""

import torch
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

from support.families.family import TOKENS, Family, seeded
from support.families.keys import feed_forward, fuse, mlp, rename

ATTENTION = {
    ".to_q.": ".q.",
    ".to_k.": ".k.",
    ".to_v.": ".v.",
    ".to_out.0.": ".o.",
    ".add_k_proj.": ".k_img.",
    ".add_v_proj.": ".v_img.",
    ".norm_added_k.": ".norm_k_img.",
}
WAN = ATTENTION | {
    **mlp("condition_embedder.time_embedder", "time_embedding"),
    **mlp("condition_embedder.text_embedder", "text_embedding"),
    "condition_embedder.time_proj.": "time_projection.1.",
    "condition_embedder.image_embedder.": "img_emb.",
    "img_emb.norm1.": "img_emb.proj.0.",
    **feed_forward("img_emb.ff", "img_emb.proj", "1", "3"),
    "img_emb.norm2.": "img_emb.proj.4.",
    "img_emb.pos_embed": "img_emb.emb_pos",  # First and last frame only. diffusers' converter has no rule for it.
    ".attn1.": ".self_attn.",
    ".attn2.": ".cross_attn.",
    ".norm2.": ".norm3.",
    **feed_forward(".ffn", ".ffn"),
    "^scale_shift_table": "head.modulation",
    ".scale_shift_table": ".modulation",
    "^proj_out.": "head.head.",
    ".proj_in.": ".before_proj.",
    ".proj_out.": ".after_proj.",
}
FACE_ADAPTER = {
    "^face_adapter.": "face_adapter.fuser_blocks.",
    ".norm_q.": ".q_norm.",
    ".norm_k.": ".k_norm.",
    ".to_q.": ".linear1_q.",
    ".to_out.": ".linear2.",
}
FACE_ENCODER = {f".{name}.": f".{name}.conv." for name in ("conv1_local", "conv2", "conv3")}
MOTION_ENCODER = {
    ".motion_synthesis_weight": ".dec.direction.weight",
    ".motion_network.": ".enc.fc.",
    ".conv_in.weight": ".enc.net_app.convs.0.0.weight",
    ".conv_in.act_fn.": ".enc.net_app.convs.0.1.",
    **{f".res_blocks.{block}.": f".enc.net_app.convs.{block + 1}." for block in range(7)},
    ".conv_out.": ".enc.net_app.convs.8.",  # The converter expects it here, however few blocks come before.
    ".conv1.weight": ".conv1.0.weight",
    ".conv1.act_fn.": ".conv1.1.",
    ".conv2.weight": ".conv2.1.weight",
    ".conv2.act_fn.": ".conv2.2.",
    ".conv_skip.": ".skip.1.",
}


def _wan(state):
    return rename(state, WAN)


def _animate(state):
    state = {key: weight.view(1, -1, 1, 1) if key.endswith(".act_fn.bias") else weight for key, weight in state.items()}
    state = rename(fuse(state, "linear1_kv", ("to_k", "to_v"), "^face_adapter."), FACE_ADAPTER, "^face_adapter.")
    return _wan(rename(rename(state, FACE_ENCODER, "^face_encoder."), MOTION_ENCODER, "^motion_encoder."))


def _animate2(state):
    blocks = {key.split(".")[1] for key in state if key.startswith("blocks.")}
    return rename(state, ATTENTION | {f"^blocks.{block}.": f"blocks.{block}.block." for block in blocks})


def _inputs(normal, channels=8):
    return {
        "hidden_states": normal(1, channels, 2, 4, 6),
        "timestep": torch.tensor([400.0]),
        "encoder_hidden_states": normal(1, TOKENS, 96),
    }


def _animate_inputs(normal):
    return _inputs(normal, channels=20) | {
        "encoder_hidden_states_image": normal(1, 3, 32),
        "pose_hidden_states": normal(1, 8, 1, 4, 6),
        "face_pixel_values": normal(1, 3, 4, 8, 8),
    }


def _animate2_inputs(normal):
    """The pass over the reference, which fills the cache for the other."""
    return {
        "hidden_states": [normal(8, 2, 4, 6)],
        "condition_latents": [normal(12, 2, 4, 6)],
        "timestep": torch.tensor([400.0]),
        "encoder_hidden_states": [normal(TOKENS, 96)],
        "encoder_hidden_states_image": normal(1, 3, 1280),
        "kv_cache": WanAnimate2KVCache(1),
        "kv_cache_mode": "extract",
        "seq_len": 12,
        "offset_grid_sizes": torch.tensor([[2, 2, 3]]),
    }


SMALL = {
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "in_channels": 8,
    "out_channels": 8,
    "text_dim": 96,
    "freq_dim": 32,
    "ffn_dim": 128,
    "num_layers": 1,
    "rope_max_seq_len": 32,
}
FAMILIES = {
    "WanTransformer3DModel": Family(SMALL, seeded(_inputs), _wan),
    "SkyReelsV2Transformer3DModel": Family(SMALL, seeded(_inputs), _wan),
    "ChronoEditTransformer3DModel": Family(SMALL, seeded(_inputs), _wan),
    "WanVACETransformer3DModel": Family(
        SMALL | {"vace_layers": [0], "vace_in_channels": 16},
        seeded(lambda normal: _inputs(normal) | {"control_hidden_states": normal(1, 16, 2, 4, 6)}),
        _wan,
    ),
    "WanAnimateTransformer3DModel": Family(
        SMALL
        | {
            "in_channels": 20,
            "latent_channels": 8,
            "image_dim": 32,
            "motion_encoder_channel_sizes": {"4": 32, "8": 32},
            "motion_encoder_size": 8,
            "motion_style_dim": 32,
            "motion_dim": 4,
            "motion_encoder_dim": 32,
            "face_encoder_hidden_dim": 32,
            "face_encoder_num_heads": 2,
            "inject_face_latents_blocks": 1,
        },
        seeded(_animate_inputs),
        _animate,
    ),
    "WanAnimate2Transformer3DModel": Family(
        {
            "text_len": 8,
            "in_dim": 20,
            "dim": 64,
            "ffn_dim": 128,
            "freq_dim": 32,
            "text_dim": 96,
            "out_dim": 8,
            "num_heads": 2,
            "num_layers": 1,
        },
        seeded(_animate2_inputs),
        _animate2,
    ),
}
