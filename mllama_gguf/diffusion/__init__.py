"""Diffusion models from GGUF: loading them packed, and making those that diffusers itself loads compile whole."""

from mllama_gguf.diffusion.patches import incompatible

try:
    from mllama_gguf.diffusion.compilable import make_compilable
    from mllama_gguf.diffusion.loader import load_transformer
except ImportError as error:
    raise incompatible(str(error)) from error

__all__ = ["load_transformer", "make_compilable"]
