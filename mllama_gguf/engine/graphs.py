"""Records decoding steps as CUDA graphs, so that the host launches one graph in place of hundreds of kernels."""

import functools
import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mllama_gguf.dynamo import mark_dynamic
from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.engine.inputs import Array, joined, parted, pinned
from mllama_gguf.errors import is_out_of_memory, warn_once
from mllama_gguf.internals import abandon_capture, forward_hook_tables, has_own_cuda_graphs, network_of

BATCH_SIZES = 1, 2, 4, 8, 16, 24, 32, 48, 64  # The tensor cores take 8 rows at a time. More than 64 run eagerly.
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process.
_POOLED_STREAMS = 32  # torch has so many of each priority on a GPU, and hands them out in turn.
_captured_on = WeakKeyDictionary[Any, torch.cuda.Stream]()  # Of each graph that is alive.

Step = Callable[[list[Tensor]], Tensor]  # From a step's inputs to its logits.


class _Recording(NamedTuple):
    layout: Hashable  # Every shape and address that it replays.
    graph: Any  # None if there was no memory for one.
    inputs: Tensor
    logits: Tensor


def capture(work: Callable[[], Tensor], device: torch.device, beside: Any | None) -> tuple[Any, Tensor]:
    """A graph of the `work`, and the tensor that each replay fills. It shares its memory with the graph `beside`."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle() if beside is None else beside.pool()
    # The stream's own context restores it if the capture fails.
    with _CAPTURING, torch.cuda.device(device), torch.cuda.stream(stream := _capture_stream(device, beside)):
        collecting = gc.isenabled()
        gc.disable()  # To free another graph or a kernel would spoil the capture.
        try:
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = work()
        except BaseException:
            abandon_capture(graph, pool)
            raise
        finally:
            if collecting:
                gc.enable()
        _captured_on[graph] = stream
    return graph, result


def _capture_stream(device: torch.device, beside: Any | None) -> torch.cuda.Stream:
    """Graphs have one stream if they share their memory, and only then.

    The first capture on a stream puts cuBLAS's workspace in its own memory, later ones use it, and the end of any of
    them frees it (pytorch issue 193402). That is harmless only while the others keep that memory, and replay in turn.
    """
    if beside is not None:
        return _captured_on[beside]
    taken = set(_captured_on.values())
    for stream in _streams(device):
        if stream not in taken:
            return stream
    raise RuntimeError(f"{_POOLED_STREAMS} other pipelines have graphs on {device}, and torch has no more streams.")


@functools.cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Of high priority, which a program's own streams seldom are."""
    return [torch.cuda.Stream(device, priority=-1) for _ in range(_POOLED_STREAMS)]


class DecodeGraphs:
    """One graph for each batch size, with images and without. It is recorded anew when a cache or a window grows."""

    def __init__(self, network: Any, device: torch.device) -> None:
        self._device, self._failed = device, False
        self._recordings: dict[Hashable, _Recording] = {}
        modules = network.decoder_modules()
        self._compilable = [network, *modules]
        self._hook_tables = forward_hook_tables([network, *modules])
        # Under a device map, the model's own hook only moves its inputs.
        self._attributes = list(map(vars, modules if getattr(network, "hf_device_map", None) else [network, *modules]))

    def is_hooked(self, model: nn.Module) -> bool:
        """Whether a step has to run Python, with one warning. `model` is the network, compiled or not."""
        tables = self._hook_tables if model is network_of(model) else self._hook_tables + forward_hook_tables([model])
        if hooked := any(tables) or any("forward" in attributes for attributes in self._attributes):
            warn_once(
                "mllama_gguf is decoding without CUDA graphs, which can be several times slower. A graph would skip "
                "the hooks on the decoder's modules, such as those that offload it or spread it over GPUs."
            )
        return hooked

    def replay(self, arrays: list[Array], caches: Sequence[list[KeyValues]], model: nn.Module) -> Tensor | None:
        """The logits, which the next step may overwrite, or None if no graph fits."""
        key, layout = _key_and_layout(arrays, caches, model)
        recording = self._recordings.get(key)
        if not (recording and recording.graph and recording.layout == layout):
            return None
        # Not pinned: that takes the host longer than the driver's own staging, and the GPU is idle.
        recording.inputs.copy_(torch.from_numpy(joined(arrays)), non_blocking=True)
        recording.graph.replay()
        return recording.logits

    def run(self, arrays: list[Array], caches: Sequence[list[KeyValues]], model: nn.Module, step: Step) -> Tensor:
        """The logits of an eager `step`, which runs the `model` on the `caches` and on `arrays`. It is recorded too."""
        shapes, flat = [array.shape for array in arrays], torch.from_numpy(joined(arrays))
        key, layout = _key_and_layout(arrays, caches, model)
        is_current = key in self._recordings and self._recordings[key].layout == layout
        with torch.inference_mode(False), torch.no_grad():  # A later step may be outside that mode.
            inputs = pinned(flat, self._device).to(self._device, non_blocking=True, copy=True)
            work = functools.partial(step, [mark_dynamic(part, 0, 1) for part in parted(inputs, shapes)])
            logits = work()  # It compiles and tunes, which a capture forbids.
            nested = any(map(has_own_cuda_graphs, [model, *self._compilable]))  # Graphs do not nest.
            if not (is_current or nested or self._failed):
                graph, replayed = self._record(work, logits)
                self._recordings[key] = _Recording(layout, graph, inputs, replayed)
        return logits

    def _record(self, work: Callable[[], Tensor], logits: Tensor) -> tuple[Any, Tensor]:
        """The graph or None, and its output. A step may be repeated, since it writes the same KV."""
        beside = next((each.graph for each in self._recordings.values() if each.graph), None)
        try:
            graph, replayed = capture(work, self._device, beside)
            graph.replay()
            if not torch.allclose(replayed, logits, rtol=1e-2, atol=1e-2, equal_nan=True):
                raise ArithmeticError("its logits differ from the eager step's.")
            return graph, replayed
        except Exception as error:  # Whatever the model's modules do may be forbidden during a capture.
            cause = str(error.__context__ or error).partition("\n")[0]  # Ending a spoilt capture raises again.
            if is_out_of_memory(error):
                cause = "there is no memory for one of this batch size."
            else:
                self._failed, self._recordings = True, {}
        warn_once(
            "mllama_gguf cannot capture a CUDA graph, so it decodes eagerly, which can be several times slower: "
            f"{cause:.300}"
        )
        return None, logits


def _key_and_layout(
    arrays: list[Array], caches: Sequence[list[KeyValues]], model: nn.Module
) -> tuple[Hashable, Hashable]:
    addresses = [(tensor.data_ptr(), tensor.shape) for cache in caches for layer in cache for tensor in layer]
    return (len(arrays[0]), len(arrays)), (id(model), *(array.shape for array in arrays), *addresses)
