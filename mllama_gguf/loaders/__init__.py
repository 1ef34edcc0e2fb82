"""Finds, reads and writes GGUF files and adapters. It knows no architecture."""

from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.model_file import FileOptions, ModelFile, open_model
from mllama_gguf.loaders.sources import HubOptions, SourceLike, in_repository, one_snapshot, single_file
from mllama_gguf.loaders.tensors import StoredTensor

__all__ = [
    "FileOptions",
    "HubOptions",
    "Metadata",
    "ModelFile",
    "SourceLike",
    "StoredTensor",
    "in_repository",
    "one_snapshot",
    "open_model",
    "single_file",
]
