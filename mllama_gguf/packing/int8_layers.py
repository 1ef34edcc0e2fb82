"""A vision transformer's layer as four int8 operators, which read its modules' weights and LoRAs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mllama_gguf.packing.hotswap import as_traced
from mllama_gguf.packing.matrices import is_native_matrix, unwrapped
from mllama_gguf.quant import int8


class Branch(NamedTuple):
    """One half of a layer: `x + gate * last(mix(first(norm(x))))`."""

    norm: nn.LayerNorm
    first: Sequence[nn.Module]
    last: nn.Module
    gate: Tensor | None


def takes(matrices: list[Any]) -> bool:
    return all(is_native_matrix(matrix) and matrix.in_features <= int8.MAX_LENGTH for matrix in matrices)


def encoder_layer(
    x: Tensor, attention: Branch, attend: Callable[..., Tensor], heads: int, ffn: Branch, *, tanh_gelu: bool = False
) -> Tensor:
    """For `x` `[B, S, D]`. `attend` takes queries, keys and values `[B, S, H, E]`, and gives that shape."""
    qkv = linear(x, *attention.first, norm=attention.norm)
    attended = attend(*qkv.unflatten(-1, (3, heads, -1)).unbind(2)).flatten(2)
    del qkv
    x = linear(attended, attention.last, gate=attention.gate, residual=x)
    return linear(x, *ffn.first, down=ffn.last, norm=ffn.norm, gate=ffn.gate, residual=x, tanh_gelu=tanh_gelu)


def linear(
    x: Tensor,
    *side_by_side: nn.Module,
    down: nn.Module | None = None,
    norm: nn.LayerNorm | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    tanh_gelu: bool = False,
) -> Tensor:
    """Of layers that are side by side, all have a bias or none."""
    layers = side_by_side if down is None else [*side_by_side, down]
    matrices, (loras, targets, scales) = unwrapped([as_traced(layer) for layer in layers])
    scale_tensor = None
    if any(isinstance(scale, Tensor) for scale in scales):
        scales, scale_tensor = [], torch.stack([torch.as_tensor(scale, device="cpu") for scale in scales])
    weights = [matrix.weight for matrix in matrices], [matrix.qtype.value for matrix in matrices]
    up_bias = None if matrices[0].bias is None else torch.cat([each.bias for each in matrices[: len(side_by_side)]])
    biases = up_bias, None if down is None else matrices[-1].bias
    norm_fields = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    rest = gate, residual, len(side_by_side), tanh_gelu, scale_tensor
    return int8.linear(x, *weights, loras, targets, scales, *biases, *norm_fields, *rest)
