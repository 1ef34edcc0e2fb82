"""Puts torch's own layers in place of the packed ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.internals import copy_hooks
from mllama_gguf.packing.mixin import remove_mixins
from mllama_gguf.quant.layers import QuantEmbedding, QuantLinear
from mllama_gguf.quant.parameter import expanded


def replace_layer(model: nn.Module, path: str, layer: nn.Module) -> None:
    old = model.get_submodule(path)
    copy_hooks(old, layer)
    model.set_submodule(path, layer.train(old.training))


def dequantize_layers(model: nn.Module, dtype_of: Callable[[Any], torch.dtype]) -> None:
    """`dtype_of` is for a linear layer. The weights stay frozen, and tied ones stay tied."""
    weights: dict[Tensor, nn.Parameter] = {}
    for path, layer in list(model.named_modules()):
        dense: nn.Linear | nn.Embedding
        if isinstance(layer, QuantLinear):
            dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            dense.bias, dtype = layer.bias, dtype_of(layer)
        elif isinstance(layer, QuantEmbedding):
            dense = nn.Embedding(layer.num_embeddings, layer.embedding_dim, device="meta")
            dtype = layer.dtype_marker.dtype
        else:
            continue
        if layer.weight not in weights:
            values = expanded(layer.weight.data, layer.qtype, dtype).view(dense.weight.shape)
            weights[layer.weight] = nn.Parameter(values, requires_grad=False)
        dense.weight = weights[layer.weight]
        replace_layer(model, path, dense)
    remove_mixins(model)
