"""Reads peft's LoRA layers, so that the fused operators can do their work. peft is not imported."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mllama_gguf.internals import children, is_lora_linear, own_parameters
from mllama_gguf.model.hooks import is_plain


class Lora(NamedTuple):
    """It adds `scale * up @ down` to a matrix."""

    down: Tensor
    up: Tensor
    scale: float


def base_layer(layer: nn.Module) -> Any:
    return children(layer)["base_layer"]


def only_adds_loras(layer: Any) -> bool:
    """Whether it is peft's, and computes no more than its base layer and its `active_loras`."""
    if not (is_lora_linear(layer) and is_plain(layer, type(layer))) or layer.merged_adapters:
        return False
    return all(
        name not in layer.lora_variant and _is_matmul(down) and _is_matmul(up) and _drops_nothing(dropout)
        for name, down, up, dropout in _active(layer)
    )


def active_loras(layer: Any) -> list[Lora]:
    return [
        Lora(own_parameters(down)["weight"], own_parameters(up)["weight"], layer.scaling[name])
        for name, down, up, _ in _active(layer)
    ]


def _active(layer: Any) -> list[tuple[str, nn.Module, nn.Module, nn.Module]]:
    parts = children(layer)
    downs, ups, dropouts = children(parts["lora_A"]), children(parts["lora_B"]), children(parts["lora_dropout"])
    names = [] if layer.disable_adapters else layer.active_adapters
    return [(name, downs[name], ups[name], dropouts[name]) for name in names if name in downs]


def _is_matmul(module: nn.Module) -> bool:
    """By float32 weights that need no gradient."""
    if not is_plain(module, nn.Linear):
        return False
    weight, bias = own_parameters(module)["weight"], own_parameters(module)["bias"]
    trained = weight.requires_grad and torch.is_grad_enabled()
    return bias is None and weight.dtype == torch.float32 and weight.is_cpu and not trained


def _drops_nothing(module: nn.Module) -> bool:
    return is_plain(module, nn.Identity) or (is_plain(module, nn.Dropout) and not module.training)
