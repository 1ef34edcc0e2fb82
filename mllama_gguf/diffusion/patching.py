"""Changes one of diffusers' objects, and leaves its class alone."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, Self

import diffusers

TESTED_DIFFUSERS = "0.43"


class InstanceMethod:
    """A method to set on one object. Unlike a bound method it makes no cycle, so `del model` frees the weights."""

    def __init__(self, function: Callable[..., Any], owner: object) -> None:
        self._function, self._owner = function, weakref.ref(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._owner(), *args, **kwargs)

    def __reduce__(self) -> tuple[type[Self], tuple[Callable[..., Any], object]]:
        """In a copy of the owner, it belongs to the copy."""
        return type(self), (self._function, self._owner())


def misfit(cause: str) -> RuntimeError:
    return RuntimeError(
        f"make_compilable does not fit diffusers {diffusers.__version__}: {cause}. The model is unchanged. "
        f"Upgrade mllama-gguf, or run: pip install 'diffusers=={TESTED_DIFFUSERS}.*'"
    )


def expect_method(kind: type, name: str, *parameters: str) -> None:
    method = getattr(kind, name, None)
    if method is None or tuple(inspect.signature(method).parameters) != ("self", *parameters):
        raise misfit(f"{kind.__name__} has no method {name}({', '.join(parameters)})")
