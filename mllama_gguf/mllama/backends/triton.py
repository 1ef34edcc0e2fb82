"""A layer's decoding step in eight Triton kernels. The modules in `text.py` define what these must compute.

A kernel that multiplies nothing takes as long to launch as to run, so most such work is a matmul's epilogue.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.engine.batch import ForwardBatch, KeyValues, KVView, is_mask
from mllama_gguf.errors import warn_once
from mllama_gguf.internals import children
from mllama_gguf.mllama.backends.cpu import is_as_loaded
from mllama_gguf.mllama.text import SelfAttentionLayer
from mllama_gguf.packing.hooks import is_plain
from mllama_gguf.quant import QuantLinear, gpu, plain

_ops = torch.ops.mllama_gguf


def takes(batch: ForwardBatch, x: Tensor) -> bool:
    """Whether this is a decoding step of the engine on a GPU, with few enough rows. `x` is their embeddings."""
    decodes = x.shape[1] == 1 and not is_mask(batch.text.visible) and not torch.is_grad_enabled()
    return decodes and plain.has_few_tokens(x, gpu.most_tokens(x.dtype))


def can_fuse(layer: Any) -> bool:
    """Whether the layer is as the loader makes it, and all its kernels pass their trials."""
    if children(layer)["attend"].kernels != "auto":
        return False
    if not (is_as_loaded(layer, _are_matrices) and _pairs_share_types(layer)):
        return not _warn_of_modules()
    dtype, device = layer.attn_norm.weight.dtype, layer.attn_norm.weight.device
    if isinstance(layer, SelfAttentionLayer):
        first, output = gpu.works("qkv", dtype, device, *_types(layer.attn_q, layer.attn_v)), layer.attn_output
    else:
        first, output = gpu.works("product", dtype, device, *_types(layer.cross_attn_q_proj)), layer.cross_attn_o_proj
    return (
        first
        and gpu.works("rms_norm", dtype, device)
        and gpu.works("attention", dtype, device)
        and gpu.works("project", dtype, device, *_types(output))
        and gpu.works("swiglu", dtype, device, *_types(layer.ffn_gate))
        and gpu.works("project", torch.float32 if dtype == torch.float16 else dtype, device, *_types(layer.ffn_down))
    )


def self_attention_layer(
    layer: Any, x: Tensor, positions: Tensor, rotation: Tensor, cache: KeyValues, view: KVView
) -> Tensor:
    matrices = [layer.attn_q.weight, layer.attn_k.weight, layer.attn_v.weight]
    types = _types(layer.attn_q, layer.attn_v)
    q = _ops.triton_qkv(_normed(layer.attn_norm, x), matrices, *types, rotation, positions, view.slots, *cache)
    attended = _ops.triton_attention(q, *cache, view.visible, view.slots, None, 0.0)
    x = _projected(layer.attn_output, attended.flatten(2), x)
    return _projected(layer.ffn_down, _swiglu(layer, x), x)


def cross_attention_layer(layer: Any, x: Tensor, images: KeyValues, view: KVView) -> Tensor:
    query, norm, lengths = layer.cross_attn_q_proj, layer.cross_attn_q_norm, view.visible
    q = layer.split_heads(_ops.triton_product(_normed(layer.attn_norm, x), query.weight, *_types(query)))
    attended = _ops.triton_attention(q, *images, lengths, view.slots, norm.weight, _eps(norm))
    x = _projected(layer.cross_attn_o_proj, attended.flatten(2), x, layer.cross_attn_attn_gate, lengths)
    return _projected(layer.ffn_down, _swiglu(layer, x), x, layer.cross_attn_mlp_gate, lengths)


def logits(norm: Any, output: Any, x: Tensor) -> Tensor | None:
    """In float32, or None if these modules must be called."""
    if not (is_plain(norm, nn.RMSNorm) and _is_matrix(output)):
        return None
    dtype, device = norm.weight.dtype, norm.weight.device
    works = gpu.works("rms_norm", dtype, device) and gpu.works("project", dtype, device, *_types(output))
    return _projected(output, _normed(norm, x)) if works else None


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


def _is_matrix(module: Any) -> bool:
    return (
        is_plain(module, QuantLinear)
        and module.kernels == "auto"
        and module.bias is None
        and module.in_features % gpu.LENGTH_STEP == 0
    )


def _are_matrices(modules: list[Any]) -> bool:
    return all(_is_matrix(module) for module in modules)


def _pairs_share_types(layer: Any) -> bool:
    """One loop multiplies the gate and up matrices, and one the queries' and the keys'."""
    is_self = isinstance(layer, SelfAttentionLayer)
    return layer.ffn_gate.qtype == layer.ffn_up.qtype and (not is_self or layer.attn_q.qtype == layer.attn_k.qtype)


@torch.compiler.assume_constant_result
def _warn_of_modules() -> bool:
    warn_once(
        "mllama_gguf is decoding some layers module by module, which launches several times as many kernels. On a GPU "
        "it fuses those that have no hooks or adapters, and packed matrices with one type for the queries and keys "
        "and one for the feed-forward network's inputs."
    )
    return True
