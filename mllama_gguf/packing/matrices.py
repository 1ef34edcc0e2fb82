"""Reads peft's LoRA layers, so that the fused operators can do their work. peft is not imported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.internals import children, is_lora_linear, own_parameters
from mllama_gguf.packing.hooks import has_hooks, is_patched, is_plain
from mllama_gguf.packing.hotswap import as_traced
from mllama_gguf.quant.layers import QuantLinear

Loras = tuple[list[Tensor], list[int], list[Any]]  # As `native.matrix_structs` takes them.


def is_native_matrix(layer: Any) -> bool:
    """Whether it is a packed matrix on the CPU kernels, or peft's layer that only adds LoRAs to one."""
    base = _base_layer(layer) if type(layer) is not QuantLinear and _only_adds_loras(layer) else layer
    return is_plain(base, QuantLinear) and base.native


def unwrapped(layers: Sequence[nn.Module]) -> tuple[list[Any], Loras]:
    """The `QuantLinear`s of such layers, and their active LoRAs. The scales of a layer's twin are tensors."""
    matrices: list[Any] = list(layers)
    loras, targets, scales = [], [], []
    for index in [index for index, matrix in enumerate(matrices) if type(matrix) is not QuantLinear]:
        for name, down, up, _ in _active(matrices[index]):
            loras += [own_parameters(down)["weight"], own_parameters(up)["weight"]]
            targets.append(index)
            scales.append(matrices[index].scaling[name])
        matrices[index] = _base_layer(matrices[index])
    return matrices, (loras, targets, scales)


def _base_layer(layer: nn.Module) -> Any:
    return children(layer)["base_layer"]


def _only_adds_loras(layer: Any) -> bool:
    if not is_lora_linear(layer) or has_hooks(layer) or is_patched(getattr(type(layer), "stock", type(layer))):
        return False
    layer = as_traced(layer)
    return not layer.merged_adapters and all(
        name not in layer.lora_variant and _is_matmul(down) and _is_matmul(up) and _drops_nothing(dropout)
        for name, down, up, dropout in _active(layer)
    )


def _active(layer: Any) -> list[tuple[str, nn.Module, nn.Module, nn.Module]]:
    if "lora_A" in vars(layer):  # A twin.
        downs, ups, dropouts = layer.lora_A, layer.lora_B, layer.lora_dropout
    else:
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
