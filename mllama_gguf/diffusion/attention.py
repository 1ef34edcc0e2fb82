"""Runs a diffusers model's attention on the CPU kernels.

diffusers' dispatch takes no back end from outside, and its older processors call torch directly. So each attention
module runs within `NativeAttention`, whichever processor it has or is given later.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from mllama_gguf.packing.hooks import InstanceMethod
from mllama_gguf.quant.layers import uses_int8
from mllama_gguf.quant.sdpa import NativeAttention


def use_attention(model: nn.Module, *, is_native: bool) -> None:
    """A module attends in int8 if its own matrices multiply so."""
    for module in model.modules():
        if hasattr(module, "processor"):
            vars(module).update(attends_natively=is_native, attends_in_int8=uses_int8(module))
            if is_native and "forward" not in vars(module):
                module.forward = InstanceMethod(partial(_forward, type(module).forward), module)


def _forward(stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """It is given the class's `forward`, since dynamo cannot look into a class that diffusers allows in a graph."""
    on_cpu = all(each.is_cpu for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    if not (module.attends_natively and on_cpu):
        return stock(module, *args, **kwargs)
    with NativeAttention(module.attends_in_int8):
        return stock(module, *args, **kwargs)
