"""Fits LoRA adapters to MLlama's layers and order of rows, and writes them for transformers' model."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from mllama_gguf.errors import warn_of_loss, warn_once
from mllama_gguf.loaders.adapter import Adapter, Update
from mllama_gguf.loaders.decoder import deinterleaved, interleaved
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.mllama.adapter_rows import UNRECORDED, with_hf_rows
from mllama_gguf.mllama.hf_layers import hf_paths, interleaved_head, order_varies
from mllama_gguf.mllama.layout import TAP_SHIFT
from mllama_gguf.mllama.model import MllamaModel
from mllama_gguf.mllama.names import file_name, hf_name
from mllama_gguf.packing import lora
from mllama_gguf.packing.peft_folder import updates_of, write_adapter
from mllama_gguf.packing.save import file_keys


def _parameters(model: MllamaModel) -> dict[str, tuple[str, torch.Size]]:
    """By each tensor's name in a file: the path of its module and its shape, as they are before packing."""
    with torch.device("meta"):
        named = MllamaModel(model.config.text, model.config.vision).named_parameters(remove_duplicate=False)
    return {file_name(name): (name.rpartition(".")[0], parameter.shape) for name, parameter in named}


def fitted(adapter: Adapter, model: MllamaModel, keys: Mapping[str, Any]) -> dict[str, Update]:
    """The adapter's updates, with their rows in the model's order. `keys` record that order."""
    if adapter.architecture not in (None, model.config.model_type):
        raise adapter.mismatch(f"its architecture is {adapter.architecture!r:.80}, not {model.config.model_type!r}")
    from_transformers = adapter.is_recent and not (adapter.in_file_order or adapter.row_records)
    adapter, parameters, updates = with_hf_rows(adapter, model), _parameters(model), {}
    losses = list(adapter.left_out)
    shapes: dict[str, tuple[int, ...]]
    shapes = {name: (len(up), down.shape[1]) for name, (up, down, _) in adapter.updates.items()}
    shapes |= {name: tensor.shape for name, tensor in (adapter.copies | adapter.whole).items()}
    for name, shape in shapes.items():
        if is_vision(name) and model.v is None and model.text_config.cross_layers:
            losses.append(f"The model has no vision tower, so that part of {adapter.label} is left out.")
        elif name not in parameters:
            raise adapter.mismatch(f"this one has no {hf_name(name)}")
        elif (shape[0], math.prod(shape[1:])) != ((own := parameters[name][1])[0], math.prod(own[1:])):
            raise adapter.mismatch(f"its {hf_name(name)} has the shape {tuple(shape)}, and this one's {tuple(own)}")
        elif update := adapter.updates.get(name):
            size = 0 if name in adapter.in_file_order else interleaved_head(name, model, keys)
            updates[name] = update._replace(up=interleaved(update.up, size)) if size else update
    if any(map(order_varies, adapter.in_file_order & parameters.keys())):
        losses.append(f"{adapter.label} {UNRECORDED}")
    sees = any(is_vision(name) or "cross_attn" in name for name in shapes)
    if from_transformers and sees and model.v is not None and not keys.get(TAP_SHIFT):
        losses.append(
            f"{adapter.label} seems to have been trained in transformers 4.56 or later, on other vision features than "
            "this file's. If so, use it over the result of `mllama-gguf convert --vision-features transformers`."
        )
    for loss in dict.fromkeys(losses):
        warn_of_loss(loss)
    return updates


def load_adapter(model: MllamaModel, adapter: Adapter, name: str | None, scale: float) -> None:
    """Beside any adapters that are active. Nothing is changed unless all of it fits."""
    lora.check_can_add(model, name)
    updates, parameters = fitted(adapter, model, file_keys(model)), _parameters(model)
    changed = (
        name for name, copy in adapter.copies.items() if lora.differs(copy, model.get_submodule(parameters[name][0]))
    )
    if beyond := [*adapter.whole, *changed, *(name for name in updates if "position_embd" in name)]:
        raise ValueError(
            f"{adapter.label} also changes {hf_name(beyond[0])}, which cannot be laid over a loaded model. "
            "Merge it in with `mllama-gguf convert --lora`."
        )
    if not updates:
        raise ValueError(f"{adapter.label} changes only the vision tower, which this model lacks.")
    by_path = {parameters[name][0]: update for name, update in updates.items()}
    lora.add(model, by_path, name, scale)
    first: Any = model.blk[0]
    if by_path.keys() & {"token_embd", "output"} and first.attend.native and first.attn_norm.weight.is_cpu:
        warn_once(
            f"{adapter.label} changes the token embedding or the output layer. That part runs on torch's operators, "
            "in which batching can change the rounding. `mllama-gguf convert --lora` merges it in."
        )


def save_adapter(model: MllamaModel, directory: str | os.PathLike[str], name: str | None) -> None:
    """For transformers' model: one adapter, or for None the sum of those that are active."""
    updates, embeddings = {}, set()
    for path, (up, down, scaling) in updates_of(model, name).items():
        theirs = hf_paths(model, path)[0]
        if path == "token_embd" or path.endswith(".table"):
            embeddings.add(theirs)
        elif path == "v.patch_embd":  # A convolution there.
            size = model.tower.config.patch_size
            up, down = up[..., None, None], down.unflatten(1, (3, size, size))
        elif size := interleaved_head(file_name(f"{path}.weight"), model, file_keys(model)):
            up = deinterleaved(up, size)
        updates[theirs] = Update(up, down, scaling)
    write_adapter(directory, updates, embeddings)
