"""Makes compiling the whole model cost by kind of layer, and not by number of layers.

A layer's work is in nested compile regions. Inductor lowers a region once for each mix of weight types that it meets,
and every layer with that mix calls the result. The model is still one graph.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from mllama_gguf.engine.batch import KeyValues, KVView
from mllama_gguf.errors import warn_once
from mllama_gguf.internals import inductor_settings, is_compiled, specialize_floats
from mllama_gguf.mllama.attention import Attention
from mllama_gguf.packing.hooks import has_hooks
from mllama_gguf.quant import QuantLinear

Method = TypeVar("Method", bound=Callable[..., Any])

# Before this, torch traces a region anew at every call, and seldom finds that two are the same.
REUSES_REGIONS = torch.__version__ >= "2.13"
_OPTIONS: dict[str, Any] = {"max_reuse_entries": 1024} if REUSES_REGIONS else {}  # A file may pass the default of 8.

# Inductor's C++ wrapper, which AOTInductor uses too, has no regions before torch 2.16. And when Inductor decides what
# a CUDA graph may hold, it does not look inside them.
_UNFIT = ["cpp_wrapper", "triton.cudagraphs"]
if torch.__version__ < "2.14.1":  # It loses track of a size that a region finds to be constant.
    _UNFIT.append("dynamic")
_PARTS = QuantLinear, nn.Linear, nn.LayerNorm, nn.RMSNorm, Attention


def region(method: Method) -> Method:
    """For a layer's method that returns new tensors. If it wrote to an input, torch would trace it at every call."""

    # Dynamo reuses a region whose guards hold, and those miss a weight's type: Q4_0 would pass for Q4_K, which has the
    # same size. It does compare the arguments.
    @torch.compiler.nested_compile_region(**_OPTIONS)
    def nested(kind: str, *args: Any) -> Any:
        return method(*args)

    @functools.wraps(method)
    def call(layer: nn.Module, *args: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() or is_compiled(layer) or not _backend_takes_regions():
            return method(layer, *args)
        if _is_as_loaded(layer) and not _needs_gradients(layer, *args):
            return nested(f"{method.__qualname__} {_weight_types(layer)}", layer, *args)
        _warn_of_flat_graph("each layer with hooks, adapters or gradients")
        return method(layer, *args)

    return cast(Method, call)


def sized_alike(kv: KeyValues | None, view: KVView) -> KeyValues | None:
    """One layer's part of the `view`. Dynamo gives each pool a size of its own, and a region needs one for all."""
    if kv is None or view.slots is None or not torch.compiler.is_dynamo_compiling() or not _backend_takes_regions():
        return kv
    return kv.map(lambda pool: pool.view(-1).view(view.layers[0].keys.shape))


def _weight_types(layer: nn.Module) -> str:
    return " ".join([str(part.qtype.value) for part in layer.children() if isinstance(part, QuantLinear)])


def _is_as_loaded(layer: nn.Module) -> bool:
    """Other code may break the graph, which is an error in a region."""
    return all(type(part) in _PARTS and not has_hooks(part) for part in layer.children())


def _needs_gradients(layer: nn.Module, *args: Tensor | KeyValues | None) -> bool:
    """Through regions, torch 2.14 gives an adapter wrong ones."""
    if not torch.is_grad_enabled():
        return False
    inputs = [tensor for arg in args if arg is not None for tensor in (arg if isinstance(arg, tuple) else [arg])]
    return any(tensor.requires_grad for tensor in (*inputs, *layer.parameters()))


@torch.compiler.assume_constant_result
def _backend_takes_regions() -> bool:
    """Other backends, and `torch.export`, get a flat graph, which is what all of them understand."""
    settings = inductor_settings()
    if settings is None:
        return False
    if unfit := [name for name in _UNFIT if settings[name]] + [f"torch {torch.__version__}"] * (not REUSES_REGIONS):
        _warn_of_flat_graph(f"every layer under {unfit[0]}")
        return False
    specialize_floats()  # A region takes no symbolic float, which is what `dynamic=True` makes of a norm's epsilon.
    return True


@torch.compiler.assume_constant_result
def _warn_of_flat_graph(layers: str) -> bool:
    warn_once(f"mllama_gguf is compiling {layers} anew, which takes several times as long as compiling by kind.")
    return True
