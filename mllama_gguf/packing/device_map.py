"""Spreads a model over devices, for `device_map`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import get_max_memory
from torch import nn

from mllama_gguf.packing.devices import check_device, usable_gpus
from mllama_gguf.packing.memory import LEAST_RESERVED_TOKENS, MOST_RESERVED_TOKENS, reserve_for
from mllama_gguf.packing.offload import drop_hook_remains

Place = str | int  # A CUDA GPU's number, "cpu", "disk", or the name of another device.

STRATEGIES = ("auto", "balanced", "sequential")
TOWER = ("mm", "v")  # The parts that run once for each image.
_HOST = ("cpu", "disk")


@dataclass(frozen=True)
class Placement:
    wanted: str | Mapping[str, Place]  # A strategy, or the places of modules.
    budgets: Mapping[Place, int]  # For a strategy: bytes of weights, with the devices in the order that they fill.
    measured: bool = False  # Whether those are all that is free, of which some must be left so.

    @classmethod
    def parse(cls, device_map: object, max_memory: Mapping[Place, int | str] | None) -> Self | None:
        if not isinstance(max_memory, Mapping | None):
            raise ValueError(f"max_memory is a dict, such as {{0: '6GB', 'cpu': '30GB'}}, got {max_memory!r}.")
        if max_memory is not None:
            if not isinstance(device_map, str | None) or device_map not in (*STRATEGIES, None):
                raise ValueError(f"max_memory needs a device_map of {' or '.join(map(repr, STRATEGIES))}, or none.")
            for place in max_memory:
                if isinstance(place, int):
                    check_device(torch.device("cuda", place))
            budgets = get_max_memory(dict(max_memory))
            return cls(device_map or "auto", {at: size for at, size in budgets.items() if at != "disk"})
        if isinstance(device_map, str) and device_map in STRATEGIES:
            return cls.of_free_memory(device_map)
        if device_map is None:
            return None
        named = device_map if isinstance(device_map, Mapping) else {"": device_map}
        return cls({name: _place(device) for name, device in named.items()}, {})

    @classmethod
    def of_free_memory(cls, strategy: str) -> Self:
        """Without a GPU it is the CPU alone: "disk" would be the same map of the file, behind hooks."""
        return cls(strategy, _free_memory(), measured=True) if usable_gpus() else cls({"": "cpu"}, {})

    @property
    def main_device(self) -> torch.device:
        """The one that decides the default dtype."""
        places = self.budgets if isinstance(self.wanted, str) else self.wanted.values()
        place = next((place for place in places if place not in _HOST), "cpu")
        return torch.device("cuda", place) if isinstance(place, int) else torch.device(place)

    def plan(self, model: Any, dtype: torch.dtype, max_length: int) -> dict[str, Place]:
        """A place for each part. No part is split, since each adds up tensors from several of its modules."""
        parts = _parts(model)
        if isinstance(self.wanted, str):
            evenly = self.wanted != "sequential"
            if not self.measured:
                return _fill(parts, self.budgets, evenly=evenly)
            free = _free_memory()  # Again, since a draft model may have been loaded meanwhile.
            roomy, tight = (
                _fill(parts, {at: size - reserve for at, size in free.items()}, evenly=evenly)
                for tokens in (MOST_RESERVED_TOKENS, LEAST_RESERVED_TOKENS)
                for reserve in [reserve_for(model, dtype, min(tokens, max_length))]
            )
            # The cache's room gives way to the decoder, but not to the tower.
            fits = set(offloaded_parts(roomy)) <= set(TOWER)
            return roomy if fits else tight | {part: roomy[part] for part in TOWER if part in parts}
        if stray := [name for name in self.wanted if name not in ("", "blk", "v", "mm", "output", *parts)]:
            raise ValueError(
                f"device_map names {stray[0]!r}. It can place '' (the rest), 'blk', and: {_listing(parts)}."
            )
        plan = {}
        for part in parts:
            if (name := next((n for n in (part, part.partition(".")[0], "") if n in self.wanted), None)) is None:
                raise ValueError(f"device_map gives no device to {part!r}. The key '' stands for all that are left.")
            plan[part] = self.wanted[name]
        if model.text_config.tied_output and plan.get("output", plan["token_embd"]) != plan["token_embd"]:
            raise ValueError("token_embd and output share one matrix, so device_map must keep them together.")
        return plan


def dispatch(model: nn.Module, plan: dict[str, Place]) -> None:
    """What is offloaded stays on the file's map, so "disk" writes nothing."""
    if len(places := set(plan.values())) == 1 and "disk" not in places:
        plan = {"": next(iter(places))}  # Then diffusers still lets it be moved.
    main = next((place for place in plan.values() if place not in _HOST), "cpu")
    away = tuple(f"{part}." for part, place in plan.items() if place in _HOST and place != main)
    offloaded = {name: tensor for name, tensor in model.state_dict().items() if name.startswith(away)}
    # The cache is written in place, so no hook may hand a layer a copy of it.
    options: dict[str, Any] = {"state_dict": offloaded, "offload_index": {}, "skip_keys": ["batch"]}
    log = logging.getLogger("accelerate.big_modeling")
    log.addFilter(_is_news)
    try:
        dispatch_model(model, plan, main, **options, force_hooks="disk" in places)  # Implied from accelerate 1.15.
    finally:
        log.removeFilter(_is_news)
    if away and places <= {main, *_HOST}:  # Nothing moves between GPUs, and hooks would rule out fusing and graphs.
        for part in (part for part, place in plan.items() if place == main):
            drop_hook_remains(remove_hook_from_module(model.get_submodule(part), recurse=True))


