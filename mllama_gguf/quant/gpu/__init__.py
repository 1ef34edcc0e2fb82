"""Products with a packed matrix on a GPU. Triton is imported only when one is first needed."""

from mllama_gguf.quant.gpu.choice import linear
from mllama_gguf.quant.gpu.trial import TYPES, why_unavailable

__all__ = ["TYPES", "linear", "why_unavailable"]
