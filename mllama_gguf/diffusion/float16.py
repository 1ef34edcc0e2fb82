"""Keeps the models whose activations pass 65,504 from overflowing float16.

In that type their blocks hold activations and float weights in float32. The packed matmuls, which are most of the
work, stay in float16, with each token scaled down first. For the other types nothing changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf import internals
from mllama_gguf.diffusion.layers import AdoptedLinear
from mllama_gguf.packing.float16 import widened
from mllama_gguf.packing.hooks import InstanceMethod

# The modules that take the residual stream: the lists of blocks, and the one that normalises it at the end.
_STREAMS = {
    "HiDreamImageTransformer2DModel": (("double_stream_blocks", "single_stream_blocks"), "final_layer"),
    "QwenImageTransformer2DModel": (("transformer_blocks",), "norm_out"),
    "ZImageTransformer2DModel": (("noise_refiner", "context_refiner", "siglip_refiner", "layers"), "all_final_layer"),
}


def guard_float16(model: Any) -> None:
    """For its present type and every later one. In float16, dense blocks stay at twice that size."""
    stream = next((_STREAMS[kind.__name__] for kind in type(model).__mro__ if kind.__name__ in _STREAMS), None)
    if stream is None:
        return
    (lists, last), dtype = stream, model.dtype
    module: Any
    for name in *lists, last:
        part = getattr(model, name, None) or nn.ModuleList()
        for module in part.children() if isinstance(part, nn.ModuleList | nn.ModuleDict) else [part]:
            module.outer_dtype, module.float16_hooks = dtype, []
            internals.set_apply(module, InstanceMethod(partial(_apply, name == last), module))
            if dtype == torch.float16:
                module.half()


def _apply(is_last: bool, module: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Follows a cast or a move, but takes float32 for float16."""
    module.outer_dtype = fn(torch.empty(0, dtype=module.outer_dtype, device="cpu")).dtype
    is_half = module.outer_dtype == torch.float16
    for layer in module.modules():
        if isinstance(layer, AdoptedLinear):
            layer.in_float16 = is_half
    while module.float16_hooks:
        module.float16_hooks.pop().remove()
    if is_half:
        module.float16_hooks.append(module.register_forward_pre_hook(_widen_inputs, with_kwargs=True))
    if is_half and is_last:
        module.float16_hooks.append(module.register_forward_hook(_narrow_output))

    def widely(tensor: Tensor) -> Tensor:
        empty = fn(tensor.new_empty(0))
        return tensor.to(empty.device, torch.float32) if empty.dtype == torch.float16 else fn(tensor)

    return internals.class_apply(module, widely if is_half else fn, recurse)


def _widened(value: Any) -> Any:
    return widened(value) if isinstance(value, Tensor) else value


def _widen_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return tuple(map(_widened, args)), {name: _widened(value) for name, value in kwargs.items()}


def _narrow_output(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
    return output.half()
