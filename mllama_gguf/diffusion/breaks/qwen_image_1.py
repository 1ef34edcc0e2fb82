"""The first Qwen-Image has no graph break, but its `img_shapes` would become constants of a graph.

It has an entry for each image of a batch, and Edit-2511 makes of it a list with an entry for each token. So what
depends on it is made before the graph.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from mllama_gguf.diffusion.patches import has_plain_call, incompatible, replace_plain_forward

_NEEDED = {"hidden_states", "encoder_hidden_states", "timestep", "img_shapes"}
_OPTIONAL = {"encoder_hidden_states_mask", "additional_t_cond", "return_dict"}


class _Layout(NamedTuple):
    rotations: tuple[Tensor, Tensor]  # Of the images' tokens, and of the text's.
    is_reference: Tensor | None  # `[batch, tokens]`, if a reference image is modulated as at time 0.


def call_compiled(model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = {name: value for name, value in kwargs.items() if value is not None}
    if args or not (_NEEDED <= given.keys() <= _NEEDED | _OPTIONAL and has_plain_call(model)):
        return call(*args, **kwargs)
    shapes, x, is_reference = given.pop("img_shapes"), given["hidden_states"], None
    rotations = model.pos_embed(shapes, max_txt_seq_len=given["encoder_hidden_states"].shape[1], device=x.device)
    if model.zero_cond_t:
        places = torch.arange(x.shape[1], device=x.device)
        is_reference = torch.stack([places >= math.prod(own[0]) for own in shapes]).int()
    # The text's are a view, at an offset that depends on the image.
    return call(_Layout((rotations[0], rotations[1].clone()), is_reference), **given)


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    forward = _with_layout if args and isinstance(args[0], _Layout) else type(model).forward
    return forward(model, *args, **kwargs)


def _with_layout(
    model: Any,
    layout: _Layout,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states_mask: Tensor | None = None,
    additional_t_cond: Tensor | None = None,
    return_dict: bool = True,
) -> Any:
    x, text = model.img_in(hidden_states), model.txt_in(model.txt_norm(encoder_hidden_states))
    times = torch.cat([timestep, timestep * 0]) if model.zero_cond_t else timestep
    time = model.time_text_embed(times.to(x.dtype), x, additional_t_cond)
    visible = None if encoder_hidden_states_mask is None else encoder_hidden_states_mask.bool()
    keywords = {"temb": time, "image_rotary_emb": layout.rotations, "modulate_index": layout.is_reference}
    for block in model.transformer_blocks:
        text, x = block(hidden_states=x, encoder_hidden_states=text, encoder_hidden_states_mask=visible, **keywords)
    sample = model.proj_out(model.norm_out(x, time[: timestep.shape[0]]))
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


def check(model: Any) -> None:
    if "max_txt_seq_len" not in inspect.signature(type(model.pos_embed).forward).parameters:
        raise incompatible("its Qwen-Image's rotary embedding takes no max_txt_seq_len")


def remove_breaks(model: Any) -> None:
    replace_plain_forward(model, _forward)
