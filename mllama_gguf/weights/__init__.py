"""A network's weights: loading them, placing them on devices, adapting them and saving them."""

from mllama_gguf.weights.pretrained import MllamaModel

__all__ = ["MllamaModel"]
