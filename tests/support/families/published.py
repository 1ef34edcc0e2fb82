"""The class and the configuration of published models."""

HIDREAM = {
    "patch_size": 2,
    "in_channels": 16,
    "out_channels": 16,
    "num_layers": 16,
    "num_single_layers": 32,
    "attention_head_dim": 128,
    "num_attention_heads": 20,
    "caption_channels": [4096, 4096],
    "text_emb_dim": 2048,
    "num_routed_experts": 4,
    "num_activated_experts": 2,
    "axes_dims_rope": [64, 32, 32],
    "max_resolution": [128, 128],
    "llama_layers": [*range(32), *[31] * 16],
}
CHROMA_AND_FLUX = {
    "patch_size": 1,
    "in_channels": 64,
    "num_layers": 19,
    "num_single_layers": 38,
    "attention_head_dim": 128,
    "num_attention_heads": 24,
    "joint_attention_dim": 4096,
    "axes_dims_rope": [16, 56, 56],
}
FLUX = CHROMA_AND_FLUX | {"pooled_projection_dim": 768, "guidance_embeds": True}
CHROMA = CHROMA_AND_FLUX | {"approximator_num_channels": 64, "approximator_hidden_dim": 5120, "approximator_layers": 5}
QWEN_IMAGE = {
    "patch_size": 2,
    "in_channels": 64,
    "out_channels": 16,
    "num_layers": 60,
    "attention_head_dim": 128,
    "num_attention_heads": 24,
    "joint_attention_dim": 3584,
    "guidance_embeds": False,
    "axes_dims_rope": [16, 56, 56],
}
Z_IMAGE = {
    "all_patch_size": [2],
    "all_f_patch_size": [1],
    "in_channels": 16,
    "dim": 3840,
    "n_layers": 30,
    "n_refiner_layers": 2,
    "n_heads": 30,
    "n_kv_heads": 30,
    "norm_eps": 1e-5,
    "qk_norm": True,
    "cap_feat_dim": 2560,
    "rope_theta": 256.0,
    "t_scale": 1000.0,
    "axes_dims": [32, 48, 48],
    "axes_lens": [1536, 512, 512],
}
WAN_IMAGE = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}


def _flux2(layers, single_layers, heads, text_width, guidance):
    return "Flux2Transformer2DModel", {
        "patch_size": 1,
        "in_channels": 128,
        "num_layers": layers,
        "num_single_layers": single_layers,
        "attention_head_dim": 128,
        "num_attention_heads": heads,
        "joint_attention_dim": text_width,
        "timestep_guidance_channels": 256,
        "mlp_ratio": 3.0,
        "axes_dims_rope": [32, 32, 32, 32],
        "rope_theta": 2000,
        "eps": 1e-6,
        "guidance_embeds": guidance,
    }


def _sd3(depth, **settings):
    return "SD3Transformer2DModel", {
        "sample_size": 128,
        "patch_size": 2,
        "in_channels": 16,
        "out_channels": 16,
        "num_layers": depth,
        "attention_head_dim": 64,
        "num_attention_heads": depth,
        "joint_attention_dim": 4096,
        "caption_projection_dim": 64 * depth,
        "pooled_projection_dim": 2048,
        "pos_embed_max_size": 192,
        **settings,
    }


def _wan(**settings):
    return "WanTransformer3DModel", {
        "patch_size": [1, 2, 2],
        "num_attention_heads": 40,
        "attention_head_dim": 128,
        "in_channels": 16,
        "out_channels": 16,
        "text_dim": 4096,
        "freq_dim": 256,
        "ffn_dim": 13824,
        "num_layers": 40,
        "cross_attn_norm": True,
        "qk_norm": "rms_norm_across_heads",
        "eps": 1e-6,
        "rope_max_seq_len": 1024,
        **settings,
    }


PUBLISHED = {
    "HiDream-I1": ("HiDreamImageTransformer2DModel", HIDREAM),
    "FLUX.1-dev": ("FluxTransformer2DModel", FLUX),
    "FLUX.1-schnell": ("FluxTransformer2DModel", FLUX | {"guidance_embeds": False}),
    "FLUX.1-Fill-dev": ("FluxTransformer2DModel", FLUX | {"in_channels": 384, "out_channels": 64}),
    "Chroma": ("ChromaTransformer2DModel", CHROMA),
    "FLUX.2-dev": _flux2(8, 48, 48, 15360, guidance=True),
    "FLUX.2-klein-4B": _flux2(5, 20, 24, 7680, guidance=False),
    "FLUX.2-klein-9B": _flux2(8, 24, 32, 12288, guidance=False),
    "SD3-medium": _sd3(24),
    "SD3.5-medium": _sd3(24, qk_norm="rms_norm", pos_embed_max_size=384, dual_attention_layers=list(range(13))),
    "SD3.5-large": _sd3(38, qk_norm="rms_norm"),
    "Qwen-Image": ("QwenImageTransformer2DModel", QWEN_IMAGE),
    "Z-Image-Turbo": ("ZImageTransformer2DModel", Z_IMAGE),
    "Wan2.1-T2V-1.3B": _wan(num_attention_heads=12, ffn_dim=8960, num_layers=30),
    "Wan2.1-T2V-14B": _wan(),
    "Wan2.1-I2V-14B": _wan(**WAN_IMAGE),
    "Wan2.1-FLF2V-14B": _wan(**WAN_IMAGE, pos_embed_seq_len=514),
    "Wan2.2-TI2V-5B": _wan(num_attention_heads=24, ffn_dim=14336, num_layers=30, in_channels=48, out_channels=48),
    "Wan2.2-I2V-A14B": _wan(in_channels=36),
}
