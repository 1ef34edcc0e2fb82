"""A decoder layer by its own modules, which is what every other back end stands in for."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from mllama_gguf.dynamo import mark_dynamic
from mllama_gguf.engine.batch import ForwardBatch, KeyValues
from mllama_gguf.mllama.backends.regions import sized_alike
from mllama_gguf.packing.offload import visiting


def run(
    call: Callable[..., Tensor],
    layers: Sequence[Any],
    kv: list[KeyValues],
    batch: ForwardBatch,
    x: Tensor,
    rotation: Tensor,
) -> Tensor:
    """`call` takes the one layer and its arguments. The marks serve layers that are compiled one by one."""
    (layer,), x, text, images = layers, mark_dynamic(x, 0, 1), batch.text, batch.images
    if layer.is_cross and images is not None:
        return call(layer, x, sized_alike(kv[0], images), images.visible, images.slots)
    visible = mark_dynamic(text.visible, *range(text.visible.ndim))
    context = mark_dynamic(batch.positions, 0, 1), mark_dynamic(rotation, 0, 1), visible
    return call(layer, x, *context, sized_alike(kv[0], text) if kv else None, text.slots)


def skip(layer: nn.Module, x: Tensor, rotation: Tensor) -> Tensor:
    """For a cross-attention layer that has no image to see, in a group that is offloaded."""
    with visiting(layer):
        return x
