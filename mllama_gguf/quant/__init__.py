"""GGUF's block formats, and layers that keep their weights in them.

Importing this defines the CPU kernels' operators, which is all that an exported program needs.
"""

from mllama_gguf.quant import attention, decoder, int8, sdpa  # noqa: F401
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import ExtraType
from mllama_gguf.quant.layers import QuantEmbedding, QuantLinear
from mllama_gguf.quant.quantizing import quantize

__all__ = ["ExtraType", "QuantEmbedding", "QuantLinear", "dequantize", "quantize"]
