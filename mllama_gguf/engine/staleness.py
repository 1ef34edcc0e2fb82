"""Notices that a model has changed, which makes all of its cached KV stale."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.internals import children, own_parameters, versions
from mllama_gguf.packing.offload import is_hooked

_SAME_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class ModelWatch:
    """It sees replaced modules and weights, changes in place, moves, casts, and peft's switches, modes and scales.

    torch keeps no record of a write through `.data`, by a fused optimizer, or to a model that was loaded in inference
    mode. `was_trained` sees those in weights that need a gradient, and in adapters that were made for training.
    """

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        # Under a hook weights come and go, and their addresses mean nothing. A device map's own hook moves none.
        hooked = filter(is_hooked, modules[1:] if getattr(model, "hf_device_map", None) else modules)
        moving = {weight for module in hooked for weight in module.parameters()}
        decoder = dict.fromkeys([model, *model.decoder_modules()])
        self._decoder = _Snapshot(list(decoder), moving)
        self._rest = _Snapshot([module for module in modules if module not in decoder], moving)
        made = [f".{name}." for name, config in getattr(model, "peft_config", {}).items() if not config.inference_mode]
        self._trainable = {each for path, each in model.named_parameters() if any(name in f"{path}." for name in made)}
        self._checksums = self._read_values()

    def changed(self, only_decoder: bool = False) -> bool:
        return self._decoder.is_stale() or (not only_decoder and self._rest.is_stale())

    def was_trained(self) -> bool:
        """This reads every trainable weight, so it is for the arrival of a request."""
        return self._read_values() != self._checksums

    def _read_values(self) -> list[int]:
        weights = *self._decoder.weights, *self._rest.weights
        trained = [each for each in weights if each.requires_grad or each in self._trainable]
        trained = [each.detach() for each in trained if each.is_floating_point() and not each.is_meta]
        sums = [each.view(_SAME_SIZE[each.itemsize]).sum().to(trained[0].device) for each in trained]
        return torch.stack(sums).tolist() if sums else []


class _Snapshot:
    """Of some modules. It is read between steps, so it walks no tree."""

    def __init__(self, modules: list[Any], moving: set[nn.Parameter]) -> None:
        # accelerate puts a new parameter in the place of an offloaded one after each use.
        tables = [own for own in map(own_parameters, modules) if own]
        held = [own for own in tables if not any(weight is not None and weight.is_meta for weight in own.values())]
        self._views = [each.values() for each in [*map(children, modules), *held] if each]
        self._members = list(itertools.chain.from_iterable(self._views))  # Kept alive, so that no id is used again.
        self.weights = [member for member in self._members if isinstance(member, Tensor)]
        self._versioned = [weight for weight in self.weights if not weight.is_inference()]
        self._resident = [weight for weight in self.weights if weight not in moving]
        self._floats = [own for own in tables if own.get("weight") is not None and own["weight"].is_floating_point()][
            :1
        ]
        self._adapted = [module for module in modules if "lora_A" in children(module)]
        self._dropouts = [module for module in modules if isinstance(module, nn.Dropout)]
        self._state = self._read()

    def is_stale(self) -> bool:
        return self._read() != self._state

    def _read(self) -> list[object]:
        return [
            list(map(id, itertools.chain.from_iterable(self._views))),
            versions(self._versioned),
            list(map(Tensor.data_ptr, self._resident)),
            [own["weight"].dtype for own in self._floats],  # One shows a cast, even of a model that is offloaded.
            [(dict(each.scaling), list(each.active_adapters), each.disable_adapters) for each in self._adapted],
            [each.training for each in self._dropouts],
        ]
