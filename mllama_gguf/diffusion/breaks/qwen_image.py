"""Qwen-Image 2.1's own graph breaks: it reads on the host where its images lie among the text.

Only their places depend on a tensor's values, and no shape does. So here each token looks up where it comes from.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_qwenimage21 import (
    QwenImage21FlexAttnProcessor,
    build_qwenimage21_block_causal_mask,
)
from diffusers.utils import apply_lora_scale
from torch import Tensor

from mllama_gguf.diffusion.breaks.rotary import rotations
from mllama_gguf.diffusion.patches import expect_forward, has_plain_call, replace_forward
from mllama_gguf.internals import assert_in_graph

_PER_SLOT = 4  # The latents that one of the text encoder's image tokens stands for.


class _Layout(NamedTuple):
    """For each token of the joint sequence, in which the image to be drawn comes last."""

    slot: Tensor  # Its place in the text encoder's sequence.
    latent: Tensor  # Its place among the latents, if it is one.
    image: Tensor  # The number of its image, or -1 for text.
    positions: tuple[Tensor, Tensor, Tensor]  # Frame, row and column.


def _layout(is_slot: Tensor, shapes: list[tuple[int, int, int]]) -> _Layout:
    device, tables = is_slot.device, []
    for number, (_, height, width) in enumerate(shapes):
        at = torch.arange(height * width, device=device)
        # Rows and columns count from the middle. An image shares one frame, and then skips as many as it is long.
        row, column = at // width - (height + 1) // 2, at % width - (width + 1) // 2
        step = (at == height * width - 1) * max(height, width)
        tables.append(torch.stack([torch.full_like(at, number), row, column, step]))
    table = torch.cat(tables, dim=1)
    slots = table.shape[1] // _PER_SLOT
    assert_in_graph(is_slot.sum() * _PER_SLOT == table.shape[1], "img_mask does not mark the tokens of img_shapes.")

    ends = is_slot.long().mul(_PER_SLOT - 1).add(1).cumsum(0)
    tokens = torch.arange(is_slot.shape[0] + slots * (_PER_SLOT - 1), device=device)
    slot = torch.searchsorted(ends, tokens, right=True).clamp(max=is_slot.shape[0] - 1)
    is_image = is_slot[slot]
    latent = (is_image.cumsum(0) - 1).clamp(0, table.shape[1] - 1)
    number, row, column, step = table[:, latent]
    step = step.where(is_image, 1)
    frame = step.cumsum(0) - step
    positions = frame, row.where(is_image, frame), column.where(is_image, frame)
    return _Layout(slot, latent, number.where(is_image, -1), positions)


def _masking(model: Any, image: Tensor, visible: Tensor | None, batch: int, prompt: int | None) -> dict[str, Any]:
    """A block's keywords for attention that is causal, but for whole within an image.

    `prompt` is the length of the text, if there is no other image in it.
    """
    is_flex = [isinstance(block.attn.processor, QwenImage21FlexAttnProcessor) for block in model.transformer_blocks]
    if all(is_flex):
        return {"attention_mask": build_qwenimage21_block_causal_mask(image, visible, batch, image.device)}
    if prompt and not any(is_flex):
        return {"segments": [(0, prompt, True)], "key_valid": visible}
    at = torch.arange(image.shape[0], device=image.device)
    mask = (at[:, None] >= at) | ((image[:, None] == image) & (image >= 0))
    return {"attention_mask": mask[None, None] if visible is None else mask & visible[:, None, None]}


@apply_lora_scale("attention_kwargs")
def _forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: list[list[tuple[int, int, int]]],
    img_mask: Tensor,
    encoder_hidden_states_mask: Tensor | None = None,
    attention_kwargs: dict[str, Any] | None = None,
    kv_cache: Any = None,
    kv_cache_mode: str | None = None,
    return_dict: bool = True,
) -> Any:
    can_cache = model.config.causal_condition and kv_cache_mode in ("extract", "cached")
    if (kv_cache is not None and not can_cache) or (kv_cache is None and kv_cache_mode is not None):
        raise ValueError("A kv_cache needs causal_condition, and goes with a kv_cache_mode of 'extract' or 'cached'.")
    layout, target = _layout(img_mask[0], img_shapes[0]), math.prod(img_shapes[0][-1])
    is_text, slot = layout.image < 0, layout.slot.clamp(max=encoder_hidden_states.shape[1] - 1)
    prefix = is_text.shape[0] - target
    visible = None if encoder_hidden_states_mask is None else encoder_hidden_states_mask.bool()[:, slot] | ~is_text

    keywords: dict[str, Any]
    if kv_cache_mode == "cached":
        start, x = prefix, model.img_in(hidden_states[:, -target:])
        keywords = {"attention_mask": None if visible is None else visible[:, None, None]}
    else:
        text, latents = model.txt_in(encoder_hidden_states), model.img_in(hidden_states)
        start, x = 0, text[:, slot].where(is_text[:, None], latents[:, layout.latent])
        keywords = _masking(model, layout.image, visible, x.shape[0], prefix if len(img_shapes[0]) == 1 else None)
        # With a slice, dynamo would compile again for each length of prompt.
        keywords["cache_write_slice"] = None if kv_cache is None else torch.arange(prefix, device=x.device)
    rope = model.pos_embed
    rotation = rotations([at[start:] for at in layout.positions], rope.axes_dim, rope.theta, torch.float32)

    timestep, is_target = timestep.to(x.dtype), None
    if model.config.causal_condition:  # The prefix is modulated as at time 0, from one more row.
        timestep = torch.cat([timestep, timestep.new_zeros(1)])
        is_target = torch.arange(start, prefix + target, device=x.device) >= prefix
    time = model.time_text_embed(timestep, x)
    keywords |= {"modulation": model.modulation(time), "rotary_emb": rotation, "target_token_mask": is_target}
    for index, block in enumerate(model.transformer_blocks):
        cache = None if kv_cache is None else kv_cache.get_layer(index)
        x = block(hidden_states=x, layer_cache=cache, kv_cache_mode=kv_cache_mode, **keywords)
    sample = model.proj_out(model.norm_out(x, time, is_target))
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


def call_compiled(model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only the first entry of `img_shapes` is read, and the list's length would fix the batch's size."""
    if "img_shapes" in kwargs and has_plain_call(model):
        kwargs["img_shapes"] = kwargs["img_shapes"][:1]
    return call(*args, **kwargs)


def check(model: Any) -> None:
    expect_forward(model, _forward)


def remove_breaks(model: Any) -> None:
    replace_forward(model, _forward, only_compiled=True)
