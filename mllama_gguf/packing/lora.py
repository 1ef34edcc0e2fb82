"""LoRA adapters over a model's packed weights, through peft."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from numbers import Real
from typing import Any

from accelerate.utils import align_module_device
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.adapter import Update
from mllama_gguf.packing.hotswap import make_swappable
from mllama_gguf.packing.offload import device_of, has_weights_away, in_group
from mllama_gguf.quant import QuantEmbedding, QuantLinear
from mllama_gguf.quant.quantizing import as_floats


def layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in list(model.named_modules()) if hasattr(module, "lora_A"))


def names(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", {}))


def _free_name(model: nn.Module) -> str:
    return next(name for number in itertools.count() if (name := f"default_{number}") not in names(model))


def check_scale(scale: object) -> None:
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ValueError(f"An adapter's scale must be a finite number, got {scale!r}.")


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ImportError("Adapters need an extra: pip install peft") from None
    return peft


def is_packed(layer: object) -> bool:
    return isinstance(layer, QuantLinear | QuantEmbedding)


def _adapt_lycoris(wrapper: nn.Module, name: str, layer: Any) -> None:
    """peft lets a configuration name a layer's class for LoRA alone. So these change theirs as they take our layer."""
    if name == "base_layer" and type(wrapper).__module__ in ("peft.tuners.lokr.layer", "peft.tuners.loha.layer"):
        from mllama_gguf.packing.lycoris import FOR_PACKED

        if isinstance(layer.get_base_layer() if hasattr(layer, "base_layer") else layer, QuantLinear):
            wrapper.__class__ = FOR_PACKED[type(wrapper)]


def _on_child_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    _adapt_lycoris(parent, name, child)
    if vars(parent).get("_swaps_loras"):
        make_swappable(child)


@cache
def _install_hook() -> None:
    register_module_module_registration_hook(_on_child_module)


def allow_adapters(model: nn.Module) -> None:
    """peft's LoKr and LoHa then fit a packed layer, and this model's LoRAs share graphs. No other module changes."""
    _install_hook()
    for module in model.modules():
        vars(module)["_swaps_loras"] = True
        make_swappable(module)


def check_can_add(model: nn.Module, name: str | None) -> None:
    import_peft()
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise ValueError(f"adapter_name must be of letters, digits, - and _, got {name!r}.")
    if name is not None and (name in names(model) or hasattr(nn.ModuleDict(), name)):
        raise ValueError(f"The name {name!r} is taken, by another adapter or by torch's modules. Choose another.")
    if (has_weights_away(model) and not getattr(model, "hf_device_map", None)) or any(map(in_group, model.modules())):
        raise ValueError("Cannot add an adapter to an offloaded model. Add it first, or merge it with convert --lora.")


def add(model: Any, updates: Mapping[str, Update], name: str | None, scale: float) -> None:
    """Lay the `updates` over the layers at their paths, beside any adapters that are active. See `check_can_add`."""
    peft, dtype = import_peft(), model.dtype
    name, scales = _free_name(model) if name is None else name, active(model)
    is_disabled = any(layer.disable_adapters for _, layer in layers(model))
    # Anchored, or peft would take any layer whose path ends the same.
    patterns = {f"^{re.escape(path)}": update for path, update in updates.items()}
    config = peft.LoraConfig(
        target_modules="|".join(patterns),
        rank_pattern={pattern: len(update.down) for pattern, update in patterns.items()},
        alpha_pattern={pattern: update.scaling * len(update.down) for pattern, update in patterns.items()},
        inference_mode=True,
    )
    with _training_kept(model):
        others = vars(model).pop("peft_config", {})  # peft warns of a second adapter, which is meant.
        try:
            peft.inject_adapter_in_model(config, model, name, low_cpu_mem_usage=True)
        finally:
            others.update(vars(model).get("peft_config", {}))
            vars(model).update({"peft_config": others} if others else {})
        for path, (up, down, _) in updates.items():
            layer: Any = model.get_submodule(path)
            device = device_of(base := layer.get_base_layer(), base.weight.device)  # An offloaded layer's stays there.
            up, down = (each.to(device, dtype).contiguous() for each in (up, down))
            if name in layer.lora_A:
                layer.lora_A[name].weight, layer.lora_B[name].weight = nn.Parameter(down), nn.Parameter(up)
            else:
                layer.lora_embedding_A[name], layer.lora_embedding_B[name] = nn.Parameter(up.T), nn.Parameter(down.T)
    activate(model, scales | {name: scale})
    set_enabled(model, not is_disabled)  # Or it would act in only those layers that had no adapter before.


