"""Small random VAEs, and their tensors under the names that their authors published."""

import re

import diffusers
import torch

from support.families.keys import rename

# As in diffusers' script that converts Wan 2.2.
# fmt: off
WAN_2_2_MEAN = [
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891, 0.1570,
    -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502, -0.2055, -0.0322,
    0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520,
    0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
]
WAN_2_2_DEVIATION = [
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165,
    0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659, 0.7069, 0.5338, 0.4889, 0.4917,
    0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600,
    0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
]
# fmt: on
FLUX = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159, "sample_size": 1024}
FLUX |= {"use_quant_conv": False, "use_post_quant_conv": False}
WAN_2_2 = {"z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
WAN_2_2 |= {"scale_factor_spatial": 16, "latents_mean": WAN_2_2_MEAN, "latents_std": WAN_2_2_DEVIATION}


def levels(*widths, **more):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * len(widths)}
    return blocks | {"up_block_types": ["UpDecoderBlock2D"] * len(widths), "block_out_channels": list(widths)} | more


# The class, its small configuration and its published one.
VAES = {
    "flux": ("AutoencoderKL", FLUX | levels(32, 64), FLUX | levels(128, 256, 512, 512, layers_per_block=2)),
    "flux2": ("AutoencoderKLFlux2", levels(32, 64, layers_per_block=1), {}),
    "qwen": ("AutoencoderKLQwenImage", {"base_dim": 4}, {}),
    "wan2.1": ("AutoencoderKLWan", {"base_dim": 4}, {}),
    "wan2.2": (
        "AutoencoderKLWan",
        WAN_2_2 | {"base_dim": 4, "decoder_base_dim": 8},
        WAN_2_2 | {"base_dim": 160, "decoder_base_dim": 256},
    ),
}


@torch.no_grad()
def dense(name, **settings):
    kind, config, _ = VAES[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(diffusers, kind)(**config | settings).eval().requires_grad_(False)
        for weight in model.state_dict().values():
            if weight.is_floating_point():
                weight.add_(torch.randn_like(weight) * 0.02)
    return model


def original(model):
    names = _wan if "z_dim" in model.config else _ldm
    return {name: weight.contiguous() for name, weight in names(model.state_dict(), model.config).items()}


def _ldm(state, config):
    last, table = len(config.block_out_channels) - 1, {}
    for level in range(last + 1):
        table |= {f".down_blocks.{level}.": f".down.{level}.", f".up_blocks.{level}.": f".up.{last - level}."}
    table |= {f".mid_block.resnets.{at}.": f".mid.block_{at + 1}." for at in (0, 1)}
    table |= {".mid_block.attentions.0.": ".mid.attn_1.", ".group_norm.": ".norm.", ".to_out.0.": ".proj_out."}
    table |= {f".to_{part}.": f".{part}." for part in "qkv"}
    table |= {".resnets.": ".block.", "samplers.0.": "sample.", ".conv_shortcut.": ".nin_shortcut."}
    table |= {".conv_norm_out.": ".norm_out."}
    if "batch_norm_eps" in config:
        table |= {"^quant_conv.": "encoder.quant_conv.", "^post_quant_conv.": "decoder.post_quant_conv."}
    return {name: each[..., None, None] if each.ndim == 2 else each for name, each in rename(state, table).items()}


def _wan(state, config):
    inner = {".norm1.": ".residual.0.", ".conv1.": ".residual.2.", ".norm2.": ".residual.3.", ".conv2.": ".residual.6."}
    table = inner | {".conv_shortcut.": ".shortcut.", ".norm_out.": ".head.0.", ".conv_out.": ".head.2."}
    table |= {".conv_in.": ".conv1.", "^quant_conv.": "conv1.", "^post_quant_conv.": "conv2."}
    table |= {".mid_block.resnets.0.": ".middle.0.", ".mid_block.resnets.1.": ".middle.2."}
    table |= {".mid_block.attentions.0.": ".middle.1."}

    def block(match):
        way, level = match[1], int(match[2])
        place = int(match[3] or config.num_res_blocks + (way == "up"))  # The resampler follows the resnets.
        if config.get("is_residual"):
            return f"{way}samples.{level}.{way}samples.{place}."
        return f"{way}samples.{level * (config.num_res_blocks + 2) + place}."

    pattern = r"(down|up)_blocks\.(\d+)\.(?:resnets\.(\d+)|\1samplers?(?:\.0)?)\."
    nested = {re.sub(pattern, block, name): each for name, each in rename(state, table).items()}
    return rename(nested, {".down_blocks.": ".downsamples."})
