"""LoRA adapters over packed weights, through peft."""

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import nn

from mllama_gguf.errors import warn_once
from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.adapter import Adapter, Update
from mllama_gguf.loaders.projector import is_vision
from mllama_gguf.mllama.hf_layers import interleaved_head
from mllama_gguf.mllama.layout import interleaved
from mllama_gguf.mllama.model import MllamaModel
from mllama_gguf.mllama.names import file_name, hf_name
from mllama_gguf.mllama.peft_names import loaded_scales
from mllama_gguf.packing.hooks import in_group
from mllama_gguf.packing.offload import device_of, has_weights_away
from mllama_gguf.packing.save import origin_of
from mllama_gguf.quant.quantizing import as_floats


def _parameters(model: MllamaModel) -> dict[str, tuple[str, torch.Size]]:
    """By each tensor's name in a file: the path of its module and its shape, as they are before packing."""
    with torch.device("meta"):
        named = MllamaModel(model.config.text, model.config.vision).named_parameters(remove_duplicate=False)
    return {file_name(name): (name.rpartition(".")[0], parameter.shape) for name, parameter in named}


def fitted(adapter: Adapter, model: MllamaModel, keys: Mapping[str, Any]) -> dict[str, Update]:
    """The adapter's updates, with their rows in the model's order. `keys` record that order."""
    if adapter.architecture not in (None, model.config.model_type):
        raise adapter.mismatch(f"its architecture is {adapter.architecture!r:.80}, not {model.config.model_type!r}")
    parameters, updates = _parameters(model), {}
    shapes: dict[str, tuple[int, ...]]
    shapes = {name: (len(up), down.shape[1]) for name, (up, down, _) in adapter.updates.items()}
    shapes |= {name: tensor.shape for name, tensor in (adapter.copies | adapter.whole).items()}
    for name, shape in shapes.items():
        if is_vision(name) and model.v is None and model.text_config.cross_layers:
            warn_once(f"The model has no vision tower, so that part of {adapter.label} is left out.")
        elif name not in parameters:
            raise adapter.mismatch(f"this one has no {hf_name(name)}")
        elif (shape[0], math.prod(shape[1:])) != ((own := parameters[name][1])[0], math.prod(own[1:])):
            raise adapter.mismatch(f"its {hf_name(name)} has the shape {tuple(shape)}, and this one's {tuple(own)}")
        elif update := adapter.updates.get(name):
            size = 0 if name in adapter.in_file_order else interleaved_head(name, model, keys)
            updates[name] = update._replace(up=interleaved(update.up, size)) if size else update
    return updates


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


def load(model: MllamaModel, adapter: Adapter, name: str | None, scale: float) -> None:
    """Beside any adapters that are active."""
    name, scales = _free_name(model) if name is None else name, active(model)
    with _training_kept(model):
        _add(model, adapter, name)
    activate(model, scales | {name: scale})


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


def _add(model: MllamaModel, adapter: Adapter, name: str) -> None:
    """Nothing is changed unless all of it fits. The adapter is not yet active."""
    peft = import_peft()
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"adapter_name must be of letters, digits, - and _, got {name!r}.")
    if name in names(model) or hasattr(nn.ModuleDict(), name):
        raise ValueError(f"The name {name!r} is taken, by another adapter or by torch's modules. Choose another.")
    if (has_weights_away(model) and not getattr(model, "hf_device_map", None)) or any(map(in_group, model.modules())):
        raise ValueError("Cannot add an adapter to an offloaded model. Add it first, or merge it with convert --lora.")
    updates = fitted(adapter, model, origin.keys if (origin := origin_of(model)) else {})
    parameters = _parameters(model)
    changed = (
        name for name, copy in adapter.copies.items() if _differs(copy, model.get_submodule(parameters[name][0]))
    )
    if beyond := [*adapter.whole, *changed, *(name for name in updates if "position_embd" in name)]:
        raise ValueError(
            f"{adapter.label} also changes {hf_name(beyond[0])}, which cannot be laid over a loaded model. "
            "Merge it in with `mllama-gguf convert --lora`."
        )
    if not updates:
        raise ValueError(f"{adapter.label} changes only the vision tower, which this model lacks.")
    by_path = {parameters[name][0]: update for name, update in updates.items()}
    # Anchored, or peft would take `v.blk.0.attn_q` for `blk.0.attn_q`.
    patterns = {f"^{re.escape(path)}": update for path, update in by_path.items()}
    config = peft.LoraConfig(
        target_modules="|".join(patterns),
        rank_pattern={pattern: len(update.down) for pattern, update in patterns.items()},
        alpha_pattern={pattern: update.scaling * len(update.down) for pattern, update in patterns.items()},
        inference_mode=True,
    )
    dtype = model.dtype
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")  # A second adapter is meant.
        peft.inject_adapter_in_model(config, model, name, low_cpu_mem_usage=True)
    for path, (up, down, _) in by_path.items():
        layer: Any = model.get_submodule(path)
        device = device_of(base := layer.get_base_layer(), base.weight.device)  # An offloaded layer's stays there.
        up, down = (each.to(device, dtype).contiguous() for each in (up, down))
        if name in layer.lora_A:
            layer.lora_A[name].weight, layer.lora_B[name].weight = nn.Parameter(down), nn.Parameter(up)
        else:
            layer.lora_embedding_A[name], layer.lora_embedding_B[name] = nn.Parameter(up.T), nn.Parameter(down.T)
    first: Any = model.blk[0]
    if by_path.keys() & {"token_embd", "output"} and first.attend.native and first.attn_norm.weight.is_cpu:
        warn_once(
            f"{adapter.label} changes the token embedding or the output layer. That part runs on torch's operators, "
            "in which batching can change the rounding. `mllama-gguf convert --lora` merges it in."
        )


def _differs(copy: StoredTensor, layer: Any) -> bool:
    """Whether a row is further from the layer's than any quantization explains, as when tokens were given new ones."""
    layer = getattr(layer, "base_layer", layer)
    with align_module_device(layer, "cpu") if layer.weight.is_meta else nullcontext():
        weight = layer.weight.data
    for theirs, ours in zip(copy.packed().split(4096), weight.split(4096), strict=True):
        want, got = as_floats(theirs, copy.qtype).float(), ours.cpu()
        got = got.float() if got.is_floating_point() else as_floats(got, layer.qtype).float()
        sizes = want.norm(dim=1)
        if ((got - want).norm(dim=1) > 0.6 * sizes + 0.05 * sizes.mean()).any():
            return True
    return False


def active(model: nn.Module) -> dict[str, float]:
    """With their scales. One that peft itself added has 1."""
    scales = loaded_scales(model)
    return {name: scales.get(name, 1.0) for _, layer in layers(model) for name in layer.active_adapters}


def check_name(model: nn.Module, name: str) -> None:
    if name not in names(model):
        raise ValueError(f"No adapter is named {name!r}. Loaded: {', '.join(names(model)) or 'none'}.")


def activate(model: MllamaModel, scales: Mapping[str, float]) -> None:
    """These adapters at these scales, and no others."""
    for name, scale in scales.items():
        check_scale(scale)
        check_name(model, name)
    with _training_kept(model):
        for _, layer in layers(model):
            layer.set_adapter(list(scales))
            for name, scale in scales.items():
                layer.set_scale(name, float(scale))
    model.__dict__["_adapter_scales"] = dict(scales)


def remove_all(model: MllamaModel) -> None:
    for path, layer in layers(model):
        model.set_submodule(path, layer.get_base_layer())
    for name in "peft_config", "_adapter_scales":
        model.__dict__.pop(name, None)