@contextmanager
def _training_kept(model: nn.Module) -> Iterator[None]:
    """peft makes the active adapters trainable, and no others. Here what was trainable stays so, and nothing else."""
    trained, modules = {each for each in model.parameters() if each.requires_grad}, set(model.modules())
    try:
        yield
    finally:
        for weight in model.parameters():
            weight.requires_grad_(weight in trained)
        for module in set(model.modules()) - modules:
            module.training = model.training


def differs(copy: StoredTensor, layer: Any) -> bool:
    """Whether a row is further from the layer's than any quantization explains, as when tokens were given new ones."""
    layer = getattr(layer, "base_layer", layer)
    with align_module_device(layer, "cpu") if layer.weight.is_meta else nullcontext():
        weight = layer.weight.data
    if copy.shape[0] != len(weight):
        return True
    for theirs, ours in zip(copy.packed().split(4096), weight.split(4096), strict=True):
        want, got = as_floats(theirs, copy.qtype).float(), ours.cpu()
        got = got.float() if got.is_floating_point() else as_floats(got, layer.qtype).float()
        sizes = want.norm(dim=1)
        if ((got - want).norm(dim=1) > 0.6 * sizes + 0.05 * sizes.mean()).any():
            return True
    return False


def loaded_scales(model: nn.Module) -> dict[str, float]:
    """Of the adapters that `activate` has made active."""
    return vars(model).get("_adapter_scales", {})


def active(model: nn.Module) -> dict[str, float]:
    """With their scales. One that peft itself added has 1."""
    scales = loaded_scales(model)
    return {name: scales.get(name, 1.0) for _, layer in layers(model) for name in layer.active_adapters}


def check_name(model: nn.Module, name: str) -> None:
    if name not in names(model):
        raise ValueError(f"No adapter is named {name!r}. Loaded: {', '.join(names(model)) or 'none'}.")


def activate(model: nn.Module, scales: Mapping[str, float]) -> None:
    """These adapters at these scales, and no others."""
    for name, scale in scales.items():
        check_scale(scale)
        check_name(model, name)
    with _training_kept(model):
        for _, layer in layers(model):
            make_swappable(layer)
            layer.set_adapter(list(scales))
            for name, scale in scales.items():
                layer.set_scale(name, float(scale))
    model.__dict__["_adapter_scales"] = dict(scales)


def set_enabled(model: nn.Module, enabled: bool) -> None:
    """One switch over all adapters. Which are active, and their scales, stay as they are."""
    with _training_kept(model):
        for _, layer in layers(model):
            layer.enable_adapters(enabled)


def remove(model: Any, unwanted: Collection[str]) -> None:
    """The others stay as they are. A layer that is left with no adapter is unwrapped."""
    for name in unwanted:
        check_name(model, name)
    # First, or peft would make another adapter active in the place of the last one.
    activate(model, {name: scale for name, scale in active(model).items() if name not in unwanted})
    for name in set(unwanted):
        del model.peft_config[name]
        for path, layer in layers(model):
            layer.delete_adapter(name)
            if not layer.lora_A and not layer.lora_embedding_A:
                model.set_submodule(path, layer.get_base_layer())
    if not names(model):
        remove_all(model)


def remove_all(model: nn.Module) -> None:
    for path, layer in layers(model):
        model.set_submodule(path, layer.get_base_layer())
    for name in "peft_config", "_adapter_scales":
        model.__dict__.pop(name, None)
