"""Matmuls with a packed matrix on a GPU. Triton is imported only when one is first needed."""

from mllama_gguf.quant.gpu.choice import linear
from mllama_gguf.quant.gpu.trial import TYPES, warn_if_unavailable, why_unavailable

__all__ = ["TYPES", "linear", "warn_if_unavailable", "why_unavailable"]
