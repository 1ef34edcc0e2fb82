"""The kernels for a GPU. Triton is imported only when one is first needed."""

from mllama_gguf.quant.gpu.choice import expanded, linear
from mllama_gguf.quant.gpu.prefill import prefill_attention
from mllama_gguf.quant.gpu.support import (
    LENGTH_STEP,
    TYPES,
    attention_dtype,
    has_kernels,
    is_gpu,
    most_tokens,
    warn_if_unavailable,
    why_unavailable,
)
from mllama_gguf.quant.gpu.trial import has_used_int8

__all__ = [
    "LENGTH_STEP",
    "TYPES",
    "attention_dtype",
    "expanded",
    "has_kernels",
    "has_used_int8",
    "is_gpu",
    "linear",
    "most_tokens",
    "prefill_attention",
    "warn_if_unavailable",
    "why_unavailable",
]
