"""Diffusion models from GGUF: loading them packed, and making those that diffusers itself loads compile whole."""

from mllama_gguf.diffusion.patching import misfit

try:
    from mllama_gguf.diffusion.compilable import make_compilable
    from mllama_gguf.diffusion.loading import load_transformer
except ImportError as error:
    raise misfit(str(error)) from error

__all__ = ["load_transformer", "make_compilable"]
