"""`model.generate`: transformers' interface, as a client of the engine."""

from mllama_gguf.mllama.generation.config import default_config
from mllama_gguf.mllama.generation.loop import generate

__all__ = ["default_config", "generate"]
