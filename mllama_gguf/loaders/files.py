"""Opens one GGUF file, or all the shards of a split one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders.header import TensorInfo, read_header
from mllama_gguf.loaders.memory_map import Mapped, map_file, open_to_map
from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.sources import Source
from mllama_gguf.loaders.tensors import StoredTensor
from mllama_gguf.quant.formats import FORMATS

MAX_SHARDS = 4096


@dataclass(frozen=True)
class GGUFFile:
    paths: list[Path]  # One for each shard.
    metadata: Metadata
    tensors: dict[str, StoredTensor]


def open_gguf(source: Source, *, disable_mmap: bool) -> GGUFFile:
    """Any shard of a split file stands for the whole."""
    given = _open_one(source.path, disable_mmap)
    keys = given.metadata
    if keys.get("split.count", int, 1) in (0, 1):  # A merged file says 0.
        return given
    count = keys.size("split.count", limit=MAX_SHARDS)
    if len(ways := source.shards()) != count:
        raise keys.error(f"this is one of {count} shards, whose names must run from NAME-00001-of-{count:05}.gguf")

    shards = []
    tensors: dict[str, StoredTensor] = {}
    for number, (name, fetch) in enumerate(ways.items()):
        try:
            shard = given if name == source.path.name else _open_one(fetch().path, disable_mmap)
        except ConnectionError:
            raise
        except FileNotFoundError as error:
            raise keys.error(f"the shard {name} is missing") from error
        place = [shard.metadata.get(f"split.{key}", int) for key in ("no", "count", "tensors.count")]
        if place != [number, count, keys.get("split.tensors.count", int)] or shard.tensors.keys() & tensors.keys():
            raise shard.metadata.error(f"this is not shard {number + 1} of the model in {source.path.name}")
        shards.append(shard)
        tensors |= shard.tensors
    if len(tensors) != (expected := keys.get("split.tensors.count", int)):
        raise keys.error(f"the shards hold {len(tensors)} tensors, not {expected}")
    return GGUFFile([shard.metadata.path for shard in shards], shards[0].metadata, tensors)


def _open_one(path: Path, disable_mmap: bool) -> GGUFFile:
    read: Callable[[TensorInfo], Tensor]
    with open_to_map(path) as file:
        try:
            values, infos = read_header(file)
        except GGUFError as error:
            raise GGUFError(f"{path}: {error}.") from None
        read = functools.partial(_copy, path) if disable_mmap else functools.partial(_view, map_file(file))

    metadata, tensors = Metadata(path, values), {}
    for name, info in infos.items():
        if name.endswith(".num_batches_tracked"):  # A batch norm's counter, which stable-diffusion.cpp keeps.
            continue
        if info.qtype not in FORMATS:
            raise metadata.error(f"{name} has the type {info.qtype.name}, which is not supported for weights")
        tensors[name] = StoredTensor(functools.partial(read, info), info.qtype, info.shape)
    return GGUFFile([path], metadata, tensors)


def _view(data: Mapped, info: TensorInfo) -> Tensor:
    # One storage each: views of a shared one would look aliased to the compiler and to savers.
    return torch.frombuffer(data, dtype=torch.uint8, offset=info.offset, count=info.nbytes)


def _copy(path: Path, info: TensorInfo) -> Tensor:
    data = torch.empty(info.nbytes, dtype=torch.uint8, device="cpu")
    with path.open("rb") as file:
        file.seek(info.offset)
        if file.readinto(data.numpy().data) != info.nbytes:
            raise GGUFError(f"{path}: the file was cut short while it was being read.")
    return data
