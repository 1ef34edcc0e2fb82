"""Whole decoder layers as operators on the CPU kernels. The modules in `text.py` define what these must compute.

There are two reasons. Each matrix pushes the interpreter and torch out of the processor's caches, so called one by one,
the small operators between matrices take a quarter of a decoding step. And torch's operators round a value differently
by its place in a tensor, whereas these give a token the same bits in any batch and any chunk.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.errors import warn_once
from mllama_gguf.internals import children, own_parameters
from mllama_gguf.model.attention import Attention
from mllama_gguf.model.batch import KeyValues
from mllama_gguf.model.hooks import is_plain
from mllama_gguf.model.text import CrossAttentionLayer, SelfAttentionLayer
from mllama_gguf.quant import decoder
from mllama_gguf.quant.layers import QuantLinear

# In the order that the operators take them.
_SELF_MATRICES = "attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "attn_k", "attn_v"
_SELF_NORMS = "attn_norm", "ffn_norm"
_CROSS_MATRICES = "cross_attn_q_proj", "cross_attn_o_proj", "ffn_gate", "ffn_up", "ffn_down"
_CROSS_NORMS = "attn_norm", "ffn_norm", "cross_attn_q_norm"


def _can_fuse(layer: nn.Module) -> bool:
    """Whether the layer is as the loader makes it for the kernels."""
    parts, is_cross = children(layer), isinstance(layer, CrossAttentionLayer)
    matrices, norms = (_CROSS_MATRICES, _CROSS_NORMS) if is_cross else (_SELF_MATRICES, _SELF_NORMS)
    return (
        is_plain(layer, CrossAttentionLayer if is_cross else SelfAttentionLayer)
        and is_plain(parts["attend"], Attention)
        and all(is_plain(parts[name], nn.RMSNorm) for name in norms)
        and all(is_plain(parts[name], QuantLinear) for name in matrices)
        and all(parts[name].native and own_parameters(parts[name])["bias"] is None for name in matrices)
    )


def grouped(layers: Sequence[Any], x: Tensor) -> Sequence[nn.Module | list[nn.Module]]:
    """The layers, with a list in place of each cross-attention layer, or run of the others, that can be fused."""
    if not x.is_cpu or x.requires_grad:
        return layers
    parts: list[nn.Module | list[nn.Module]] = []
    for layer in layers:
        if x.dtype != torch.float32 or not _can_fuse(layer):
            parts.append(layer)
            if layer.attend.native and not torch.compiler.is_compiling():
                warn_once(
                    "mllama_gguf is decoding module by module, which is about a quarter slower, and in which batching "
                    "can change the rounding. It fuses layers only in float32, with packed matrices, and without hooks "
                    "or adapters."
                )
        elif parts and isinstance(parts[-1], list) and type(parts[-1][0]) is type(layer) is SelfAttentionLayer:
            parts[-1].append(layer)
        else:
            parts.append([layer])
    return parts


def _weights(layers: Sequence[nn.Module], matrix_names: Sequence[str], norm_names: Sequence[str]) -> tuple[Any, ...]:
    matrices = [children(layer)[name] for layer in layers for name in matrix_names]
    norms = [children(layer)[name] for layer in layers for name in norm_names]
    return (
        [matrix.weight for matrix in matrices],
        [matrix.qtype.value for matrix in matrices],
        [norm.weight for norm in norms],
        [torch.finfo(torch.float32).eps if norm.eps is None else norm.eps for norm in norms],
    )


def self_attention_layers(
    layers: Sequence[nn.Module],
    x: Tensor,
    positions: Tensor,
    rotation: Tensor,
    visible: Tensor,
    cache: list[KeyValues],
    slots: Tensor | None,
) -> Tensor:
    tensors, weights = [tensor for layer in cache for tensor in layer], _weights(layers, _SELF_MATRICES, _SELF_NORMS)
    return decoder.self_attention_layers(x, positions, rotation, visible, slots, tensors, *weights)


def cross_attention_layer(layer: Any, x: Tensor, images: KeyValues, visible: Tensor, slots: Tensor | None) -> Tensor:
    weights = _weights([layer], _CROSS_MATRICES, _CROSS_NORMS)
    gates = [layer.cross_attn_attn_gate, layer.cross_attn_mlp_gate]
    return decoder.cross_attention_layer(x, visible, slots, list(images), *weights, gates)
