"""Writes a GGUF file, with one tensor in memory at a time."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFValueType, GGUFWriter

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders.tensors import StoredTensor

_WIDEST = {int: GGUFValueType.INT64, float: GGUFValueType.FLOAT64}


def write_gguf(
    path: Path, keys: Mapping[str, Any], tensors: Mapping[str, StoredTensor], *, wide: bool, shard_bytes: int = 0
) -> list[Path]:
    """Returns the paths of the shards. Numbers in `keys` get 64 bits if `wide`, or else the 32 that others expect."""
    split = sum(tensor.nbytes for tensor in tensors.values()) > shard_bytes  # Or the writer would warn.
    writer = GGUFWriter(None, keys["general.architecture"], split_max_size=shard_bytes if split else 0)
    for key, value in keys.items():
        if isinstance(value, list) and value and isinstance(value[0], list):
            warn_of_loss(f"The key {key:.200} holds arrays within arrays, which llama.cpp cannot read. It is left out.")
        elif key != "general.architecture" and value != []:  # The writer has no type to give an empty list.
            writer.add_key_value(key, value, _kind(value, wide=wide))
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, None, tensor.nbytes, tensor.qtype)  # type: ignore[arg-type]
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():
            writer.write_tensor_data(_Bytes(tensor.read().numpy().data))  # type: ignore[arg-type]
        for file in writer.fout or []:
            file.flush()
            os.fsync(file.fileno())
    finally:
        writer.close()
    return writer.format_shard_names(path)


class _Bytes:
    """What the writer uses of an array. NumPy's own `tofile` does not say why a write failed, as on a full disk."""

    def __init__(self, data: memoryview) -> None:
        self._data, self.nbytes = data, data.nbytes

    def tofile(self, file: Any) -> None:
        file.write(self._data)


def _kind(value: object, *, wide: bool) -> GGUFValueType:
    if type(value) is int and not wide:
        return GGUFValueType.UINT32 if 0 <= value < 1 << 32 else GGUFValueType.INT64
    return (wide and _WIDEST.get(type(value))) or GGUFValueType.get_type(value)
