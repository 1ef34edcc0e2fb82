"""An image's way through the int8 operators. The modules in `vision.py` define what this computes."""

from typing import Any

from torch import Tensor

from mllama_gguf.mllama.attention import grouped_biases
from mllama_gguf.packing.int8_layers import Branch, encoder_layer
from mllama_gguf.quant import int8


def vision_layer(layer: Any, x: Tensor, tile_bias: Tensor, padding_bias: Tensor) -> Tensor:
    """`VisionLayer.forward`."""
    biases = grouped_biases(tile_bias, padding_bias, x, layer.tile_tokens)
    attention = Branch(layer.attn_norm, [layer.attn_q, layer.attn_k, layer.attn_v], layer.attn_output, layer.attn_gate)
    ffn = Branch(layer.ffn_norm, [layer.ffn_up], layer.ffn_down, layer.ffn_gate)
    out = encoder_layer(x.flatten(1, 2), attention, lambda *qkv: int8.attention(*qkv, *biases), layer.heads, ffn)
    return out.view(x.shape)