def _is_news(record: logging.LogRecord) -> bool:
    """accelerate's warning of offloaded weights reads like a fault."""
    return "are on the meta device" not in record.getMessage()


def offloaded_parts(plan: Mapping[str, Place]) -> list[str]:
    return [part for part, place in plan.items() if place in _HOST]


def _free_memory() -> dict[Place, int]:
    """Of the devices that have fast kernels. accelerate lists every GPU."""
    gpus, free = usable_gpus(), get_max_memory()
    return {place: size for place, size in free.items() if place == "cpu" or place in gpus}


def _place(device: Any) -> Place:
    if device == "disk":
        return device
    try:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device_map takes one of {STRATEGIES}, a device, or a dict of devices and 'disk', got {device!r}."
        ) from None
    check_device(device)
    return (device.index or 0) if device.type == "cuda" else "cpu" if device.type == "cpu" else str(device)


def _parts(model: Any) -> dict[str, int]:
    """The bytes of each, with those that every token reads first. The vision tower runs once for each image."""
    names = ["token_embd", "output", "output_norm", *(f"blk.{index}" for index in range(len(model.blk))), "mm", "v"]
    modules, seen, parts = dict(model.named_modules()), set[nn.Parameter](), {}
    for name in filter(modules.__contains__, names):
        own = set(modules[name].parameters()) - seen
        parts[name] = sum(parameter.nbytes for parameter in own)
        seen |= own
    return parts


def _fill(parts: dict[str, int], budgets: Mapping[Place, int], *, evenly: bool) -> dict[str, Place]:
    """accelerate's own would go in the order of the modules, and keep the whole tower's size free on the first GPU."""
    room = dict(budgets)
    gpus = {place: size for place, size in budgets.items() if place not in _HOST and size > 0}
    if evenly:  # Each GPU takes its share, and one part more so that nothing is left over.
        share = sum(parts.values()) / max(sum(gpus.values()), 1)
        room |= {place: min(size, int(size * share) + max(parts.values())) for place, size in gpus.items()}
    places, plan = list(room), dict[str, Place]()
    for part, size in parts.items():
        while places and size > max(room[places[0]], 0):
            places.pop(0)
        plan[part] = places[0] if places else "disk"
        if places:
            room[places[0]] -= size
    return plan


def _listing(parts: dict[str, int]) -> str:
    return ", ".join(dict.fromkeys("blk.N" if part.startswith("blk.") else part for part in parts))
