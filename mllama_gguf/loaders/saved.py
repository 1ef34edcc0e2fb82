"""The GGUF file that `save_pretrained` writes: a model's keys, and its tensors in the canonical form.

Its architecture has a name of our own, since a program that took its tensors for a converter's would answer wrongly.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.sources.names import SAVED
from mllama_gguf.loaders.tensors import StoredTensor
from mllama_gguf.loaders.writer import write_gguf

FORMAT_VERSION = 1
ARCHITECTURE = "mllama-gguf"
VERSION_KEY, _ARCHITECTURE_KEY = "mllama-gguf.format_version", "mllama-gguf.architecture"
ENCODER_KEY = "mllama-gguf.encoder"  # True if the output matrix was left out.
MODEL_KEY = "mllama-gguf.model_version"  # Only if the model came from `load_model`.


def model_keys(keys: Metadata) -> Metadata:
    """A saved file's keys, under the architecture of the model in it."""
    if (version := keys.get(VERSION_KEY, int)) != FORMAT_VERSION:
        raise keys.error(f"it was saved in format {version}, and this release reads {FORMAT_VERSION}. Upgrade it")
    return Metadata(keys.path, keys.values | {"general.architecture": keys.get(_ARCHITECTURE_KEY, str)})


def write(folder: Path, keys: Mapping[str, Any], tensors: Mapping[str, StoredTensor], shard_bytes: int) -> list[Path]:
    """Write one tensor at a time, and return the paths of the shards."""
    own = {"general.architecture": ARCHITECTURE, VERSION_KEY: FORMAT_VERSION}
    keys = own | {_ARCHITECTURE_KEY if key == "general.architecture" else key: value for key, value in keys.items()}
    return write_gguf(folder / f"{SAVED}.gguf", keys, tensors, wide=True, shard_bytes=shard_bytes)
