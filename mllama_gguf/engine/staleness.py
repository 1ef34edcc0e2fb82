"""Notices that a model has changed, which makes all of its cached KV stale."""

import itertools
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from mllama_gguf.engine.checksums import Checksums
from mllama_gguf.engine.hooks import HookFinder, Hooks, patched_forward
from mllama_gguf.internals import children, own_parameters, versions
from mllama_gguf.packing.mapped_files import check_files, files_of
from mllama_gguf.packing.offload import has_weights_away, in_group, is_hooked

CHANGED = (
    "The model's weights, adapters, hooks, dtype or device changed during this answer, so it cannot go on. Ask again."
)


class ModelWatch:
    """`changed` sees replaced modules and weights, recorded writes, moves, casts, and peft's switches and scales.

    The methods that read the weights' values come after it, unless the decoder is on a GPU. They raise
    `GGUFError` if a mapped file has changed.
    """

    def __init__(self, model: Any, draft: object) -> None:
        self._models = [each for each in (model, draft) if isinstance(each, nn.Module)]
        self._files = [file for each in self._models for file in files_of(each)]
        self._check_files()

        modules = list(model.modules())
        # Under a hook weights come and go, and their addresses mean nothing. A device map's own hook moves none.
        hooked = filter(is_hooked, modules[1:] if getattr(model, "hf_device_map", None) else modules)
        self._moving = {weight for module in hooked for weight in module.parameters()}
        # Groups that are offloaded to the disk leave uninitialised tensors in their place.
        self._unreadable = self._moving if any(map(in_group, modules)) and has_weights_away(model) else set()
        by_name = [module for module in modules if isinstance(module, nn.ModuleDict | nn.ParameterDict)]
        self._adapters = {weight for module in by_name for weight in module.parameters()}  # peft keeps them so.
        self._modules = modules
        self._code = self._read_code()

        decoder = dict.fromkeys([model, *model.decoder_modules()])
        tower = [module for module in modules if module not in decoder]
        self._decoder, self._tower = _Snapshot(list(decoder), self._moving), _Snapshot(tower, self._moving)
        self._decoder_hooks, self._tower_hooks = HookFinder(list(decoder)[1:], [model]), HookFinder(tower, [])
        self._decoder_values = self._checksums(self._decoder)
        self._tower_values: Checksums | None = None
        self._written = False  # It stays set, since a write that is undone may have reached the caches.

    def changed(self, only_decoder: bool = False) -> bool:
        return self._written or self._decoder.is_stale() or (not only_decoder and self._tower.is_stale())

    def is_decoder_allocated(self) -> bool:
        """Whether a CUDA graph may be replayed before `changed` is asked: no weight that it reads has been freed."""
        return self._decoder.is_allocated()

    def was_patched(self) -> bool:
        """Whether a module has another class, or a class or the whole model another `forward`."""
        return self._read_code() != self._code

    def hooks(self, *, with_images: bool) -> Hooks:
        return Hooks(self._decoder_hooks.find(), self._tower_hooks.find() if with_images else ())

    def follow_tower(self) -> None:
        """Before it encodes an image. Until then its weights need not even be read from the disk."""
        self._tower_values = self._tower_values or self._checksums(self._tower)

    def was_written(self, *, with_images: bool) -> bool:
        """This reads every adapter, so it is not for each step."""
        self._check_files()
        parts = self._decoder_values, self._tower_values if with_images else None
        self._written |= any(part.differ() for part in parts if part)
        return self._written

    def seems_written(self) -> bool:
        """From a sample of each norm and adapter of the decoder."""
        self._check_files()
        self._written |= self._decoder_values.samples_differ()
        return self._written

    def _read_code(self) -> list[object]:
        kinds = [type(module) for module in self._modules]
        return [kinds, [kind.forward for kind in dict.fromkeys(kinds)], patched_forward(self._modules[0])]

    def _checksums(self, part: "_Snapshot") -> Checksums:
        weights = [weight for weight in part.weights if weight not in self._unreadable]
        return Checksums(weights, self._adapters, self._moving)

    def _check_files(self) -> None:
        if any(file.has_changed() for file in self._files):
            for model in self._models:
                check_files(model)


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
        self._storages = WeakSet(weight.untyped_storage() for weight in self._resident)
        self._storage_count = len(self._storages)
        floats = [own for own in tables if own.get("weight") is not None and own["weight"].is_floating_point()]
        self._floats = floats[:1]
        self._adapted = [module for module in modules if "lora_A" in children(module)]
        self._dropouts = [module for module in modules if isinstance(module, nn.Dropout)]
        self._state = self._read()

    def is_stale(self) -> bool:
        return self._read() != self._state

    def is_allocated(self) -> bool:
        return len(self._storages) == self._storage_count

    def _read(self) -> list[object]:
        return [
            list(map(id, itertools.chain.from_iterable(self._views))),
            versions(self._versioned),
            list(map(Tensor.data_ptr, self._resident)),
            [own["weight"].dtype for own in self._floats],  # One shows a cast, even of a model that is offloaded.
            [(dict(each.scaling), list(each.active_adapters), each.disable_adapters) for each in self._adapted],
            [each.training for each in self._dropouts],
        ]
