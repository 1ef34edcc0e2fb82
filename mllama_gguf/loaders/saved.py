"""The GGUF file that `save_pretrained` writes: a model's keys, and its tensors in the canonical form.

Its architecture has a name of our own, since a program that took its gates for Ollama's would answer wrongly.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import GGUFValueType, GGUFWriter

from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.sources.names import SAVED
from mllama_gguf.loaders.tensors import StoredTensor

FORMAT_VERSION = 1
ARCHITECTURE = "mllama-gguf"
VERSION_KEY, _ARCHITECTURE_KEY = "mllama-gguf.format_version", "mllama-gguf.architecture"
ENCODER_KEY = "mllama-gguf.encoder"  # True if the output matrix was left out.
_WIDEST = {int: GGUFValueType.INT64, float: GGUFValueType.FLOAT64}


def unwrapped(file: GGUFFile) -> GGUFFile:
    """A saved file, under the architecture of the model in it."""
    keys = file.metadata
    if (version := keys.get(VERSION_KEY, int)) != FORMAT_VERSION:
        raise keys.error(f"it was saved in format {version}, and this release reads {FORMAT_VERSION}. Upgrade it")
    architecture = {"general.architecture": keys.get(_ARCHITECTURE_KEY, str)}
    return replace(file, metadata=Metadata(keys.path, keys.values | architecture))


def write(folder: Path, keys: Mapping[str, Any], tensors: Mapping[str, StoredTensor], shard_bytes: int) -> list[Path]:
    """Write one tensor at a time, and return the paths of the shards."""
    split = sum(tensor.nbytes for tensor in tensors.values()) > shard_bytes  # Or the writer would warn.
    writer = GGUFWriter(None, ARCHITECTURE, split_max_size=shard_bytes if split else 0)
    writer.add_uint32(VERSION_KEY, FORMAT_VERSION)
    for key, value in keys.items():
        if value != []:  # The writer has no type to give it.
            kind = _WIDEST.get(type(value)) or GGUFValueType.get_type(value)
            writer.add_key_value(_ARCHITECTURE_KEY if key == "general.architecture" else key, value, kind)
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, None, tensor.nbytes, tensor.qtype)  # type: ignore[arg-type]
    path = folder / f"{SAVED}.gguf"
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():
            writer.write_tensor_data(tensor.read().numpy())
        for file in writer.fout or []:
            file.flush()
            os.fsync(file.fileno())
    finally:
        writer.close()
    return writer.format_shard_names(path)
