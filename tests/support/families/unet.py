"""SDXL's UNet."""

import torch

from support.families.family import TOKENS, Family, seeded
from support.families.keys import mlp, rename

RESNET = {
    ".norm1.": ".in_layers.0.",
    ".conv1.": ".in_layers.2.",
    ".time_emb_proj.": ".emb_layers.1.",
    ".norm2.": ".out_layers.0.",
    ".conv2.": ".out_layers.3.",
    ".conv_shortcut.": ".skip_connection.",
}
ENDS_AND_MIDDLE = {
    **mlp("^time_embedding", "time_embed"),
    **mlp("^add_embedding", "label_emb.0"),
    "^conv_in.": "input_blocks.0.0.",
    "^mid_block.resnets.0.": "middle_block.0.",
    "^mid_block.attentions.0.": "middle_block.1.",
    "^mid_block.resnets.1.": "middle_block.2.",
    "^conv_norm_out.": "out.0.",
    "^conv_out.": "out.2.",
}


def _unet(state):
    """The original numbers its blocks straight through the levels, and each is a resnet, then what follows it."""
    levels = len({key.split(".")[1] for key in state if key.startswith("up_blocks.")})
    depth = len({key.split(".")[3] for key in state if key.startswith("up_blocks.0.resnets.")})
    table = dict(ENDS_AND_MIDDLE)
    for level in range(levels):
        down, up, first = f"^down_blocks.{level}", f"^up_blocks.{level}", level * depth
        for layer in range(depth):
            for place, kind in enumerate(("resnets", "attentions")):
                table[f"{down}.{kind}.{layer}."] = f"input_blocks.{first + layer + 1}.{place}."
                table[f"{up}.{kind}.{layer}."] = f"output_blocks.{first + layer}.{place}."
        attends = any(key.startswith(f"up_blocks.{level}.attentions.") for key in state)
        table[f"{down}.downsamplers.0.conv."] = f"input_blocks.{first + depth}.0.op."
        table[f"{up}.upsamplers.0."] = f"output_blocks.{first + depth - 1}.{1 + attends}."
    return rename(rename(state, RESNET, ".resnets."), table)


def _inputs(normal):
    return {
        "sample": normal(1, 4, 4, 6),
        "timestep": torch.tensor([400.0]),
        "encoder_hidden_states": normal(1, TOKENS, 96),
        "added_cond_kwargs": {"text_embeds": normal(1, 32), "time_ids": torch.tensor([[32.0, 48, 0, 0, 32, 48]])},
    }


SDXL = {
    "sample_size": 8,
    "block_out_channels": [32, 64],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "attention_head_dim": [1, 2],
    "cross_attention_dim": 96,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 16,
    "projection_class_embeddings_input_dim": 32 + 6 * 16,
}
FAMILIES = {"UNet2DConditionModel": Family(SDXL, seeded(_inputs), _unet)}
