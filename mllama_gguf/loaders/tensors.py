"""A tensor as a file holds it. Its bytes are not touched until they are asked for."""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.errors import GGUFError
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import BLOCK_SIZES, QuantType


def empty_bytes(count: int) -> Tensor:
    """NumPy asks for huge pages, which fill several times sooner than torch's small ones."""
    return torch.from_numpy(np.empty(count, np.uint8))


def mapped_bytes(path: Path, offset: int, count: int) -> Tensor:
    """A map of its own, so that what is read once does not stay resident. The system reads ahead as it is used."""
    if not count:
        return empty_bytes(0)
    with path.open("rb") as file:
        if file.seek(0, os.SEEK_END) < offset + count:
            raise GGUFError(f"{path}: the file was cut short while it was being read.")
        before = offset % mmap.ALLOCATIONGRANULARITY
        data = mmap.mmap(file.fileno(), before + count, access=mmap.ACCESS_COPY, offset=offset - before)
    if sys.platform != "win32":
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has the second.
            data.madvise(mmap.MADV_SEQUENTIAL)
            data.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(data, dtype=torch.uint8, offset=before)
    return tensor.clone() if offset % 4 else tensor


@dataclass(frozen=True)
class StoredTensor:
    read: Callable[[], Tensor]  # Gives uint8, flat.
    qtype: QuantType
    shape: tuple[int, ...]

    @classmethod
    def computed(cls, values: Callable[[], Tensor], shape: tuple[int, ...]) -> "StoredTensor":
        return cls(lambda: values().flatten().view(torch.uint8), GGMLQuantizationType.F32, shape)

    @property
    def nbytes(self) -> int:
        weights, size = BLOCK_SIZES[self.qtype]
        return math.prod(self.shape) // weights * size

    @property
    def has_whole_rows(self) -> bool:
        """Whether each row begins a block, as in any shape that a file itself gives."""
        return self.shape[-1] % BLOCK_SIZES[self.qtype][0] == 0

    def map(self, change: Callable[[Tensor], Tensor]) -> "StoredTensor":
        return self.computed(lambda: change(self.floats()), self.shape)

    def packed(self) -> Tensor:
        """uint8 `[rows, bytes per row]`."""
        return self.read().view(self.shape[0], -1)

    def floats(self) -> Tensor:
        """The values in float32. A tensor stored that way is copied only if the file misaligns it."""
        data = self.read()
        if self.qtype != GGMLQuantizationType.F32:
            return dequantize(data, self.qtype).view(self.shape)
        return (data.clone() if data.data_ptr() % 4 else data).view(torch.float32).view(self.shape)
