"""Chooses each layer's back end, anew at every call, since hooks and adapters come and go.

| Layer | Where it can | Otherwise |
|---|---|---|
| The decoder's, with a KV cache | `cpu`: fused in the native library; `triton`: eight kernels | Its modules |
| All of those, in a model that is compiled whole | `fused_decoder`: one operator, if `cpu` takes each | One by one |
| The tower's, and the matrices after it | `int8` | Its modules |
| Any that runs its modules, in a model that is compiled whole | `regions`: compiled once for its kind | Compiled anew |

A back end may stand in for modules only while they are as they were loaded. The slower way says so once.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from mllama_gguf.engine.batch import ForwardBatch, is_mask
from mllama_gguf.errors import warn_once
from mllama_gguf.internals import (
    children,
    freezes_weights,
    has_forward_hooks,
    has_own_cuda_graphs,
    is_compiled,
    network_of,
    uncompiled,
)
from mllama_gguf.mllama.attention import Attention
from mllama_gguf.mllama.backends import cpu, modules, regions, triton
from mllama_gguf.mllama.backends.fused_decoder import FusedDecoder
from mllama_gguf.packing import int8_layers
from mllama_gguf.packing.hooks import has_hooks, is_plain, needs_gradients
from mllama_gguf.packing.offload import in_group, is_offloaded
from mllama_gguf.quant import QuantEmbedding, QuantLinear, attention, gpu, int8, plain
from mllama_gguf.quant.layers import Kernels, use_native, use_precision

Method = TypeVar("Method", bound=Callable[..., Any])

_UNFUSED_ON_CPU = (
    "mllama_gguf is decoding module by module, which is about a quarter slower, and in which batching can change the "
    "rounding. It fuses layers only in float32, with packed matrices, without hooks, and with no adapters but plain "
    "LoRAs that need no gradient."
)
_UNFUSED_ON_GPU = (
    "mllama_gguf is decoding some layers module by module, which launches several times as many kernels. On a GPU it "
    "fuses those that have no hooks or adapters, and packed matrices with one type for the queries and keys and one "
    "for the feed-forward network's inputs."
)
_FULL_PRECISION = (
    "mllama_gguf is encoding images in full precision in some layers, which can take over twice as long. The 8-bit "
    "kernels take no F32 matrices, hooks or gradients, and no adapters but plain LoRAs. Pass vision_precision='full' "
    "if that is what you want."
)
_FLAT_GRAPH = regions.flat_graph_warning("each layer with hooks, adapters or gradients")


def allow(network: Any, kernels: Kernels, *, with_int8: bool) -> None:
    """Record on a network's modules which back ends its user allows."""
    for module in network.modules():
        if isinstance(module, Attention):
            module.kernels, module.native = kernels, use_native(kernels)
        elif hasattr(type(module), "allows_int8"):
            vars(module)["allows_int8"] = with_int8 and kernels == "auto" and int8.is_available()
    # A CPU fuses these or runs them in full precision. On a GPU each matrix uses int8 by itself.
    matrices = [each for layer in network.cross_layers for each in (layer.cross_attn_k_proj, layer.cross_attn_v_proj)]
    if network.v is not None:
        matrices += network.v.blk, network.v.global_blk, network.mm
    use_precision(nn.ModuleList(matrices), "int8" if with_int8 else "full", on_cpu=False)


# The decoder


class Step(NamedTuple):
    layers: list[nn.Module]
    run: Callable[[Tensor, Tensor], Tensor]  # From their input and the rotation to their output.


