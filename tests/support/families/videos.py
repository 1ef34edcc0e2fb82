"""The video transformers that are not built on Wan."""

import torch

from support.families.family import HEADS, TOKENS, Family, grid, mask, seeded
from support.families.keys import ADDED_QKV, QK_NORMS, QKV, feed_forward, fuse, fuse_streams, mlp, rename, swap

LTX = QK_NORMS | {
    "proj_in.": "patchify_proj.",
    "time_embed.": "adaln_single.",
    "av_cross_attn_video_scale_shift.": "av_ca_video_scale_shift_adaln_single.",
    "av_cross_attn_audio_scale_shift.": "av_ca_audio_scale_shift_adaln_single.",
    "av_cross_attn_video_a2v_gate.": "av_ca_a2v_gate_adaln_single.",
    "av_cross_attn_audio_v2a_gate.": "av_ca_v2a_gate_adaln_single.",
    "video_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_video",
    "audio_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_audio",
}
MOCHI = {
    "^patch_embed.": "x_embedder.",
    **mlp("^time_embed.timestep_embedder", "t_embedder.mlp"),
    "^time_embed.pooler.": "t5_y_embedder.",
    "^time_embed.caption_proj.": "t5_yproj.",
    "^transformer_blocks.": "blocks.",
    ".norm1.linear.": ".mod_x.",
    ".norm1_context.linear.": ".mod_y.",
    ".norm1_context.linear_1.": ".mod_y.",
    ".attn1.": ".attn.",
    ".norm_q.": ".q_norm_x.",
    ".norm_k.": ".k_norm_x.",
    ".norm_added_q.": ".q_norm_y.",
    ".norm_added_k.": ".k_norm_y.",
    ".to_out.0.": ".proj_x.",
    ".to_add_out.": ".proj_y.",
    **feed_forward(".ff", ".mlp_x", "w1", "w2"),
    **feed_forward(".ff_context", ".mlp_y", "w1", "w2"),
    "^norm_out.linear.": "final_layer.mod.",
    "^proj_out.": "final_layer.linear.",
}
HUNYUAN_REFINER = {
    "^context_embedder.": "txt_in.",
    **mlp(".time_text_embed.timestep_embedder", ".t_embedder.mlp"),
    ".time_text_embed.text_embedder.": ".c_embedder.",
    ".proj_in.": ".input_embedder.",
    ".token_refiner.refiner_blocks.": ".individual_token_refiner.blocks.",
    ".attn.qkv.": ".self_attn_qkv.",
    ".attn.to_out.0.": ".self_attn_proj.",
    ".norm_out.linear.": ".adaLN_modulation.1.",
    **feed_forward(".ff", ".mlp", "fc1", "fc2"),
}
HUNYUAN_SINGLE = QK_NORMS | {
    "^single_transformer_blocks.": "single_blocks.",
    ".attn.": ".",
    ".norm.linear.": ".modulation.linear.",
    ".proj_out.": ".linear2.",
}
HUNYUAN = QK_NORMS | {
    "^x_embedder.": "img_in.",
    **mlp("^time_text_embed.timestep_embedder", "time_in.mlp"),
    **mlp("^time_text_embed.guidance_embedder", "guidance_in.mlp"),
    **mlp("^time_text_embed.text_embedder", "vector_in", "in_layer", "out_layer"),
    "^transformer_blocks.": "double_blocks.",
    ".attn.added_qkv.": ".txt_attn_qkv.",
    ".attn.norm_added_q.": ".txt_attn_q_norm.",
    ".attn.norm_added_k.": ".txt_attn_k_norm.",
    ".attn.to_add_out.": ".txt_attn_proj.",
    ".attn.to_out.0.": ".img_attn_proj.",
    ".attn.": ".img_attn_",
    ".norm1.linear.": ".img_mod.linear.",
    ".norm1_context.linear.": ".txt_mod.linear.",
    **feed_forward(".ff", ".img_mlp", "fc1", "fc2"),
    **feed_forward(".ff_context", ".txt_mlp", "fc1", "fc2"),
    "^norm_out.linear.": "final_layer.adaLN_modulation.1.",
    "^proj_out.": "final_layer.linear.",
}
COSMOS_PREDICT2 = QK_NORMS | {
    "^time_embed.t_embedder.": "^t_embedder.1.",
    "^time_embed.norm.": "^t_embedding_norm.",
    "^patch_embed.proj.": "^x_embedder.proj.1.",
    "^transformer_blocks.": "^blocks.",
    ".norm1.linear_": ".adaln_modulation_self_attn.",
    ".norm2.linear_": ".adaln_modulation_cross_attn.",
    ".norm3.linear_": ".adaln_modulation_mlp.",
    ".attn1.": ".self_attn.",
    ".attn2.": ".cross_attn.",
    **{f".to_{part}.": f".{part}_proj." for part in "qkv"},
    ".to_out.0.": ".output_proj.",
    **feed_forward(".ff", ".mlp", "layer1", "layer2"),
    "^norm_out.linear_": "^final_layer.adaln_modulation.",
    "^proj_out.": "^final_layer.linear.",
    "^": "net.",
}
MINIMAX = QK_NORMS | {
    "^transformer_blocks.": "blocks.",
    ".refiner_blocks.": ".blocks.",
    **mlp("^time_embedder", "time_embedder", "proj_in", "proj_out"),
    "^proj_in.": "video_patch_proj.",
    "^audio_proj_in.": "audio_patch_proj.",
    "^context_embedder.": "condition_proj.",
    ".to_out.0.": ".out_proj.",
    **feed_forward(".ff", ".mlp", "fc1", "fc2"),
    "^norm_out.norm.": "final_layer.norm.",
    "^norm_out.linear.": "final_layer.adaln_proj.linear.",
    "^proj_out.": "final_layer.video_out.",
    "^audio_proj_out.": "final_layer.audio_out.",
}


