"""All the decoder's layers as one operator with one input for their state, in a model that is compiled whole.

The 11B's weights and KV caches are 500 tensors. Tracing and guarding them is most of what compiling would cost, and
buys nothing, since no compiler can look into the fused operators. So a graph takes a handle to them, as vLLM's
attention takes a layer's name. It then serves any number of layers, images and LoRAs.

The handle is a tensor, which every backend can pass. torch's opaque objects fail under Inductor's C++ wrapper, and its
caches pickle them and keep them alive.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from mllama_gguf.dynamo import mark_dynamic
from mllama_gguf.engine.batch import ForwardBatch
from mllama_gguf.internals import mark_unbacked
from mllama_gguf.mllama.backends import cpu


class FusedDecoder:
    def __init__(self, groups: Sequence[Sequence[Any]], *, is_alone: bool) -> None:
        """Each of `groups` is the layers of one `cpu.run`.

        `is_alone` says that no one else's code runs in the graph, which might change a weight or branch on a size.
        """
        self._groups, self._is_alone = groups, is_alone
        self._runs = [cpu.bound(layers) if is_alone else functools.partial(cpu.run, layers) for layers in groups]

    def attach(self, batch: ForwardBatch, rotation: Tensor) -> ForwardBatch:
        """The batch with a handle to its pass through these layers, in one form for prefill and decoding."""
        caches, runs = batch.caches(), []
        for layers, run in zip(self._groups, self._runs, strict=True):
            runs.append(functools.partial(run, list(itertools.islice(caches[layers[0].is_cross], len(layers))), batch))
        last = batch.logit_indices
        last = mark_dynamic(batch.ids.new_zeros(len(batch.ids)), 0) if last is None else last
        if self._is_alone:
            mark_unbacked(batch.ids, 0, 1)
            mark_unbacked(last, 0)
        return batch._replace(logit_indices=last, planned=_Pass(runs, rotation))


class _Pass:
    """Its `handle` is good while it is alive."""

    def __init__(self, runs: Sequence[Callable[[Tensor, Tensor], Tensor]], rotation: Tensor) -> None:
        self.runs, self.rotation = runs, rotation
        _passes[number := next(_numbers)] = self
        self.handle = torch.tensor(number, device="cpu")


_numbers, _passes = itertools.count(), WeakValueDictionary[int, _Pass]()


def _run(x: Tensor, handle: Tensor) -> Tensor:
    if (found := _passes.get(int(handle))) is None:
        raise ValueError("The step that this handle was made for has ended.")
    for layers in found.runs:
        x = layers(x, found.rotation)
    return x


torch.library.define(
    "mllama_gguf::fused_decoder", "(Tensor x, Tensor handle) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
)
torch.library.impl("mllama_gguf::fused_decoder", "cpu", _run)
torch.library.register_fake("mllama_gguf::fused_decoder", lambda x, handle: x.new_empty(x.shape))

run = torch.ops.mllama_gguf.fused_decoder.default
