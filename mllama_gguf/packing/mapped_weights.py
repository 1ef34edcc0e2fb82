"""Under model offloading, a packed weight returns to the file's map, and is not copied into ordinary memory."""

import math
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mllama_gguf.loaders.memory_map import MappedFile, mapped_files

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Source(NamedTuple):
    mapped: Tensor
    file: MappedFile
    sums: Tensor

    def equals(self, copy: Tensor) -> bool:
        is_whole = copy.shape == self.mapped.shape and copy.is_contiguous()
        return is_whole and not self.file.has_changed() and torch.equal(_sums(copy), self.sums)


_sources = WeakKeyDictionary[torch.UntypedStorage, _Source]()  # Of each copy that is alive.


def moved(fn: Callable[[Tensor], Tensor], tensor: Tensor, *, will_return: bool) -> Tensor:
    """`fn(tensor)`, for a module's move or cast. Unless it `will_return`, a weight that leaves lets go of the map."""
    if tensor.dtype != torch.uint8 or tensor.ndim != 2:
        return fn(tensor)
    source = _sources.get(tensor.untyped_storage())
    if source and fn(tensor.new_empty(0)).is_cpu and source.equals(tensor):
        tensor = source.mapped
    result = fn(tensor)
    if will_return and tensor.is_cpu and not result.is_meta and result.data_ptr() != tensor.data_ptr():
        file = next((file for file in mapped_files() if tensor.data_ptr() in file.addresses), None)
        if file and result.is_contiguous():
            _sources[result.untyped_storage()] = _Source(tensor.data, file, _sums(result))
    return result


def _sums(packed: Tensor) -> Tensor:
    """Of each column and row, on its own device. torch keeps no record of a write through `.data`."""
    words = packed.view(word := _WORDS[math.gcd(packed.shape[1], 8)])
    return torch.cat([words.sum(0, dtype=word), words.sum(1, dtype=word)])
