"""What runs around each call of a compiled diffusion model or block, so that its graphs are few."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.utils import apply_lora_scale
from torch import nn

from mllama_gguf.diffusion.breaks import remover_of
from mllama_gguf.packing.compiled_calls import CompiledCalls

_KEYWORDS = "attention_kwargs"  # The end of the name of the argument that holds a call's LoRA scale.


class ModelCalls(CompiledCalls):
    """A call's LoRA scale is applied outside the graph, of which diffusers' `forward` would make it a constant."""

    def __call__(self, model: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().__call__, model, call)
        if family_call := getattr(remover_of(model), "call_compiled", None):
            run = partial(family_call, model, run)
        name = next((name for name in kwargs if name.endswith(_KEYWORDS)), None)
        if name is None or not _takes_scale(model):
            return run(*args, **kwargs)

        @apply_lora_scale(name)
        def scaled(model: nn.Module, **rest: Any) -> Any:
            if not rest[name]:  # None, and a dict that had only the scale, share the variant of a call with neither.
                del rest[name]
            return run(*args, **rest)

        return scaled(model, **kwargs)


def _takes_scale(model: nn.Module) -> bool:
    """Whether its `forward` applies one, by itself or through `apply_lora_scale`. Some models ignore it."""
    return "scale_lora_layers" in type(model).forward.__code__.co_names


class BlockCalls(CompiledCalls):
    def __call__(self, block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for name, value in kwargs.items():
            if value is None and name.endswith(_KEYWORDS):  # A call that had a LoRA scale gives an empty dict.
                kwargs[name] = {}
            elif name == "cache_write_slice" and isinstance(value, slice):  # Qwen-Image 2.1's would be a constant.
                kwargs[name] = torch.arange(value.start or 0, value.stop, device=kwargs["hidden_states"].device)
        return super().__call__(block, call, *args, **kwargs)
