"""Runs the attention modules of transformers and diffusers on the CPU kernels.

diffusers' dispatch takes no back end from outside, and its older processors call torch directly. transformers takes
one under a new name, but TRL and its own batching then no longer see "sdpa", and change what they do. So each module
runs within `NativeAttention`, whichever processor or implementation it has or is given later.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from mllama_gguf.internals import has_forward_hooks
from mllama_gguf.packing.hooks import InstanceMethod
from mllama_gguf.quant.layers import Kernels, Precision, use_native, uses_int8
from mllama_gguf.quant.sdpa import NativeAttention


class _Forward(InstanceMethod):
    pass


def use_attention(module: Any, kernels: Kernels, precision: Precision, *, least_tokens: int = 2) -> None:
    """It attends in int8 if its own matrices multiply so. Under `least_tokens`, as in decoding, torch is quicker."""
    is_native = use_native(kernels) and precision != "full"
    vars(module).update(native_tokens=least_tokens * is_native, attends_in_int8=uses_int8(module))
    if is_native and "forward" not in vars(module):
        # Dynamo could not look this up in a class that diffusers allows in a graph.
        module.forward = _Forward(partial(_forward, type(module).forward), module)


def is_plain_attention(module: nn.Module) -> bool:
    """Whether it has no hook but that of `use_attention`."""
    return isinstance(vars(module).get("forward"), _Forward) and not has_forward_hooks(module)


def _forward(stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else kwargs.get("hidden_states")
    if not (isinstance(x, Tensor) and x.is_cpu and x.ndim > 1 and 0 < module.native_tokens <= x.shape[-2]):
        return stock(module, *args, **kwargs)
    with NativeAttention(module.attends_in_int8):
        return stock(module, *args, **kwargs)
