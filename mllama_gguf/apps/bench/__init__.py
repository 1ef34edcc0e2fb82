"""What `mllama-gguf bench` measures: `mllama.py` for a language model, and `diffusion.py` for a denoiser."""

from mllama_gguf.apps.bench.mllama import BATCH, LONG_PROMPT, NEW_TOKENS, SHORT_PROMPT, Bench, setting
from mllama_gguf.loaders import FileOptions, SourceLike, in_repository, open_model

__all__ = ["BATCH", "LONG_PROMPT", "NEW_TOKENS", "SHORT_PROMPT", "Bench", "is_language_model", "setting"]


def is_language_model(source: SourceLike) -> bool:
    """By its tensors, since diffusion files name their architecture in many ways, or not at all."""
    return "token_embd.weight" in open_model(in_repository(source, None, None), FileOptions(), adapted=True).tensors
