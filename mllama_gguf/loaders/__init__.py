"""From a source to one canonical checkpoint. Every quirk of a file ends here."""

from mllama_gguf.loaders.checkpoint import Checkpoint, StoredTensor, load_checkpoint
from mllama_gguf.loaders.metadata import Metadata

__all__ = ["Checkpoint", "Metadata", "StoredTensor", "load_checkpoint"]