def plan(network: Any, batch: ForwardBatch, x: Tensor) -> tuple[list[Step], Callable[[Tensor], Tensor]]:
    """The steps through the layers, and what then gives the logits. `x` is the batch's embeddings."""
    on_cpu = len(batch.text.layers) > 0 and x.is_cpu and not x.requires_grad
    decodes_on_gpu = x.shape[1] == 1 and not is_mask(batch.text.visible) and not torch.is_grad_enabled()
    on_gpu = decodes_on_gpu and plain.has_few_tokens(x, gpu.most_tokens(x.dtype, x.device))
    caches = batch.caches()

    steps: list[Step] = []
    open_run = None  # Self-attention layers in a row are one call of the native library.
    for layer in network.blk:
        if layer.is_cross and batch.images is None:
            if in_group(layer):
                steps.append(Step([], functools.partial(modules.skip, layer)))
                open_run = None
            continue
        layers, kv = [layer], list(islice(caches[layer.is_cross], 1))
        is_fused = on_cpu and _fuses_on_cpu(layer, x.dtype)
        if is_fused and open_run is not None and not layer.is_cross:
            open_run[0].extend(layers)
            open_run[1].extend(kv)
            continue
        open_run = (layers, kv) if is_fused and not layer.is_cross else None
        backend: Callable[..., Tensor]
        if is_fused:
            backend = cpu.run
        elif on_gpu and _fuses_on_gpu(layer, x.device):
            backend = triton.run
        else:
            backend = functools.partial(modules.run, network.checkpointed)
            on_cpu = on_cpu and not needs_gradients([layer])  # Its gradient passes through all the later layers.
        steps.append(Step(layers, functools.partial(backend, layers, kv, batch)))

    norm, output = network.output_norm, network.output
    if on_gpu and is_plain(norm, nn.RMSNorm) and triton.takes([output]):
        return steps, functools.partial(triton.head, norm, output)
    return steps, network.head


def fused_decoder(model: Any, network: Any, batch: ForwardBatch) -> FusedDecoder | None:
    """If `model` is compiled whole, and the CPU kernels fuse every layer that this batch passes through."""
    norm = network.output_norm
    is_native = norm.weight.is_cpu and norm.weight.dtype == torch.float32 and network.blk[0].attend.native
    if not (is_native and is_compiled_whole(model)):
        return None
    steps: list[Any] = plan(network, batch, norm.weight.new_empty(*batch.ids.shape, 0))[0]
    if any(step.run.func is not cpu.run for step in steps):
        return None
    ends = (network.token_embd, QuantEmbedding), (norm, nn.RMSNorm), (network.output, QuantLinear)
    is_alone = all(is_plain(*end) for end in ends) and not _is_watched(model, network)
    return FusedDecoder([step.layers for step in steps], is_alone=is_alone)


def is_batch_invariant(network: Any, *, with_images: bool) -> bool:
    """On a CPU: whether a decode row gets the same bits beside others as alone."""
    norm, output = network.output_norm, network.output
    layers = [layer for layer in network.blk if with_images or not layer.is_cross]
    return (
        type(network.token_embd) in (QuantEmbedding, nn.Embedding)  # An adapter's matmul is torch's.
        and is_plain(norm, nn.RMSNorm)
        and is_plain(output, QuantLinear)
        and output.native
        and all(_fuses_on_cpu(layer, norm.weight.dtype) for layer in layers)
    )


def _fuses_on_cpu(layer: Any, dtype: torch.dtype) -> bool:
    if not layer.attend.native:
        return False
    fuses = dtype == torch.float32 and _decodes_as_loaded(layer, cpu.takes)
    if not fuses and not torch.compiler.is_compiling():
        warn_once(_UNFUSED_ON_CPU)
    return fuses


def _fuses_on_gpu(layer: Any, device: torch.device) -> bool:
    if layer.attend.kernels != "auto" or not gpu.has_kernels(device):
        return False
    return (_decodes_as_loaded(layer, triton.takes) and triton.pairs_share_types(layer)) or _fall_back(_UNFUSED_ON_GPU)


def _decodes_as_loaded(layer: Any, takes: Callable[[list[Any]], bool]) -> bool:
    names = "attend", *cpu.NORMS[layer.is_cross], *cpu.MATRICES[layer.is_cross]
    return _is_ours(layer) and _is_as_loaded(layer, names, nn.RMSNorm, takes)


# Images


