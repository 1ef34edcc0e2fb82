"""Gives one of another library's modules a `forward` of ours, by a subclass of the same name.

A method that is set on each module would not do for a model's repeated blocks: dynamo would compile each by itself.
"""

import functools
import inspect
from typing import Any, ClassVar

from torch import nn


class Mixin:
    """Its subclass defines `forward`, and reaches the module's own through `super()`."""

    stock: ClassVar[type[nn.Module]]
    serves_compiling: ClassVar[bool] = False  # Otherwise it serves packed weights, and goes with them.

    @classmethod
    def mix_into(cls: Any, module: nn.Module, wanted: bool = True) -> None:
        """Or take it away again."""
        stock: Any = module.stock if isinstance(module, Mixin) else type(module)
        module.__class__ = _mixed(cls, stock) if wanted else stock

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _empty, type(self).__bases__, self.__getstate__()


@functools.cache
def _mixed(mixin: Any, stock: Any) -> Any:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(stock.forward)
    return type(stock.__name__, (mixin, stock), {"forward": forward, "stock": stock, "__module__": stock.__module__})


def _empty(mixin: Any, stock: Any) -> nn.Module:
    return object.__new__(_mixed(mixin, stock))


def remove_mixins(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Mixin) and not module.serves_compiling:
            Mixin.mix_into(module, wanted=False)
