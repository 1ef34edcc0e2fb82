"""Z-Image's own graph break: its first call makes its rotary tables, in a way that dynamo cannot trace.

It also takes lists, and pads each entry by itself, so a graph would hold for only one batch size and one pattern of
padding. That part runs before the graph, which gets whole batches.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mllama_gguf.diffusion.patches import expect_method, has_plain_call, replace_plain_forward


class _Batch(NamedTuple):
    """Of images' patches or of prompts. Each field starts with `[batch, tokens]`."""

    features: Tensor
    rotation: Tensor
    is_pad: Tensor  # The model's own padding, which is a learnt token that the others see.
    visible: Tensor | None  # None if all the entries are equally long.


def _batch(model: Any, features: list[Tensor], ids: list[Tensor], is_pad: list[Tensor]) -> _Batch:
    rotation = [model.rope_embedder(own[: len(pads)]) for own, pads in zip(ids, is_pad, strict=True)]
    parts = features, rotation, is_pad, [torch.ones_like(pads) for pads in is_pad]
    batch = _Batch(*(pad_sequence(part, batch_first=True) for part in parts))
    return batch if len(set(map(len, features))) > 1 else batch._replace(visible=None)


def call_compiled(model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(type(model).forward).bind(model, *args, **kwargs).arguments
    is_usual = given.keys() <= {"self", "x", "t", "cap_feats", "return_dict"} and isinstance(given["x"][0], Tensor)
    if not (is_usual and has_plain_call(model)):
        return call(*args, **kwargs)
    images, texts, sizes, image_ids, text_ids, image_pads, text_pads = model.patchify_and_embed(
        given["x"], given["cap_feats"], 2, 1
    )
    batches = _batch(model, images, image_ids, image_pads), _batch(model, texts, text_ids, text_pads)
    sample = model.unpatchify(list(call(*batches, given["t"])), sizes, 2, 1)
    return Transformer2DModelOutput(sample=sample) if given.get("return_dict", True) else (sample,)


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    if not (args and isinstance(args[0], _Batch)):
        return type(model).forward(model, *args, **kwargs)
    images, texts, timestep = args
    time = model.t_embedder(timestep * model.t_scale).type_as(images.features)
    x = torch.where(images.is_pad[..., None], model.x_pad_token, model.all_x_embedder["2-1"](images.features))
    for layer in model.noise_refiner:
        x = layer(x, images.visible, images.rotation, time)
    text = torch.where(texts.is_pad[..., None], model.cap_pad_token, model.cap_embedder(texts.features))
    for layer in model.context_refiner:
        text = layer(text, texts.visible, texts.rotation)

    x, rotation, visible = torch.cat([x, text], dim=1), torch.cat([images.rotation, texts.rotation], dim=1), None
    if images.visible is not None or texts.visible is not None:
        parts = [torch.ones_like(each.is_pad) if each.visible is None else each.visible for each in (images, texts)]
        visible = torch.cat(parts, dim=1)
    for layer in model.layers:
        x = layer(x, visible, rotation, time)
    return model.all_final_layer["2-1"](x, c=time)


def check(model: Any) -> None:
    expect_method(type(model.rope_embedder), "__call__", "ids")
    expect_method(type(model), "patchify_and_embed", "all_image", "all_cap_feats", "patch_size", "f_patch_size")


def remove_breaks(model: Any) -> None:
    rope = model.rope_embedder
    rope.freqs_cis = rope.precompute_freqs_cis(rope.axes_dims, rope.axes_lens, theta=rope.theta)
    replace_plain_forward(model, _forward)
