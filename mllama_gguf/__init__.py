"""Run GGUF-quantized MLlama (Llama 3.2 Vision) in PyTorch, packed and compiled whole."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from mllama_gguf import saved_names
from mllama_gguf.errors import GGUFError

if TYPE_CHECKING:
    from mllama_gguf import quant
    from mllama_gguf.diffusion import load_pipeline, load_transformer, make_compilable
    from mllama_gguf.export import export_programs
    from mllama_gguf.mllama.convert import convert_checkpoint
    from mllama_gguf.mllama.model import MllamaModel
    from mllama_gguf.pipeline import MllamaPipeline
    from mllama_gguf.transformers import load_model, load_text_encoder

__all__ = [
    "GGUFError",
    "MllamaModel",
    "MllamaPipeline",
    "convert_checkpoint",
    "export_programs",
    "load_model",
    "load_pipeline",
    "load_text_encoder",
    "load_transformer",
    "make_compilable",
    "quant",
]

# Imported on first use, so that the command line can answer --help without torch.
_HOMES = {
    "MllamaModel": "mllama.model",
    "MllamaPipeline": "pipeline",
    "convert_checkpoint": "mllama.convert",
    "export_programs": "export",
    "load_model": "transformers",
    "load_pipeline": "diffusion",
    "load_text_encoder": "transformers",
    "load_transformer": "diffusion",
    "make_compilable": "diffusion",
}


def __getattr__(name: str) -> Any:
    if name == "quant":
        return importlib.import_module(f"{__name__}.quant")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if found := saved_names.find_class(name):
        return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


sys.modules.update({f"{__name__}.{former}": sys.modules[__name__] for former in saved_names.FORMER_MODULES})

if "torch" in sys.modules:  # Then it costs little, and exported programs find their operators.
    importlib.import_module(f"{__name__}.quant")
