"""Lumina2's own graph breaks: it reads its captions' lengths on the host, to cut out their padding."""

from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.utils import apply_lora_scale
from torch import Tensor

from mllama_gguf.diffusion.patches import expect_forward, replace_forward


@apply_lora_scale("attention_kwargs")
def _with_padding(
    model: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    encoder_attention_mask: Tensor,
    attention_kwargs: dict[str, Any] | None = None,
    return_dict: bool = True,
) -> Any:
    """The padding stays between each caption and its image, under a mask. Positions skip it, so nothing changes."""
    batch, channels, height, width = hidden_states.shape
    size, tokens = model.config.patch_size, encoder_attention_mask.shape[1]
    rows, columns = height // size, width // size
    lengths = encoder_attention_mask.sum(1, keepdim=True).long()
    places = torch.arange(tokens + rows * columns, device=hidden_states.device).expand(batch, -1)
    is_text, patch = places < lengths, (places - tokens).clamp(min=0)
    positions = places.where(is_text, lengths), patch // columns, patch % columns
    tables = model.rope_embedder.freqs_cis
    rotation = torch.cat([table.to(places.device)[at] for table, at in zip(tables, positions, strict=True)], dim=-1)

    time, text = model.time_caption_embed(hidden_states, timestep, encoder_hidden_states)
    patches = hidden_states.view(batch, channels, rows, size, columns, size).permute(0, 2, 4, 3, 5, 1)
    image = model.x_embedder(patches.reshape(batch, rows * columns, -1))
    for layer in model.context_refiner:
        text = layer(text, encoder_attention_mask, rotation[:, :tokens] * is_text[:, :tokens, None])
    for layer in model.noise_refiner:
        image = layer(image, None, rotation[:, tokens:], time)
    x, visible = torch.cat([text, image], dim=1), is_text | (places >= tokens)
    for layer in model.layers:
        x = layer(x, visible, rotation, time)

    patches = model.norm_out(x[:, tokens:], time).view(batch, rows, columns, size, size, -1)
    sample = patches.permute(0, 5, 1, 3, 2, 4).reshape(batch, -1, height, width)
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


def check(model: Any) -> None:
    expect_forward(model, _with_padding)


def remove_breaks(model: Any) -> None:
    replace_forward(model, _with_padding, only_compiled=True)  # Outside a graph, cutting the padding out is quicker.
