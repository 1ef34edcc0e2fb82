"""WanAnimate2's own graph breaks: it keeps its videos' sizes in tensors, and each block reads them on the host.

It also computes on the device of one weight, which sequential offloading makes "meta".
"""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.functional import pad

from mllama_gguf.diffusion.breaks.rotary import rotations
from mllama_gguf.diffusion.patches import expect_forward, replace_forward
from mllama_gguf.internals import assert_in_graph

_POSITIONS, _THETA = 512, 10000  # For each axis of the rotary tables.
_TILE = 128  # The blocks pad the video's tokens, and then the reference's, to a multiple of it.
_SKIPPED_BLOCK = 9  # By guidance's unconditional pass.


@dataclass
class _Sizes:
    """Plain numbers, with as much of a tensor's interface as the blocks use."""

    numbers: Any

    def __getitem__(self, index: int) -> "_Sizes":
        return _Sizes(self.numbers[index])

    def tolist(self) -> Any:
        return self.numbers


def _reference_grids(given: Tensor, seen: list[list[int]] | None) -> list[list[int]]:
    """A graph cannot read the caller's, so it takes those of the latents that filled the cache."""
    if seen is None or not torch.compiler.is_compiling():
        return given.tolist()
    assert_in_graph((given == given.new_tensor(seen)).all(), "The grid sizes are not those of the reference's latents.")
    return seen


def _rotations(config: Any, offsets: list[int], device: torch.device) -> Tensor:
    head = config.dim // config.num_heads
    side = head // 6 * 2
    positions = [torch.arange(_POSITIONS, device=device) + offset for offset in offsets]
    return rotations(positions, (head - 2 * side, side, side), _THETA, torch.float64)


def _block_mask(model: Any, frames: int, area: int, device: torch.device) -> BlockMask:
    """A token sees the whole video, and the reference's frame before its own."""
    if not torch.compiler.is_compiling():
        if (frames, area) not in model.block_masks:
            model.block_masks[frames, area] = model.create_mask(frames, area, device)
        return model.block_masks[frames, area]

    # diffusers' own calls the compiler, and a mask that was kept would make the next step compile again.
    video = (frames + 1) * area
    padded, reference = (-(-tokens // _TILE) * _TILE for tokens in (video, frames * area))

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query < video) & ((key < video) | ((key >= padded) & ((key - padded) // area + 1 == query // area)))

    return create_block_mask(is_visible, None, None, padded, padded + reference, device=device)


def _forward(
    model: Any,
    hidden_states: list[Tensor],
    timestep: Tensor,
    encoder_hidden_states: list[Tensor],
    condition_latents: list[Tensor],
    kv_cache: Any,
    kv_cache_mode: str,
    seq_len: int,
    encoder_hidden_states_image: Tensor | None = None,
    offset_grid_sizes: Any = None,
    reference_grid_sizes: Any = None,
    origin_len: Any = None,
    origin_area: Any = None,
    is_uncondtion: bool = False,  # diffusers' spelling.
    return_dict: bool = True,
) -> Any:
    config, is_reference = model.config, kv_cache_mode == "extract"
    if not is_reference and kv_cache_mode != "cached":
        raise ValueError(f"kv_cache_mode must be 'extract' or 'cached', got {kv_cache_mode!r}.")
    videos = [
        model.patch_embedding(torch.cat(pair)[None]) for pair in zip(hidden_states, condition_latents, strict=False)
    ]
    if any(video[0, 0].numel() != seq_len for video in videos):
        raise ValueError(f"Each video must have seq_len={seq_len} patches.")
    grids = [list(video.shape[2:]) for video in videos]
    x = torch.cat([video.flatten(2).transpose(1, 2) for video in videos])

    if is_reference:
        kv_cache.reference_grids, timestep = grids, torch.ones_like(timestep)
    given = offset_grid_sizes if is_reference else reference_grid_sizes
    reference = _reference_grids(given, getattr(kv_cache, "reference_grids", None))
    offsets = zip((config.refer_offset_t, config.refer_offset_h, config.refer_offset_w), reference[0], strict=True)
    shifted = _rotations(config, [size if offset < 0 else offset for offset, size in offsets], x.device)

    time = model.time_embedding(model.timesteps_proj(timestep).to(model.time_embedding[0].bias.dtype))
    prompts = [pad(prompt, (0, 0, 0, config.text_len - prompt.shape[0])) for prompt in encoder_hidden_states]
    keywords = {
        "temb": model.time_projection(time).unflatten(1, (6, config.dim)),
        "encoder_hidden_states": model.text_embedding(torch.stack(prompts)),
        "encoder_hidden_states_image": model.img_emb(encoder_hidden_states_image) if config.use_img_emb else None,
        "rotary_emb": shifted,
        "grid_sizes": _Sizes(grids),
    }
    if not is_reference:
        frames, area = origin_len // 4 + 1, origin_area[0] * origin_area[1] // 256  # Of the whole video, in patches.
        keywords |= {
            "rotary_emb": _rotations(config, [0, 0, 0], x.device),
            "reference_rotary_emb": shifted,
            "reference_grid_sizes": _Sizes(reference),
            "attention_mask": _block_mask(model, frames, area, x.device),
            "origin_latent_frames": frames,
            "origin_latent_hw": area,
        }
    for index, block in enumerate(model.blocks):
        if not (is_uncondtion and index == _SKIPPED_BLOCK):
            x = block(x, kv_cache=kv_cache.get(index), kv_cache_mode=kv_cache_mode, **keywords)
    sample = [video.float() for video in model.unpatchify(model.head(x, time), _Sizes(grids))]
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


def check(model: Any) -> None:
    expect_forward(model, _forward)


def remove_breaks(model: Any) -> None:
    replace_forward(model, _forward)  # Outside a graph too, since its blocks may be compiled by themselves.
