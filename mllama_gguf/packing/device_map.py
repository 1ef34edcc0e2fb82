"""Spreads a model over devices, for `device_map`."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import get_balanced_memory, get_max_memory, set_module_tensor_to_device
from torch import nn

from mllama_gguf.errors import warn_once
from mllama_gguf.packing.devices import check_device, usable_gpus
from mllama_gguf.packing.memory import (
    LEAST_RESERVED_TOKENS,
    MOST_RESERVED_TOKENS,
    free_bytes,
    reserved_bytes,
    working_bytes,
)
from mllama_gguf.packing.offload import drop_hook_remains, keep_cache_while_fetching

Place = str | int  # A CUDA GPU's number, "cpu", "disk", or the name of another device.

STRATEGIES = ("auto", "balanced", "sequential")
_HOST = ("cpu", "disk")
_CACHES = ["batch", "cache", "past_key_values"]  # The keywords for one: ours, and transformers'.


@dataclass(frozen=True)
class Partition:
    """How a decoder may be spread over devices, and the room that it needs beside its weights."""

    parts: Sequence[str]  # Paths of modules that are never split, in the order that they get a place, if present.
    tower: Sequence[str]  # Those of them that run once for each image, and not for each token.
    token_bytes: int  # Of one token in the KV cache.
    image_bytes: int  # Of the largest image in its cache.
    dtype: torch.dtype
    max_length: int

    def reserve(self, tokens: int) -> int:
        """The bytes for so many `tokens`, one image, and the work of a step."""
        caches = min(tokens, self.max_length) * self.token_bytes + self.image_bytes
        return caches + working_bytes(self.dtype)

    def sizes(self, model: nn.Module, *, rounded: bool = False) -> dict[str, int]:
        """The bytes of each part that the model has, perhaps `rounded` as on a GPU. A tied weight counts once."""
        modules, seen, sizes = dict(model.named_modules()), set[nn.Parameter](), {}
        for name in filter(modules.__contains__, self.parts):
            own = set(modules[name].parameters()) - seen
            sizes[name] = sum(reserved_bytes(each.nbytes) if rounded else each.nbytes for each in own)
            seen |= own
        return sizes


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

    def plan(self, model: nn.Module, partition: Partition) -> dict[str, Place]:
        """A place for each part."""
        sizes = partition.sizes(model, rounded=self.measured)
        if not isinstance(self.wanted, str):
            return _as_named(model, list(sizes), partition, self.wanted)
        evenly = self.wanted != "sequential"
        if not self.measured:
            return _fill(sizes, self.budgets, evenly=evenly)
        free = _free_memory()  # Again, since a draft model may have been loaded meanwhile.
        roomy, tight = (
            _fill(sizes, {at: size - partition.reserve(tokens) for at, size in free.items()}, evenly=evenly)
            for tokens in (MOST_RESERVED_TOKENS, LEAST_RESERVED_TOKENS)
        )
        # The cache's room gives way to the decoder, but not to the tower.
        fits = set(offloaded_parts(roomy)) <= set(partition.tower)
        return roomy if fits else tight | {part: roomy[part] for part in partition.tower if part in sizes}

    def plan_blocks(self, model: nn.Module, blocks: Collection[str]) -> dict[str, Place]:
        """As transformers does, for a model that has no `Partition`. `blocks` are classes that are never split."""
        wanted = self.wanted
        if isinstance(wanted, str):
            budgets, unsplit = dict(self.budgets), {"no_split_module_classes": list(blocks)}
            if wanted != "sequential" and self.main_device.type != "cpu":
                budgets = get_balanced_memory(model, budgets, **unsplit)
            wanted = infer_auto_device_map(model, budgets, **unsplit)
        paths = {path for path, _ in [*model.named_modules(), *model.named_buffers()]} | model.state_dict().keys()
        if stray := [name for name in wanted if name not in paths]:
            raise ValueError(f"device_map names {stray[0]!r}, which this {type(model).__name__} does not have.")
        # A tower reads the device of its first convolution's weight, which offloading would make "meta".
        convolutions = [path for path, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Conv3d)]
        away = [path for path in convolutions if _nearest(wanted, path) in _HOST]
        return dict(_disjoint(model, {**wanted, **dict.fromkeys(away, _main_place(wanted))}))


def _main_place(plan: Mapping[str, Place]) -> Place:
    return next((place for place in plan.values() if place not in _HOST), "cpu")


def _nearest(wanted: Mapping[str, Place], path: str) -> Place:
    """The place of `path`, or else of the smallest module that holds it."""
    if not (holders := [name for name in wanted if not name or f"{path}.".startswith(f"{name}.")]):
        raise ValueError(f"device_map gives no device to {path!r}. The key '' stands for all that are left.")
    return wanted[max(holders, key=len)]


def _disjoint(module: nn.Module, wanted: Mapping[str, Place], prefix: str = "") -> Iterator[tuple[str, Place]]:
    """The same map, with no entry inside another."""
    for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        place = _nearest(wanted, prefix + name)
        yield prefix + name, _main_place(wanted) if place in _HOST else place  # Only whole modules are offloaded.
    for name, child in module.named_children():
        if any(other.startswith(f"{prefix}{name}.") for other in wanted):
            yield from _disjoint(child, wanted, f"{prefix}{name}.")
        elif child.state_dict() or "" in wanted or prefix + name in wanted:
            yield prefix + name, _nearest(wanted, prefix + name)
        else:  # Such as a rotary embedding, which has no weight.
            yield prefix + name, _main_place(wanted)


def plan_if_too_large(model: nn.Module, partition: Partition, device: torch.device) -> dict[str, Place] | None:
    """For a model that does not fit the default GPU, the plan of `device_map="auto"`, with a warning."""
    sizes, free = partition.sizes(model, rounded=True), free_bytes(device)
    weights, reserve = sum(sizes.values()), partition.reserve(MOST_RESERVED_TOKENS)
    if weights + reserve <= free:
        return None
    plan = Placement.of_free_memory("auto").plan(model, partition)
    away = offloaded_parts(plan)
    message = (
        f"{device} has {free / 1e9:.1f} GB free, too little for {weights / 1e9:.1f} GB of weights and "
        f"{reserve / 1e9:.1f} GB to run them, so mllama_gguf places them as device_map='auto' does."
    )
    if copied := sum(sizes[part] for part in away if part not in partition.tower):
        message += f" It copies {copied / 1e9:.1f} GB to the GPU for every token, which is slow."
        message += " A smaller quantization may avoid that."
    elif away:
        message += " The vision tower is copied to the GPU for each image, and the decoder stays there."
    if len({plan[part] for part in plan if part not in away}) == 1:
        left = free - weights + sum(sizes[part] for part in away) - partition.reserve(0)
        if (room := left // partition.token_bytes) < min(partition.max_length, MOST_RESERVED_TOKENS):
            message += f" That leaves room for about {room:,} tokens. For more, offload more with max_memory."
    warn_once(message)
    return plan


def _as_named(
    model: nn.Module, parts: list[str], partition: Partition, wanted: Mapping[str, Place]
) -> dict[str, Place]:
    """The caller's own map, in which a list of layers stands for each of them, and "" for all that are left."""
    lists = dict.fromkeys(part.rpartition(".")[0] for part in parts if "." in part)
    if stray := [name for name in wanted if name not in ("", *lists, *partition.parts)]:
        listing = ", ".join(dict.fromkeys(re.sub(r"\d+$", "N", part) for part in (*lists, *parts)))
        raise ValueError(f"device_map names {stray[0]!r}. It can place '' (the rest), and: {listing}.")
    plan, owners = dict[str, Place](), dict[nn.Parameter, str]()
    for part in parts:
        if (name := next((each for each in (part, part.rpartition(".")[0], "") if each in wanted), None)) is None:
            raise ValueError(f"device_map gives no device to {part!r}. The key '' stands for all that are left.")
        plan[part] = wanted[name]
        for weight in model.get_submodule(part).parameters():
            if plan[owner := owners.setdefault(weight, part)] != plan[part]:
                raise ValueError(f"{owner} and {part} share one matrix, so device_map must keep them together.")
    return plan


