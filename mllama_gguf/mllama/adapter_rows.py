"""Records the order of the rows of q and k in an adapter that peft saves, and fits it to a file with another.

The record is the name of an empty buffer beside `lora_B`'s weight, such as `rows_v1_cross_plain`. So it goes wherever
the weights go: `Trainer` reads no configuration when it resumes. And peft's hot swap, which calls no hook, refuses an
adapter of the other order for its unexpected key.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders.adapter import ROW_RECORD, Adapter
from mllama_gguf.loaders.decoder import deinterleaved, interleaved
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.mllama.hf_layers import interleaved_head, order_key
from mllama_gguf.mllama.layout import CROSS_ROWS, VISION_ROWS
from mllama_gguf.mllama.names import file_name
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.packing import lora
from mllama_gguf.packing.offload import device_of
from mllama_gguf.packing.save import file_keys

_RECORDS = {
    (key, order): f"rows_v1_{part}_{order}"
    for key, part in ((CROSS_ROWS, "cross"), (VISION_ROWS, "vision"))
    for order in ("plain", "interleaved")
}
# A tensor of peft's that has a row for each of its layer's.
_BY_ROWS = re.compile(r"(?:_orig_mod\.)?(.+)\.(?:lora_B|lora_magnitude_vector|modules_to_save)\.")

UNRECORDED = (
    "does not record the order of the rows of q and k, which is taken to be this file's. If it was trained over a file "
    "of another layout, load it over that one, and write it with save_lora_weights."
)


def record_rows(model: Mllama, adapter_name: str) -> None:
    """For a LoRA that peft has just added."""
    layers = {path: layer for path, layer in lora.layers(model) if adapter_name in layer.lora_B}
    own = {_tensor_name(key) for key, _ in model.named_parameters() if f".{adapter_name}." in key}
    for key in set(map(order_key, own)) & file_keys(model).keys():
        holders = [path for path in layers if order_key(file_name(f"{path}.weight")) == key]
        for layer in map(layers.__getitem__, holders or layers):  # A norm in `modules_to_save` cannot hold its own.
            device = device_of(base := layer.get_base_layer(), base.weight.device)
            record = _RECORDS[key, file_keys(model)[key]]
            layer.lora_B[adapter_name].register_buffer(record, torch.empty(0, device=device))


def fit_rows(model: Mllama, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Before `load_state_dict`: an adapter under our names gets this model's order of rows, and its records."""
    records = {key: match[1] for key in state if (match := ROW_RECORD.search(key))}
    trained = _orders(records.values(), "The adapter")
    for key in records:
        del state[key]
    state |= {prefix + key: buffer for key, buffer in model.named_buffers() if ROW_RECORD.search(key)}

    names = {key: _tensor_name(key.removeprefix(prefix)) for key in state if not ROW_RECORD.search(key)}
    names = {key: name for key, name in names.items() if order_key(name) and _has_part(model, name)}
    if any(order_key(name) not in trained for name in names.values()):
        warn_of_loss(f"The adapter {UNRECORDED}")
    moved = False
    for key, name in names.items():
        if order_key(name) in trained:
            before, after = (interleaved_head(name, model, keys) for keys in (trained, file_keys(model)))
            if before != after:
                state[key] = deinterleaved(state[key], before) if before else interleaved(state[key], after)
                moved = True
    if moved and any(weight.requires_grad for weight in model.parameters()):
        warn_of_loss(
            "The adapter's rows were put in this file's order, so an optimizer's state that was saved with it no "
            "longer fits. Start a new optimizer, or resume over the file that it was trained on."
        )


def with_hf_rows(adapter: Adapter, model: Mllama) -> Adapter:
    """With transformers' order of rows in each tensor whose order is recorded."""
    trained = _orders(adapter.row_records, adapter.label)
    known = {name for name in adapter.in_file_order if order_key(name) in trained and _has_part(model, name)}
    updates, whole = dict(adapter.updates), dict(adapter.whole)
    for name in known:
        if size := interleaved_head(name, model, trained):
            if name in whole:
                whole[name] = whole[name].map(partial(deinterleaved, head_size=size))
            if name in updates and len(up := updates[name].up) % size == 0:  # Any other is refused for its shape.
                updates[name] = updates[name]._replace(up=deinterleaved(up, size))
    return replace(adapter, updates=updates, whole=whole, in_file_order=adapter.in_file_order - known)


def _orders(records: Iterable[str], label: str) -> Mapping[str, Any]:
    """As a file's keys have them."""
    if unknown := sorted((records := set(records)) - set(_RECORDS.values())):
        raise ValueError(f"{label} records its rows as {unknown[0]:.80}, which this release cannot read. Upgrade it.")
    return {key: order for (key, order), record in _RECORDS.items() if record in records}


def _tensor_name(key: str) -> str:
    """In a file, of the tensor whose rows this one of peft's follows. Otherwise empty."""
    return file_name(f"{match[1]}.weight") if (match := _BY_ROWS.match(key)) else ""


def _has_part(model: Mllama, name: str) -> bool:
    return model.v is not None or not is_vision(name)