def _ltx(state):
    return rename(state, LTX)


def _mochi(state):
    state = swap(state, "^norm_out.", ".net.0.proj.")
    return rename(fuse(fuse(state, "qkv_x", QKV, ".attn1."), "qkv_y", ADDED_QKV), MOCHI)


def _hunyuan(state):
    state = rename(swap(fuse_streams(state), "^norm_out."), HUNYUAN_REFINER, "^context_embedder.")
    return rename(rename(state, HUNYUAN_SINGLE, "^single_"), HUNYUAN)


def _minimax(state):
    return rename(fuse(swap(state, ".net.0.proj."), "qkv_proj", QKV), MINIMAX)


def _inputs(normal):
    return {
        "hidden_states": normal(1, 8, 2, 4, 6),
        "encoder_hidden_states": normal(1, TOKENS, 96),
        "timestep": torch.tensor([400.0]),
    }


def _masked_inputs(normal):
    return _inputs(normal) | {"encoder_attention_mask": mask(4)}


def _hunyuan_inputs(normal):
    return _masked_inputs(normal) | {"pooled_projections": normal(1, 32), "guidance": torch.tensor([3500.0])}


def _ltx_inputs(normal):
    return _inputs(normal) | {
        "hidden_states": normal(1, 12, 32),
        "encoder_attention_mask": mask(4).float(),
        "num_frames": 2,
        "height": 2,
        "width": 3,
    }


def _ltx2_inputs(normal):
    return _ltx_inputs(normal) | {
        "audio_hidden_states": normal(1, 3, 32),
        "audio_encoder_hidden_states": normal(1, TOKENS, 96),
        "audio_num_frames": 3,
    }


def _minimax_inputs(normal):
    tags = torch.tensor([1] * TOKENS + [0] * 4 + [2] * 3)  # One sequence of text, video and audio.
    video, text, audio = (torch.where(tags == tag)[0] for tag in range(3))
    return {
        "hidden_states": normal(1, len(video), 32),
        "audio_hidden_states": normal(1, len(audio), 32),
        "encoder_hidden_states": normal(1, TOKENS, 96),
        "timestep": torch.tensor([0.4, 0.6]),
        "timestep_indices": (tags == 2).long(),
        "token_tags": tags,
        "position_ids": grid(2, 2, 3),
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


SMALL = HEADS | {"in_channels": 8, "out_channels": 8, "num_layers": 1, "text_embed_dim": 96}
SMALL_LTX = HEADS | {
    "in_channels": 32,
    "out_channels": 32,
    "num_layers": 1,
    "cross_attention_dim": 64,
    "caption_channels": 96,
}
FAMILIES = {
    "LTXVideoTransformer3DModel": Family(SMALL_LTX, seeded(_ltx_inputs), _ltx),
    "LTX2VideoTransformer3DModel": Family(
        SMALL_LTX
        | {
            "audio_in_channels": 32,
            "audio_out_channels": 32,
            "audio_num_attention_heads": 2,
            "audio_attention_head_dim": 16,
            "audio_cross_attention_dim": 32,
        },
        seeded(_ltx2_inputs),
        _ltx,
    ),
    "MochiTransformer3DModel": Family(
        SMALL
        | {
            "num_layers": 48,  # The converter takes no other number.
            "num_attention_heads": 3,  # The MLPs are 8/3 as wide as their streams.
            "pooled_projection_dim": 96,
            "time_embed_dim": 32,
        },
        seeded(_masked_inputs),
        _mochi,
    ),
    "HunyuanVideoTransformer3DModel": Family(
        SMALL
        | {
            "num_single_layers": 0,  # The converter cuts these at 3072 rows, and gives the MLP what is left.
            "num_refiner_layers": 1,
            "pooled_projection_dim": 32,
            "rope_axes_dim": [8, 12, 12],
        },
        seeded(_hunyuan_inputs),
        _hunyuan,
    ),
    "CosmosTransformer3DModel": Family(
        SMALL
        | {
            "adaln_lora_dim": 32,
            "max_size": [4, 16, 16],
            "extra_pos_embed_type": None,
            "concat_padding_mask": False,  # The mask would be resized by torchvision.
        },
        seeded(_inputs),
        lambda state: rename(state, COSMOS_PREDICT2),
    ),
    "MotifVideoTransformer3DModel": Family(
        SMALL | {"num_single_layers": 1, "rope_axes_dim": [8, 12, 12]}, seeded(_masked_inputs)
    ),
    "MiniMaxH3Transformer3DModel": Family(
        HEADS
        | {
            "hidden_size": 96,
            "num_layers": 1,
            "num_refiner_layers": 1,
            "ffn_dim": 128,
            "in_channels": 8,
            "text_dim": 96,
            "freq_dim": 32,
            "time_embed_hidden_dim": 64,
            "time_embed_dim": 32,
            "rope_freq_dim": 4,
        },
        seeded(_minimax_inputs),
        _minimax,
    ),
}
