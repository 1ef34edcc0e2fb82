"""An image's way through the int8 operators. The modules in `vision.py` and `text.py` define what these compute."""

from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.mllama.attention import grouped_biases
from mllama_gguf.mllama.backends.matrices import is_native_matrix, unwrapped
from mllama_gguf.quant import int8


def takes(matrices: list[Any]) -> bool:
    return all(is_native_matrix(matrix) and matrix.in_features <= int8.MAX_LENGTH for matrix in matrices)


def vision_layer(layer: Any, x: Tensor, tile_bias: Tensor, padding_bias: Tensor) -> Tensor:
    """`VisionLayer.forward`."""
    bias, group_of = grouped_biases(tile_bias, padding_bias, x, layer.tile_tokens)
    h = x.flatten(1, 2)
    qkv = linear(h, layer.attn_q, layer.attn_k, layer.attn_v, norm=layer.attn_norm)
    attended = int8.attention(*qkv.unflatten(-1, (3, layer.heads, -1)).unbind(2), bias, group_of).flatten(2)
    del qkv
    h = linear(attended, layer.attn_output, gate=layer.attn_gate, residual=h)
    h = linear(h, layer.ffn_up, down=layer.ffn_down, norm=layer.ffn_norm, gate=layer.ffn_gate, residual=h)
    return h.view(x.shape)


def linear(
    x: Tensor,
    *side_by_side: nn.Module,
    down: nn.Module | None = None,
    norm: nn.LayerNorm | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Of layers that are side by side, all have a bias or none."""
    matrices, loras = unwrapped(side_by_side if down is None else [*side_by_side, down])
    weights = [matrix.weight for matrix in matrices], [matrix.qtype.value for matrix in matrices]
    up_bias = None if matrices[0].bias is None else torch.cat([each.bias for each in matrices[: len(side_by_side)]])
    biases = up_bias, None if down is None else matrices[-1].bias
    norm_fields = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    return int8.linear(x, *weights, *loras, *biases, *norm_fields, gate, residual, len(side_by_side))