def use_int8(layer: Any, x: Tensor) -> bool:
    """For a vision layer and its input."""
    if not (layer.allows_int8 and x.is_cpu):
        return False
    fits = _is_as_loaded(layer, children(layer), nn.LayerNorm, int8_layers.takes) and not needs_gradients(
        layer.children()
    )
    return (fits and attention.takes(x)) or _fall_back(_FULL_PRECISION)


def use_int8_linear(owner: Any, linear: nn.Module, x: Tensor) -> bool:
    if not (owner.allows_int8 and x.is_cpu) or x.requires_grad or needs_gradients([linear]):
        return False
    return (int8_layers.takes([linear]) and attention.takes(x)) or _fall_back(_FULL_PRECISION)


def image_linear(owner: nn.Module, linear: nn.Module, x: Tensor) -> Tensor:
    """`linear(x)`, for one of the `owner`'s matrices and an image's tokens `[N, M, D]`."""
    return int8_layers.linear(x, linear) if use_int8_linear(owner, linear, x) else linear(x)


def encodes_in_parts(model: Any, network: Any, device: torch.device) -> bool:
    """Whether nothing needs an image in one call of `model`."""
    if is_compiled_whole(model) and freezes_weights():
        return False
    if gpu.is_gpu(device) and any(map(has_own_cuda_graphs, (model, network))):  # A call overwrites the last result.
        return False
    is_seen_whole = _is_watched(model, network) or is_offloaded(network) or is_compiled(network.tower)
    return _is_ours(network.tower) and not is_seen_whole


def runs_by_tiles(layer: Any, x: Tensor) -> bool:
    """Whether a vision layer pauses after each tile, since in floats it takes seconds on a CPU."""
    return x.is_cpu and _is_ours(layer) and layer.attend.native and not is_compiled(layer) and not use_int8(layer, x)


# Compiling


def is_compiled_whole(model: Any) -> bool:
    return is_compiled(model) or is_compiled(network_of(model))


def region(method: Method) -> Method:
    """For a layer's method that may be compiled once for all the layers of its kind."""
    nested = regions.nested(method)

    @functools.wraps(method)
    def call(layer: nn.Module, *args: Any) -> Any:
        return (nested if _is_region(layer, args) else method)(layer, *args)

    return cast(Method, call)


def _is_region(layer: nn.Module, args: Sequence[Any]) -> bool:
    if not torch.compiler.is_dynamo_compiling() or is_compiled(layer) or not regions.are_available():
        return False
    norm = nn.RMSNorm if hasattr(layer, "is_cross") else nn.LayerNorm
    inputs = [tensor for arg in args if arg is not None for tensor in (arg if isinstance(arg, tuple) else [arg])]
    # Through regions, torch 2.14 gives an adapter wrong gradients.
    fits = _is_as_loaded(layer, children(layer), norm, regions.takes) and not needs_gradients([layer], inputs)
    return fits or _fall_back(_FLAT_GRAPH)


# What all of them ask


def _is_as_loaded(
    layer: nn.Module, names: Iterable[str], norm: type[nn.Module], takes: Callable[[list[Any]], bool]
) -> bool:
    """Whether these parts of the layer need not be called. The back end's `takes` judges the matrices."""
    parts, matrices = children(layer), []
    for name in names:
        if name != "attend" and not name.endswith("_norm"):
            matrices.append(parts[name])
        elif not is_plain(parts[name], Attention if name == "attend" else norm):
            return False
    return takes(matrices)


def _is_watched(model: Any, network: Any) -> bool:
    """Whether a hook or a subclass sees each call of `model`, which is the network or wraps it."""
    is_hooked = has_forward_hooks(model) or has_hooks(uncompiled(model)) or has_hooks(network)
    return is_hooked or not type(network).forward.__module__.startswith("mllama_gguf.")


def _is_ours(module: nn.Module) -> bool:
    """Plain, and of no one else's class."""
    return type(module).__module__.startswith("mllama_gguf.mllama.") and is_plain(module, type(module))


@torch.compiler.assume_constant_result
def _fall_back(warning: str) -> bool:
    """False. Dynamo runs this while it traces, and keeps it out of the graph."""
    warn_once(warning)
    return False
