"""Makes compiling the whole model cost by kind of layer, and not by number of layers.

A layer's work is in nested compile regions. Inductor lowers a region once for each mix of weight types that it meets,
and every layer with that mix calls the result. The model is still one graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mllama_gguf.engine.batch import KeyValues, KVView
from mllama_gguf.errors import warn_once
from mllama_gguf.internals import inductor_settings, specialize_floats
from mllama_gguf.packing.hooks import is_plain
from mllama_gguf.quant import QuantLinear

# Before this, torch traces a region anew at every call, and seldom finds that two are the same.
REUSES_REGIONS = torch.__version__ >= "2.13"
_OPTIONS: dict[str, Any] = {"max_reuse_entries": 1024} if REUSES_REGIONS else {}  # A file may pass the default of 8.

# Inductor's C++ wrapper, which AOTInductor uses too, has no regions before torch 2.16. And when Inductor decides what
# a CUDA graph may hold, it does not look inside them. Dynamo fails on a frozen weight in one.
_UNFIT = ["cpp_wrapper", "triton.cudagraphs", "freezing"]
if torch.__version__ < "2.14.1":  # It loses track of a size that a region finds to be constant.
    _UNFIT.append("dynamic")


def takes(matrices: list[Any]) -> bool:
    """Other code may break the graph, which is an error in a region."""
    return all(is_plain(matrix, QuantLinear) or is_plain(matrix, nn.Linear) for matrix in matrices)


def nested(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a layer's method that returns new tensors. If it wrote to an input, torch would trace it at every call."""

    # Dynamo reuses a region whose guards hold, and those miss a weight's type: Q4_0 would pass for Q4_K, which has the
    # same size. It does compare the arguments.
    @torch.compiler.nested_compile_region(**_OPTIONS)
    def region(kind: str, *args: Any) -> Any:
        return method(*args)

    def call(layer: nn.Module, *args: Any) -> Any:
        types = " ".join([str(part.qtype.value) for part in layer.children() if isinstance(part, QuantLinear)])
        return region(f"{method.__qualname__} {types}", layer, *args)

    return call


def sized_alike(kv: KeyValues, view: KVView) -> KeyValues:
    """One layer's part of the `view`. Dynamo gives each pool a size of its own, and a region needs one for all."""
    if view.slots is None or not torch.compiler.is_dynamo_compiling() or not are_available():
        return kv
    return kv.map(lambda pool: pool.view(-1).view(view.layers[0].keys.shape))


@torch.compiler.assume_constant_result
def are_available() -> bool:
    """Other backends than Inductor, and `torch.export`, get a flat graph, which is what all of them understand."""
    settings = inductor_settings()
    if settings is None or settings["fallback_by_default"]:  # The second lowers nothing.
        return False
    if unfit := [name for name in _UNFIT if settings[name]] + [f"torch {torch.__version__}"] * (not REUSES_REGIONS):
        warn_once(flat_graph_warning(f"every layer under {unfit[0]}"))
        return False
    specialize_floats()  # A region takes no symbolic float, which is what `dynamic=True` makes of a norm's epsilon.
    return True


def flat_graph_warning(layers: str) -> str:
    return f"mllama_gguf is compiling {layers} anew, which takes several times as long as compiling by kind."
