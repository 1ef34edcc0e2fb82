"""The decoder's kernels for a GPU. Triton is imported only when one is first needed."""

from mllama_gguf.quant.gpu.choice import expanded, linear, most_tokens
from mllama_gguf.quant.gpu.prefill import prefill_attention
from mllama_gguf.quant.gpu.support import LENGTH_STEP, TYPES, is_gpu, warn_if_unavailable, why_unavailable
from mllama_gguf.quant.gpu.trial import works

__all__ = [
    "LENGTH_STEP",
    "TYPES",
    "expanded",
    "is_gpu",
    "linear",
    "most_tokens",
    "prefill_attention",
    "warn_if_unavailable",
    "why_unavailable",
    "works",
]
