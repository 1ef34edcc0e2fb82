"""An image's way through the int8 operators. The modules in `vision.py` and `text.py` define what these compute."""

from typing import Any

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
    q, k, v = (
        linear(h, matrix, norm=layer.attn_norm).unflatten(-1, (layer.heads, -1))
        for matrix in (layer.attn_q, layer.attn_k, layer.attn_v)
    )
    attended = int8.attention(q, k, v, bias, group_of).flatten(2)
    del q, k, v
    h = linear(attended, layer.attn_output, gate=layer.attn_gate, residual=h)
    return linear(h, layer.ffn_up, layer.ffn_down, norm=layer.ffn_norm, gate=layer.ffn_gate, residual=h).view(x.shape)


def linear(
    x: Tensor,
    *linears: nn.Module,
    norm: nn.LayerNorm | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    matrices, loras = unwrapped(linears)
    weights = [matrix.weight for matrix in matrices], [matrix.qtype.value for matrix in matrices]
    biases = matrices[0].bias, matrices[1].bias if len(matrices) > 1 else None
    norm_fields = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    return int8.linear(x, *weights, *loras, *biases, *norm_fields, gate, residual)
