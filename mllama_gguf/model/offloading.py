"""What the network must know of diffusers' group offloading."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from mllama_gguf.internals import group_offload_hook


def in_group(layer: nn.Module) -> bool:
    return group_offload_hook(layer) is not None


@contextmanager
def visiting(layer: nn.Module) -> Iterator[None]:
    """Stands in for a call of the layer, in a pass that skips it or uses only its parts.

    Group offloading fetches a group's weights when its first layer is called, and drops them after its last.
    """
    hook = group_offload_hook(layer)
    if hook is not None:
        hook.pre_forward(layer)
    yield
    if hook is not None:
        hook.post_forward(layer, None)
