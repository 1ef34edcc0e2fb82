"""Where the tensors that a step reads come from."""

import math

import torch
from torch import Tensor

SLOT_STEP = 256


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for a CUDA device, which takes a copy of the source before this returns."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Space:
    """New tensors, each just large enough."""

    fixed = False

    def window(self, filled: int) -> int:
        """How many of the cache's slots to attend to."""
        return max(filled, 2)  # A size of 1 would be another compiled variant.

    def slots(self, length: int) -> int:
        """More than any window: attending to all the slots would be another compiled variant."""
        return (length // SLOT_STEP + 1) * SLOT_STEP

    def zeros(self, name: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def hold(self, name: object, tensor: Tensor, device: torch.device) -> Tensor:
        return upload(tensor, device)

    def keep(self, tensor: Tensor, device: torch.device) -> Tensor:
        """One of the model's outputs, for use after its next call."""
        return tensor.to(device)

    def static(self, tensor: Tensor) -> Tensor:
        return tensor


class FixedSpace(Space):
    """For CUDA graphs, each of which replays one set of shapes and addresses.

    A name keeps its address from step to step and from call to call, until it needs more room. So a tensor is good
    only until its name is next asked for.
    """

    fixed = True

    def __init__(self) -> None:
        self._buffers: dict[object, Tensor] = {}

    def window(self, filled: int) -> int:
        return math.ceil(filled / SLOT_STEP) * SLOT_STEP

    def slots(self, length: int) -> int:
        return self.window(length) + 1

    def zeros(self, name: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._empty(name, shape, dtype, device).zero_()

    def hold(self, name: object, tensor: Tensor, device: torch.device) -> Tensor:
        return self._empty(name, tensor.shape, tensor.dtype, device).copy_(tensor, non_blocking=device.type == "cuda")

    def keep(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device, copy=True)  # The next replay writes over the last one's outputs.

    def static(self, tensor: Tensor) -> Tensor:
        """Promise that its address stays, so that a graph uses it in place. Only then may a graph write to it."""
        torch._dynamo.mark_static_address(tensor, guard=False)
        return tensor

    def _empty(self, name: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size, key = math.prod(shape), (name, dtype, device)
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers.pop(key, None)  # Freed before its successor is made.
            with torch.inference_mode(False):  # A later call may be outside that mode.
                self._buffers[key] = torch.empty(size, dtype=dtype, device=device)
        return self._buffers[key][:size].view(shape).detach()


def space_for(device: torch.device) -> Space:
    return FixedSpace() if device.type == "cuda" else Space()
