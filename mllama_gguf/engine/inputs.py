"""Lays out a step's rows as arrays. The CPU kernels and exports take masks, and a GPU's kernels take lengths."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mllama_gguf.engine.pool import PADDING_SLOT
from mllama_gguf.engine.request import Request

Array = np.ndarray[Any, Any]
_LEAST_WINDOW = 1024


class Row(NamedTuple):
    """One row of a batch: some tokens of a prefill, or one token to decode."""

    ids: list[int]
    positions: list[int]
    slots: list[int]  # Of every token up to its last.
    request: Request | None = None  # Whose images it sees.


FILLER = Row([0], [0], [PADDING_SLOT])  # It brings a batch up to a graph's size, and writes where no other row reads.


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """So that its copy to a CUDA device need not wait for the work before it."""
    return tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu and torch.cuda.is_available() else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for a CUDA device."""
    return pinned(tensor, device).to(device, non_blocking=device.type == "cuda")


def image_view(row: Row) -> tuple[Array, Array]:
    """The slots of the images that the row's last token sees, and how many of the first ones each token sees.

    Images out of sight are left out, so a long chat pays only for its latest.
    """
    slots, lengths = [np.empty(0, np.int64)], np.zeros(len(row.positions), np.int64)
    if row.request and row.request.images:
        sees = row.request.prompt.sees(row.positions)
        for index, image in row.request.images.items():
            if image.slots is not None and sees[-1, index]:
                slots.append(image.slots)
                lengths += sees[:, index] * len(image.slots)
    return np.concatenate(slots), lengths


def slot_table(rows: Sequence[Any], width: int, *, repeat_first: bool = False) -> Array:
    """Past its own slots, a row has the pool's padding slot, or its first one again."""
    table = np.empty((len(rows), width), np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)], target[len(row) :] = row, row[0] if repeat_first else PADDING_SLOT
    return table


def window_for(keys: int) -> int:
    """A graph's window. Attention reads only a row's own keys, so a wide one costs just its upload."""
    return max(1 << (keys - 1).bit_length(), _LEAST_WINDOW)


def joined(arrays: Sequence[Array]) -> Array:
    """For one upload. Each starts at a multiple of 16 bytes, since Triton compiles anew for one that does not."""
    flat, start = np.zeros(sum(_even(array.size) for array in arrays), np.int64), 0
    for array in arrays:
        flat[start : start + array.size] = array.ravel()
        start += _even(array.size)
    return flat


def parted(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """The way back from `joined`. They are detached, so that dynamo does not guard on the whole."""
    parts = flat.split([_even(math.prod(shape)) for shape in shapes])
    return [part[: math.prod(shape)].view(shape).detach() for part, shape in zip(parts, shapes, strict=True)]


def _even(count: int) -> int:
    return count + count % 2
