"""Changes one of diffusers' objects, and leaves its class alone."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch

from mllama_gguf.errors import warn_once
from mllama_gguf.internals import forward_hook_tables
from mllama_gguf.packing.hooks import InstanceMethod

OLDEST_DIFFUSERS, TESTED_DIFFUSERS = "0.43", "0.44"


def incompatible(cause: str) -> RuntimeError:
    return RuntimeError(
        f"make_compilable does not fit diffusers {diffusers.__version__}: {cause}. The model is unchanged. "
        f"Upgrade mllama-gguf, or run: pip install 'diffusers=={TESTED_DIFFUSERS}.*'"
    )


def expect_method(kind: type, name: str, *parameters: str) -> None:
    method = getattr(kind, name, None)
    if method is None or tuple(inspect.signature(method).parameters) != ("self", *parameters):
        raise incompatible(f"{kind.__name__} has no method {name}({', '.join(parameters)})")


def _has_stock_forward(model: Any) -> bool:
    owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    return owner.__module__.startswith("diffusers.")


def expect_forward(model: Any, ours: Callable[..., Any]) -> None:
    if _has_stock_forward(model):
        expect_method(type(model), "forward", *list(inspect.signature(ours).parameters)[1:])


class _Forward(InstanceMethod):
    @property
    def __signature__(self) -> inspect.Signature:
        """diffusers' modular pipelines pass only the keywords that it names."""
        owner: Any = self._owner()
        return inspect.signature(type(owner).forward.__get__(owner))


def replace_forward(model: Any, ours: Callable[..., Any], *, only_compiled: bool = False) -> None:
    """diffusers' own stays in use for gradient checkpointing, and with `only_compiled` outside a graph."""
    current, kept = vars(model).get("forward"), f"{type(model).__name__} keeps its graph breaks, since it has"
    if not _has_stock_forward(model):
        warn_once(f"{kept} a forward of its own.")
    elif current is None:
        model.forward = _Forward(partial(_either_forward, ours, only_compiled), model)
    elif not isinstance(inspect.unwrap(current), _Forward):  # Hooks wrap what they find.
        warn_once(f"{kept} a hook. Call make_compilable before offloading it.")


def replace_plain_forward(model: Any, ours: Callable[..., Any]) -> None:
    """For a `forward` that only saves variants, and so is left out with no warning beside another or a hook."""
    if _has_stock_forward(model) and "forward" not in vars(model):
        replace_forward(model, ours)


def has_plain_call(model: Any) -> bool:
    """Whether a call reaches our `forward` unseen by other code, so that it may have other arguments and results."""
    hooks = [hook for table in forward_hook_tables([model]) for hook in table.values()]
    is_unseen = all(getattr(hook, "__module__", "").startswith("mllama_gguf.") for hook in hooks)
    # A cache such as TeaCache may be laid over the class at any time.
    is_unseen &= getattr(type(model).forward, "__globals__", {}).get("__name__", "").startswith("diffusers.")
    return is_unseen and isinstance(vars(model).get("forward"), _Forward) and not _checkpoints(model)


def _checkpoints(model: Any) -> bool:
    return model.gradient_checkpointing and torch.is_grad_enabled()


def _either_forward(ours: Callable[..., Any], only_compiled: bool, model: Any, *args: Any, **kwargs: Any) -> Any:
    if _checkpoints(model) or (only_compiled and not torch.compiler.is_compiling()):
        return type(model).forward(model, *args, **kwargs)
    return ours(model, *args, **kwargs)
