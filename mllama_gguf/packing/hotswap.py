"""Lets one graph serve every LoRA of the same shapes, at any scale. peft is not imported.

Dynamo guards on the names and the floats that peft's layer reads. So the layer keeps a twin, which has the active
adapters by position and their scales as tensors, and a graph runs peft's own code on that. Every write to the layer or
to its tables makes the twin anew. peft's own tensor scales would not do: `set_scale` turns them back into floats.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.internals import ACTIVE_ADAPTERS, is_lora_layer, wrap_members
from mllama_gguf.packing.mixin import Mixin

_TABLES = "lora_A", "lora_B", "lora_dropout", "lora_embedding_A", "lora_embedding_B"
_WATCHED = *_TABLES, "scaling", "lora_variant", ACTIVE_ADAPTERS


def _watched(kind: type, *writes: str) -> Any:
    """A subclass that tells its `layer` of each write. Reading it is no slower, and a copy of it is plain."""

    def telling(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = getattr(super(type(self), self), name)(*args, **kwargs)
            if isinstance(layer := self.layer(), Swappable):
                layer.renew_twin()
            return result

        return method

    methods = {name: telling(name) for name in ("__setitem__", "__delitem__", "clear", "pop", *writes)}
    return type(kind.__name__, (kind,), methods | {"__reduce_ex__": lambda self, _: (kind, (kind(self),))})


_Dict = _watched(dict, "__ior__", "popitem", "setdefault", "update")
_List = _watched(list, "__iadd__", "__imul__", "append", "extend", "insert", "remove", "reverse", "sort")


class Swappable(Mixin):
    twins: list[Any]  # Empty after a write inside a graph, and with a variant such as DoRA, which reads more by name.
    serves_compiling = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock.forward(self if "adapter_names" in kwargs else as_traced(self), *args, **kwargs)

    def named_modules(self: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Some models walk a layer in each call, for its dtype. In a graph without gradients they see the twin's."""
        twin = self if torch.is_grad_enabled() else as_traced(self)
        return self.stock.named_modules(self, *args, **kwargs) if twin is self else self._walk(twin, *args, **kwargs)

    def _walk(
        self: Any, twin: Any, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        yield prefix, self
        parts = {f"{key}.{at}": part for key in ("lora_A", "lora_B") for at, part in getattr(twin, key).items()}
        for name, part in ({"base_layer": self.base_layer} | parts).items():
            yield from part.named_modules(memo, f"{prefix}.{name}" if prefix else name, remove_duplicate)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._watch(value) if name in _WATCHED else value)
        self.renew_twin()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self.watch()

    def watch(self) -> None:
        vars(self)["twins"] = []
        for name in _WATCHED:
            super().__setattr__(name, self._watch(getattr(self, name)))
        self.renew_twin()

    def _watch(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            wrap_members(value, self._watch)
        elif isinstance(value, dict | list):
            value = _Dict(value) if isinstance(value, dict) else _List(value)
            value.layer = weakref.ref(self)
        return value

    def renew_twin(self: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or any(name in self.lora_variant for name in self.active_adapters):
            self.twins.clear()
            return
        names = {str(at): name for at, name in enumerate(filter(self.scaling.__contains__, self.active_adapters))}
        own: dict[str, Any] = {ACTIVE_ADAPTERS: list(names), "twins": None, "lora_variant": {}}
        own["scaling"] = {at: _as_tensor(self.scaling[name]) for at, name in names.items()}
        for key in _TABLES:
            table = getattr(self, key)
            own[key] = {at: table[name] for at, name in names.items() if name in table}
        vars(twin := object.__new__(self.stock)).update(vars(self) | own)
        vars(self)["twins"] = [twin]


def _as_tensor(scale: float | Tensor) -> Tensor:
    """A CPU's scalar goes with a tensor on any device. It is new each time, since a backward pass may need the last."""
    if isinstance(scale, Tensor):
        return scale
    with torch.inference_mode(False):
        return torch.tensor(scale, dtype=torch.float32, device="cpu")


def make_swappable(layer: Any) -> None:
    """Any module but one of peft's LoRA layers is left alone."""
    if is_lora_layer(layer) and not isinstance(layer, Swappable):
        Swappable.mix_into(layer)
        layer.watch()


def as_traced(layer: Any) -> Any:
    """Its twin, while dynamo traces it. A merged layer may unmerge itself, which takes its adapters' names."""
    is_traced = torch.compiler.is_dynamo_compiling() and isinstance(layer, Swappable)
    return layer.twins[0] if is_traced and layer.twins and not layer.merged_adapters else layer
