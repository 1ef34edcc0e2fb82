"""A layer's decoding step in eight Triton kernels. The modules in `text.py` define what these must compute.

A kernel that multiplies nothing takes as long to launch as to run, so most such work is a matmul's epilogue.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.engine.batch import ForwardBatch, KeyValues, KVView
from mllama_gguf.packing.hooks import is_plain
from mllama_gguf.quant import QuantLinear, gpu

_ops = torch.ops.mllama_gguf


def takes(matrices: list[Any]) -> bool:
    return all(
        is_plain(each, QuantLinear)
        and each.kernels == "auto"
        and each.bias is None
        and not each.in_features % gpu.LENGTH_STEP
        and gpu.has_kernels(each.weight.device, each.qtype.value)
        for each in matrices
    )


def pairs_share_types(layer: Any) -> bool:
    """One loop multiplies the gate and up matrices, and one the queries' and the keys'."""
    return layer.ffn_gate.qtype == layer.ffn_up.qtype and (layer.is_cross or layer.attn_q.qtype == layer.attn_k.qtype)


def run(layers: Sequence[Any], kv: list[KeyValues], batch: ForwardBatch, x: Tensor, rotation: Tensor) -> Tensor:
    (layer,) = layers
    if layer.is_cross and batch.images is not None:
        return _cross_attention_layer(layer, x, kv[0], batch.images)
    return _self_attention_layer(layer, x, batch.positions, rotation, kv[0], batch.text)


def head(norm: Any, output: Any, x: Tensor) -> Tensor:
    """The logits, in float32."""
    return _projected(output, _normed(norm, x))


def _self_attention_layer(
    layer: Any, x: Tensor, positions: Tensor, rotation: Tensor, cache: KeyValues, view: KVView
) -> Tensor:
    matrices = [layer.attn_q.weight, layer.attn_k.weight, layer.attn_v.weight]
    types = _types(layer.attn_q, layer.attn_v)
    q = _ops.triton_qkv(_normed(layer.attn_norm, x), matrices, *types, rotation, positions, view.slots, *cache)
    attended = _ops.triton_attention(q, *cache, view.visible, view.slots, None, 0.0)
    x = _projected(layer.attn_output, attended.flatten(2), x)
    return _projected(layer.ffn_down, _swiglu(layer, x), x)


def _cross_attention_layer(layer: Any, x: Tensor, images: KeyValues, view: KVView) -> Tensor:
    query, norm, lengths = layer.cross_attn_q_proj, layer.cross_attn_q_norm, view.visible
    q = layer.split_heads(gpu.linear(_normed(layer.attn_norm, x), query.weight, query.qtype))
    attended = _ops.triton_attention(q, *images, lengths, view.slots, norm.weight, _eps(norm))
    x = _projected(layer.cross_attn_o_proj, attended.flatten(2), x, layer.cross_attn_attn_gate, lengths)
    return _projected(layer.ffn_down, _swiglu(layer, x), x, layer.cross_attn_mlp_gate, lengths)


def _types(*matrices: Any) -> list[int]:
    return [matrix.qtype.value for matrix in matrices]


def _eps(norm: Any) -> float:
    return torch.finfo(norm.weight.dtype).eps if norm.eps is None else norm.eps


def _normed(norm: Any, x: Tensor) -> Tensor:
    return _ops.triton_rms_norm(x, norm.weight, _eps(norm))


def _projected(
    matrix: Any, x: Tensor, residual: Tensor | None = None, gate: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    return _ops.triton_project(x, matrix.weight, *_types(matrix), residual, gate, lengths)


def _swiglu(layer: Any, x: Tensor) -> Tensor:
    gate, up = layer.ffn_gate, layer.ffn_up
    return _ops.triton_swiglu(_normed(layer.ffn_norm, x), gate.weight, up.weight, *_types(gate))
