"""Text and images to tensors, and tokens back to text."""

from mllama_gguf.processing.processor import MllamaProcessor, prompter_of
from mllama_gguf.processing.prompt import Prompt
from mllama_gguf.processing.prompter import Prompter

__all__ = ["MllamaProcessor", "Prompt", "Prompter", "prompter_of"]
