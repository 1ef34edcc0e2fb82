"""Text and images to tensors, and tokens back to text."""

from mllama_gguf.processing.processor import MllamaProcessor
from mllama_gguf.processing.prompt import Prompt

__all__ = ["MllamaProcessor", "Prompt"]
