"""Makes the models that diffusers itself loads from GGUF compile whole."""

from mllama_gguf.diffusion.patching import misfit

try:
    from mllama_gguf.diffusion.compilable import make_compilable
except ImportError as error:
    raise misfit(str(error)) from error

__all__ = ["make_compilable"]
