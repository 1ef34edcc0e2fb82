"""GGUF's block formats, and layers that keep their weights in them."""

from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.layers import QuantEmbedding, QuantLinear

__all__ = ["QuantEmbedding", "QuantLinear", "dequantize"]
