"""The graph breaks of diffusers' own code, with a module for each model that has any.

A module's `check(model)` raises unless the installed diffusers fits it, and `remove_breaks(model)` changes that one
instance. It is imported only for its model, which an older or newer diffusers may lack. If it has a
`call_compiled(model, call, *args, **kwargs)`, that runs around each call of the compiled model, outside the graph.
"""

import importlib
from types import ModuleType

from torch import nn

from mllama_gguf.diffusion.patches import incompatible

_MODULES = {
    "ChromaTransformer2DModel": "chroma",
    "HiDreamImageTransformer2DModel": "hidream",
    "Ideogram46Transformer2DModel": "ideogram",
    "Lumina2Transformer2DModel": "lumina",
    "MochiTransformer3DModel": "mochi",
    "QwenImage21Transformer2DModel": "qwen_image",
    "QwenImageTransformer2DModel": "qwen_image_1",
    "WanAnimate2Transformer3DModel": "wan_animate",
    "ZImageTransformer2DModel": "z_image",
}


def remover_of(model: nn.Module) -> ModuleType | None:
    """The module for this model, if it needs one."""
    name = next((_MODULES[kind.__name__] for kind in type(model).__mro__ if kind.__name__ in _MODULES), None)
    try:
        return None if name is None else importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        raise incompatible(str(error)) from error


def checked_remover(model: nn.Module) -> ModuleType | None:
    if remover := remover_of(model):
        remover.check(model)
    return remover
