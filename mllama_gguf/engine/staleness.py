"""Notices that a model has changed, which makes all of its cached KV stale."""

import itertools

from torch import Tensor, nn

from mllama_gguf.internals import children, own_parameters, versions
from mllama_gguf.weights.offloading import is_hooked


class ModelWatch:
    """It sees replaced modules and weights, changes in place, moves, casts, and peft's switches and scales.

    torch keeps no record of a write through `.data`, or to a model that was loaded in inference mode.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        # Under a hook weights come and go, and their addresses mean nothing. A device map's own hook moves none.
        hooked = filter(is_hooked, modules[1:] if getattr(model, "hf_device_map", None) else modules)
        moving = {weight for module in hooked for weight in module.parameters()}
        # accelerate puts a new parameter in the place of an offloaded one after each use.
        held = [
            own for own in map(own_parameters, modules) if not any(w is not None and w.is_meta for w in own.values())
        ]
        self._views = [each.values() for each in [*map(children, modules), *held] if each]
        self._members = list(itertools.chain.from_iterable(self._views))  # Kept alive, so that no id is used again.
        weights = [member for member in self._members if isinstance(member, Tensor)]
        self._versioned = [weight for weight in weights if not weight.is_inference()]
        self._resident = [weight for weight in weights if weight not in moving]
        self._adapted = [module for module in modules if "lora_A" in children(module)]
        self._norm = model.get_submodule("output_norm")
        self._state = self._read()

    def changed(self) -> bool:
        return self._read() != self._state

    def _read(self) -> list[object]:
        """This runs before every step, so it walks no tree."""
        return [
            list(map(id, itertools.chain.from_iterable(self._views))),
            versions(self._versioned),
            list(map(Tensor.data_ptr, self._resident)),
            self._norm.weight.dtype,
            [(dict(each.scaling), list(each.active_adapters), each.disable_adapters) for each in self._adapted],  # type: ignore[arg-type]
        ]
