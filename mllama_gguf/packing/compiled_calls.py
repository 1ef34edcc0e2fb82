"""Keeps the variants of a compiled module few, as the sizes of its inputs vary.

Left alone, dynamo frees one size at a time, and compiles again for each. Here the first sizes get a static graph, and
any others one in which all are dynamic. A size of 1 still gets a variant of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from mllama_gguf import internals
from mllama_gguf.dynamo import room_for_variants
from mllama_gguf.packing.hooks import InstanceMethod

# Dynamo's names for a frame's arguments and all that they hold, but for modules. `dynamic=True` would also make
# symbols of every float, and take two sizes that are equal to be always so.
_ARGUMENTS = r"(?!.*(_modules|_parameters|_buffers|config))L\['\w+'\](\[.*|\._base)?$"


class CompiledCalls:
    """Runs around each call of one compiled module, outside its graph. `call` takes the module first."""

    def __init__(self, dynamic: bool | None = None) -> None:
        self._dynamic = dynamic  # As for `torch.compile`.
        self._first_shapes: dict[tuple[str, ...], list[torch.Size]] = {}

    def __call__(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        modes = tuple(each for each in given if isinstance(each, str))  # As of a cache, each with sizes of its own.
        varies = (shapes := _shapes(given)) != self._first_shapes.setdefault(modes, shapes)
        is_dynamic = varies and self._dynamic is not False and internals.allows_dynamic_shapes()
        with room_for_variants(), _dynamic_arguments() if is_dynamic else nullcontext():
            return call(module, *args, **kwargs)

    @classmethod
    def install(cls, model: Any) -> None:
        """For `torch.compile(model)` and `model.compile()`. An eager call stays as it is."""
        internals.wrap_call_for_compile(model, InstanceMethod(cls(), model))
        for name, method in ("compile", cls._compile), ("__reduce_ex__", cls._reduce):
            vars(model)[name] = InstanceMethod(method, model)

    @classmethod
    def _reduce(cls, model: nn.Module, protocol: Any) -> tuple[Any, ...]:
        """A shallow copy would have the model's own methods, and so run the model in its place."""
        build, args, state, *rest = cast(Any, type(model).__reduce_ex__(model, protocol))
        own = {name: each.unbound() for name, each in state.items() if isinstance(each, InstanceMethod)}
        state = {name: each for name, each in state.items() if name not in (*own, "__call__")}
        return cls._rebuild, (build, args, own), state, *rest

    @classmethod
    def _rebuild(cls, build: Callable[..., Any], args: tuple[Any, ...], own: dict[str, Any]) -> Any:
        model = build(*args)
        vars(model).update({name: bind(model) for name, bind in own.items()})
        cls.install(model)
        return model

    @classmethod
    def _compile(cls, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        type(model).compile(model, *args, **kwargs)
        cls(kwargs.get("dynamic")).wrap(model)

    def wrap(self, module: nn.Module) -> None:
        """After its `compile()`."""
        internals.wrap_compiled_call(module, lambda call: partial(self._enter, module, call))

    def _enter(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # As part of a larger graph.
            return call(*args, **kwargs)
        return self(module, lambda _, *args, **kwargs: call(*args, **kwargs), *args, **kwargs)


@contextmanager
def _dynamic_arguments() -> Iterator[None]:
    config = torch.compiler.config
    config.dynamic_sources += f",{_ARGUMENTS}"
    try:
        yield
    finally:  # In torch 2.11 all threads share it, so what it was before may not hold.
        config.dynamic_sources = config.dynamic_sources.replace(f",{_ARGUMENTS}", "", 1)


def _shapes(values: Iterable[object]) -> list[torch.Size]:
    shapes = []
    for each in values:
        if isinstance(each, Tensor):
            shapes.append(each.shape)
        elif isinstance(each, list | tuple):
            shapes += _shapes(each)
    return shapes
