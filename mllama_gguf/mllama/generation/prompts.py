"""From a processor's tensors back to the prompts that the engine takes."""

from typing import Any

import torch
from torch import Tensor

from mllama_gguf.errors import InputError, LimitError
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.mllama.prompter import MAX_IMAGES
from mllama_gguf.processing.prompt import Prompt, TiledImage, image_spans
from mllama_gguf.processing.tokenizer import IMAGE

INPUTS = "attention_mask", "pixel_values", "aspect_ratio_ids", "aspect_ratio_mask", "cross_attention_mask"


def check_ids(ids: Any, model: Mllama) -> None:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        got = f"{ids.dtype} {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise InputError(f"input_ids must be a tensor of ids [batch, tokens], got {got}. Call generate(**inputs).")
    if ids.min() < 0 or ids.max() >= model.text_config.embedding_rows:
        raise InputError(f"input_ids has a token outside the vocabulary of {model.text_config.embedding_rows}.")


def prompts_of(
    model: Mllama,
    image_id: int | None,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    pixel_values: Tensor | None = None,
    aspect_ratio_ids: Tensor | None = None,
    aspect_ratio_mask: Tensor | None = None,
    cross_attention_mask: Tensor | None = None,
) -> list[Prompt]:
    present = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool().cpu()
    if present.shape != input_ids.shape or not present.any(1).all():
        raise InputError("attention_mask must have the shape of input_ids, and leave each row a token.")
    images: list[list[TiledImage]] = [[] for _ in input_ids]
    if pixel_values is not None:
        if aspect_ratio_ids is None or aspect_ratio_mask is None:
            raise InputError("pixel_values needs aspect_ratio_ids and aspect_ratio_mask.")
        images = _images(model, len(input_ids), pixel_values, aspect_ratio_ids, aspect_ratio_mask)

    prompts = []
    for row, (ids, own) in enumerate(zip(input_ids.cpu(), images, strict=True)):
        tokens = ids[present[row]].tolist()
        prompts.append(prompt := Prompt(tokens, own, image_spans(tokens, image_id)))
        if len(prompt.spans) != len(own):
            raise InputError(f"Row {row} has {len(prompt.spans)} {IMAGE} tokens, but {len(own)} images were given.")
        if len(own) > MAX_IMAGES:
            raise LimitError(f"Row {row} has {len(own)} images, and the limit is {MAX_IMAGES}.")
        if own and cross_attention_mask is not None and aspect_ratio_mask is not None:
            usual = prompt.cross_attention_mask(range(len(tokens)), *aspect_ratio_mask.shape[1:])
            if cross_attention_mask.shape[:2] != input_ids.shape:
                raise InputError(
                    "cross_attention_mask is not as long as input_ids. Leave it out: it follows from them."
                )
            if not torch.equal(cross_attention_mask[row].cpu()[present[row]].bool(), usual.bool()):
                raise InputError(
                    "generate() does not support a cross_attention_mask other than the processor's, in which an image "
                    "is visible from its token to the next image's. Leave it out, and that one is used."
                )
    return prompts


def _images(model: Mllama, rows: int, pixels: Tensor, aspect_ids: Tensor, real_tiles: Tensor) -> list[list[TiledImage]]:
    """Each row's, without the places that pad the batch, whose aspect id is 0."""
    config = model.tower.config
    tile = 3, config.tile_size, config.tile_size
    if (*real_tiles.shape, *tile) != pixels.shape or pixels.shape[:-4] != aspect_ids.shape or len(pixels) != rows:
        raise InputError(
            f"pixel_values must have the shape [{rows}, images, tiles, {', '.join(map(str, tile))}], aspect_ratio_mask "
            f"its first three sizes, and aspect_ratio_ids its first two. pixel_values has {list(pixels.shape)}."
        )

    def image(tiles: Tensor, aspect_id: int, count: int) -> TiledImage:
        height, width = config.grids[aspect_id - 1] if 0 < aspect_id <= len(config.grids) else (0, 0)
        if not 0 < count == height * width:
            raise InputError(f"An image has {count} real tiles, which does not fit its aspect ratio id {aspect_id}.")
        return TiledImage(tiles[:count].detach().to("cpu", torch.float32, copy=True), aspect_id)

    batch = zip(pixels, aspect_ids.tolist(), real_tiles.count_nonzero(-1).tolist(), strict=True)
    return [[image(*each) for each in zip(*row, strict=True) if each[1]] for row in batch]