def dispatch(model: nn.Module, plan: dict[str, Place]) -> None:
    """What is offloaded stays on the file's map, so "disk" writes nothing."""
    if len(places := set(plan.values())) == 1 and "disk" not in places:
        plan = {"": next(iter(places))}  # Then diffusers still lets it be moved.
    main, modules = _main_place(plan), dict(model.named_modules())
    for name in plan.keys() - modules.keys():  # accelerate moves only modules.
        set_module_tensor_to_device(model, name, plan[name])
    away = tuple(f"{part}." for part, place in plan.items() if place in _HOST and place != main)
    offloaded = {name: tensor for name, tensor in model.state_dict().items() if name.startswith(away)}
    # The cache is written in place, so no hook may hand a layer a copy of it.
    options: dict[str, Any] = {"state_dict": offloaded, "offload_index": {}, "skip_keys": _CACHES}
    log = logging.getLogger("accelerate.big_modeling")
    log.addFilter(_is_news)
    try:
        dispatch_model(model, plan, main, **options, force_hooks="disk" in places)  # Implied from accelerate 1.15.
    finally:
        log.removeFilter(_is_news)
    keep_cache_while_fetching(model)
    if away and places <= {main, *_HOST}:  # Nothing moves between GPUs, and hooks would rule out fusing and graphs.
        for part in (part for part, place in plan.items() if place == main and part in modules):
            drop_hook_remains(remove_hook_from_module(modules[part], recurse=True))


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
