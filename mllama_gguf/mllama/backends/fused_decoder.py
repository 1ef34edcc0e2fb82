"""All the decoder's layers as one operator with one input for their state, in a model that is compiled whole.

The 11B's weights and KV caches are 500 tensors. Tracing and guarding them is most of what compiling would cost, and
buys nothing, since no compiler can look into the fused operators. So a graph takes a handle to them, as vLLM's
attention takes a layer's name. It then serves any number of layers, images and LoRAs.

The handle is a tensor, which every backend can pass. torch's opaque objects fail under Inductor's C++ wrapper, and its
caches pickle them and keep them alive.
"""

import itertools
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_numbers = itertools.count()
_alive = WeakValueDictionary[int, "FusedDecoder"]()


class FusedDecoder:
    """For one step. Its `handle` is good while it is alive."""

    def __init__(self, runs: Sequence[Callable[[Tensor, Tensor], Tensor]], rotation: Tensor) -> None:
        """Each of `runs` is `cpu.run`, with all but its last two arguments."""
        self.runs, self.rotation = runs, rotation
        _alive[number := next(_numbers)] = self
        self.handle = torch.tensor(number, device="cpu")


def _run(x: Tensor, handle: Tensor) -> Tensor:
    if (decoder := _alive.get(int(handle))) is None:
        raise ValueError("The step that this handle was made for has ended.")
    for layers in decoder.runs:
        x = layers(x, decoder.rotation)
    return x


torch.library.define(
    "mllama_gguf::fused_decoder", "(Tensor x, Tensor handle) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
)
torch.library.impl("mllama_gguf::fused_decoder", "cpu", _run)
torch.library.register_fake("mllama_gguf::fused_decoder", lambda x, handle: x.new_empty(x.shape))

run = torch.ops.mllama_gguf.fused_decoder.default
