"""Imports torch and diffusers for a command, which is most of its time to start, and no more than it uses."""

import gc
import importlib
import sys
from typing import Any

# diffusers imports these wherever it finds them, for its own models. Adapters import peft themselves.
_NOT_FOR_DIFFUSERS = "transformers", "peft", "kernels"


def import_libraries() -> None:
    """Only for a process that is the command's own, since diffusers then takes those packages to be missing."""
    gc.disable()  # Importing makes a million objects that stay, and the collector would keep scanning them.
    try:
        torch = importlib.import_module("torch")
        unused = [*_NOT_FOR_DIFFUSERS, *["triton"] * (not torch.accelerator.is_available())]
        hidden: dict[str, Any] = dict.fromkeys(name for name in unused if name not in sys.modules)
        sys.modules.update(hidden)  # None there makes a package look absent.
        try:
            importlib.import_module("mllama_gguf.mllama.model")
        finally:
            for name in hidden:
                del sys.modules[name]
    finally:
        gc.freeze()
        gc.enable()
