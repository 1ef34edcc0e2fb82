"""Whole decoder layers as operators on the CPU kernels. The modules in `text.py` define what these must compute.

There are two reasons. Each matrix pushes the interpreter and torch out of the processor's caches, so called one by one,
the small operators between matrices take a quarter of a decoding step. And torch's operators round a value differently
by its place in a tensor, whereas these give a token the same bits in any batch and any chunk.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.engine.batch import ForwardBatch, KeyValues
from mllama_gguf.internals import children, own_parameters
from mllama_gguf.packing.matrices import is_native_matrix, unwrapped
from mllama_gguf.quant import decoder

# What a decoding step reads of a layer, by its `is_cross`, in the operators' order.
MATRICES = {
    False: ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "attn_k", "attn_v"),
    True: ("cross_attn_q_proj", "cross_attn_o_proj", "ffn_gate", "ffn_up", "ffn_down"),
}
NORMS = {False: ("attn_norm", "ffn_norm"), True: ("attn_norm", "ffn_norm", "cross_attn_q_norm")}


def takes(matrices: list[Any]) -> bool:
    """Whether they are as the loader makes them for the kernels, but for LoRAs."""
    return all(is_native_matrix(matrix) for matrix in matrices) and all(
        own_parameters(matrix)["bias"] is None for matrix in unwrapped(matrices)[0]
    )


def run(layers: Sequence[Any], kv: list[KeyValues], batch: ForwardBatch, x: Tensor, rotation: Tensor) -> Tensor:
    """One cross-attention layer, or several of the others in a row."""
    return bound(layers)(kv, batch, x, rotation)


def bound(layers: Sequence[Any]) -> Callable[[list[KeyValues], ForwardBatch, Tensor, Tensor], Tensor]:
    """`run`, for the weights and LoRAs that these layers have now."""
    first = layers[0]
    weights, loras = _weights(layers, MATRICES[first.is_cross], NORMS[first.is_cross])
    gates = [first.cross_attn_attn_gate, first.cross_attn_mlp_gate] if first.is_cross else []

    def call(kv: list[KeyValues], batch: ForwardBatch, x: Tensor, rotation: Tensor) -> Tensor:
        text, images, cache = batch.text, batch.images, [tensor for own in kv for tensor in own]
        if gates and images is not None:
            operator = decoder.adapted_cross_attention_layer if loras else decoder.cross_attention_layer
            return operator(x, images.visible, images.slots, cache, *weights, gates, *loras)
        operator = decoder.adapted_self_attention_layers if loras else decoder.self_attention_layers
        return operator(x, batch.positions, rotation, text.visible, text.slots, cache, *weights, *loras)

    return call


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
