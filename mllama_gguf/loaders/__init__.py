"""From a source to one canonical checkpoint. Every quirk of a file ends here."""

from mllama_gguf.loaders.checkpoint import Checkpoint, FileOptions, load_checkpoint
from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.sources import HubOptions, SourceLike, in_repository, one_snapshot
from mllama_gguf.loaders.tensors import StoredTensor

__all__ = [
    "Checkpoint",
    "FileOptions",
    "HubOptions",
    "Metadata",
    "SourceLike",
    "StoredTensor",
    "in_repository",
    "load_checkpoint",
    "one_snapshot",
]
