"""Notices that a model has changed, which makes all of its cached KV stale."""

import itertools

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
        self._dropouts = [module for module in modules if isinstance(module, nn.Dropout)]
        self._norm = model.get_submodule("output_norm")
        self._weights = weights
        made = [f".{name}." for name, config in getattr(model, "peft_config", {}).items() if not config.inference_mode]
        self._trainable = {each for path, each in model.named_parameters() if any(name in f"{path}." for name in made)}
        self._state, self._checksums = self._read(), self._read_values()

    def changed(self) -> bool:
        return self._read() != self._state

    def was_trained(self) -> bool:
        """This reads every trainable weight, so it is for the start of a call."""
        return self._read_values() != self._checksums

    def _read_values(self) -> list[int]:
        trained = [each for each in self._weights if each.requires_grad or each in self._trainable]
        trained = [each.detach() for each in trained if each.is_floating_point() and not each.is_meta]
        sums = [each.view(_SAME_SIZE[each.itemsize]).sum().to(trained[0].device) for each in trained]
        return torch.stack(sums).tolist() if sums else []

    def _read(self) -> list[object]:
        """This runs before every step, so it walks no tree."""
        return [
            list(map(id, itertools.chain.from_iterable(self._views))),
            versions(self._versioned),
            list(map(Tensor.data_ptr, self._resident)),
            self._norm.weight.dtype,
            [(dict(each.scaling), list(each.active_adapters), each.disable_adapters) for each in self._adapted],  # type: ignore[arg-type]
            [each.training for each in self._dropouts],
        ]
