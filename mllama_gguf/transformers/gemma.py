"""Keeps Gemma from overflowing float16, as `packing/float16.py` does for our own decoder.

In float16 the residual stream, and so each layer's `hidden_states`, is float32: Gemma 3's passes 65,504. The type is
read in each call, so a later cast needs nothing more. For the other types nothing changes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.packing.float16 import projected, widened


class GemmaFeedForward(nn.Module):
    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = theirs.gate_proj, theirs.up_proj, theirs.down_proj
        self.act_fn = theirs.act_fn
        self.train(theirs.training)

    def forward(self, x: Tensor) -> Tensor:
        return projected(self.down_proj, self.act_fn(self.gate_proj(x)), self.up_proj(x))


def widen_residual(model: Any) -> None:
    """Gemma's norms answer in the type of their input. Two of a layer's write to the stream, and two read it."""
    decoder = model.get_decoder()
    decoder.norm.register_forward_hook(_narrow_output)
    for layer in decoder.layers:
        layer.mlp = GemmaFeedForward(layer.mlp)
        for norm in layer.post_attention_layernorm, layer.post_feedforward_layernorm:
            norm.register_forward_pre_hook(_widen_input)
        for norm in layer.input_layernorm, layer.pre_feedforward_layernorm:
            norm.register_forward_hook(_narrow_output)


def _widen_input(norm: nn.Module, args: tuple[Tensor]) -> Tensor:
    return widened(*args)


def _narrow_output(norm: Any, args: object, x: Tensor) -> Tensor:
    return x.half() if norm.weight.dtype == torch.float16 else x
