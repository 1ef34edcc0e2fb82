"""Whole decoder layers as operators on the CPU kernels. The modules in `text.py` define what these must compute.

There are two reasons. Each matrix pushes the interpreter and torch out of the processor's caches, so called one by one,
the small operators between matrices take a quarter of a decoding step. And torch's operators round a value differently
by its place in a tensor, whereas these give a token the same bits in any batch and any chunk.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.errors import warn_once
from mllama_gguf.internals import children, own_parameters
from mllama_gguf.mllama.attention import Attention
from mllama_gguf.mllama.backends.matrices import is_native_matrix, unwrapped
from mllama_gguf.mllama.text import CrossAttentionLayer, SelfAttentionLayer
from mllama_gguf.packing.hooks import is_plain
from mllama_gguf.quant import decoder

# In the order that the operators take them.
_SELF_MATRICES = "attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "attn_k", "attn_v"
_SELF_NORMS = "attn_norm", "ffn_norm"
_CROSS_MATRICES = "cross_attn_q_proj", "cross_attn_o_proj", "ffn_gate", "ffn_up", "ffn_down"
_CROSS_NORMS = "attn_norm", "ffn_norm", "cross_attn_q_norm"


def is_as_loaded(layer: nn.Module, are_fit: Callable[[list[Any]], bool]) -> bool:
    """Whether an operator may stand in for the layer's modules. `are_fit` judges the matrices that decoding reads."""
    parts, is_cross = children(layer), isinstance(layer, CrossAttentionLayer)
    names, norms = (_CROSS_MATRICES, _CROSS_NORMS) if is_cross else (_SELF_MATRICES, _SELF_NORMS)
    return (
        is_plain(layer, CrossAttentionLayer if is_cross else SelfAttentionLayer)
        and is_plain(parts["attend"], Attention)
        and all(is_plain(parts[name], nn.RMSNorm) for name in norms)
        and are_fit([parts[name] for name in names])
    )


def _are_native(matrices: list[Any]) -> bool:
    """Whether they are as the loader makes them for the kernels, but for LoRAs."""
    return all(is_native_matrix(matrix) for matrix in matrices) and all(
        own_parameters(matrix)["bias"] is None for matrix in unwrapped(matrices)[0]
    )


def grouped(layers: Sequence[Any], x: Tensor) -> Sequence[nn.Module | list[nn.Module]]:
    """The layers, with a list in place of each cross-attention layer, or run of the others, that can be fused."""
    if not x.is_cpu or x.requires_grad:
        return layers
    parts: list[nn.Module | list[nn.Module]] = []
    for index, layer in enumerate(layers):
        if x.dtype != torch.float32 or not is_as_loaded(layer, _are_native):
            if layer.attend.native and not torch.compiler.is_compiling():
                warn_once(
                    "mllama_gguf is decoding module by module, which is about a quarter slower, and in which batching "
                    "can change the rounding. It fuses layers only in float32, with packed matrices, without hooks, "
                    "and with no adapters but plain LoRAs that need no gradient."
                )
            if torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters()):
                return [*parts, *layers[index:]]  # Its gradient passes through all the later layers.
            parts.append(layer)
        elif parts and isinstance(parts[-1], list) and type(parts[-1][0]) is type(layer) is SelfAttentionLayer:
            parts[-1].append(layer)
        else:
            parts.append([layer])
    return parts


def _weights(
    layers: Sequence[nn.Module], matrix_names: Sequence[str], norm_names: Sequence[str]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The operators' arguments for the weights, and those for the LoRAs if any is active."""
    parts = [children(layer) for layer in layers]
    matrices, loras = unwrapped([own[name] for own in parts for name in matrix_names])
    norms = [own[name] for own in parts for name in norm_names]
    weights = (
        [own_parameters(matrix)["weight"] for matrix in matrices],
        [int(matrix.qtype) for matrix in matrices],
        [own_parameters(norm)["weight"] for norm in norms],
        [torch.finfo(torch.float32).eps if norm.eps is None else norm.eps for norm in norms],
    )
    return weights, loras if loras[0] else ()


def self_attention_layers(
    layers: Sequence[nn.Module],
    x: Tensor,
    positions: Tensor,
    rotation: Tensor,
    visible: Tensor,
    cache: list[KeyValues],
    slots: Tensor | None,
) -> Tensor:
    tensors = [tensor for layer in cache for tensor in layer]
    weights, loras = _weights(layers, _SELF_MATRICES, _SELF_NORMS)
    operator = decoder.adapted_self_attention_layers if loras else decoder.self_attention_layers
    return operator(x, positions, rotation, visible, slots, tensors, *weights, *loras)


def cross_attention_layer(layer: Any, x: Tensor, images: KeyValues, visible: Tensor, slots: Tensor | None) -> Tensor:
    weights, loras = _weights([layer], _CROSS_MATRICES, _CROSS_NORMS)
    gates = [layer.cross_attn_attn_gate, layer.cross_attn_mlp_gate]
    operator = decoder.adapted_cross_attention_layer if loras else decoder.cross_attention_layer
    return operator(x, visible, slots, list(images), *weights, gates, *loras)
