"""Writes a model's LoRA as a PEFT adapter, under whatever names another model has for its layers."""

import os
import statistics
from collections.abc import Container, Mapping
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from mllama_gguf.loaders import atomic
from mllama_gguf.loaders.adapter import CONFIG, WEIGHTS, Update
from mllama_gguf.packing import lora
from mllama_gguf.packing.offload import has_weights_away
from mllama_gguf.paths import typed_path

_USE_PEFT = "Only plain LoRA is written under transformers' names. peft's own save_pretrained writes it under ours."


def write_adapter(directory: str | os.PathLike[str], updates: Mapping[str, Update], embeddings: Container[str]) -> None:
    """`updates` go by their layers' paths. Those in `embeddings` are written as peft's for a table."""
    tensors: dict[str, torch.Tensor] = {}
    for path, (up, down, _) in updates.items():
        of_table = {"lora_embedding_A": up.T, "lora_embedding_B": down.T} if path in embeddings else None
        parts = of_table or {"lora_A.weight": down, "lora_B.weight": up}
        tensors |= {f"base_model.model.{path}.{part}": each.contiguous() for part, each in parts.items()}
    ranks = {path: len(update.down) for path, update in updates.items()}
    alphas = {path: round(update.scaling * ranks[path], 9) for path, update in updates.items()}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    config = lora.import_peft().LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=list(ranks),
        r=rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        rank_pattern={path: own for path, own in ranks.items() if own != rank},
        alpha_pattern={path: own for path, own in alphas.items() if own != alpha},
        inference_mode=True,
    )

    with atomic.saving_into(root := typed_path(directory)) as stage:
        (stage / WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))
        config.save_pretrained(str(stage))
        atomic.replace_together({stage / name: root / name for name in (WEIGHTS, CONFIG)}, [])


def updates_of(model: nn.Module, adapter_name: str | None) -> dict[str, Update]:
    """By each layer's path, at the scales in force. For None, the active adapters side by side in a higher rank."""
    if adapter_name is not None:
        lora.check_name(model, adapter_name)
    if not (names := list(lora.active(model)) if adapter_name is None else [adapter_name]):
        raise ValueError("The model has no active adapter to save. Add one with peft.get_peft_model.")
    if has_weights_away(model) and not getattr(model, "hf_device_map", None):
        raise ValueError("Cannot save the adapter of a model whose weights are offloaded.")
    configs: Any = model.peft_config
    for name in names:
        more = "modules_to_save", "trainable_token_indices", "lora_bias", "target_parameters"
        if configs[name].peft_type != "LORA" or configs[name].bias != "none":
            raise ValueError(f"The adapter {name!r} is not a LoRA, or trains biases. {_USE_PEFT}")
        if found := next((each for each in more if getattr(configs[name], each, None)), None):
            raise ValueError(f"The adapter {name!r} uses {found}. {_USE_PEFT}")

    updates = {}
    for path, layer in lora.layers(model):
        if any(name in layer.lora_variant or name in layer.merged_adapters for name in names):
            raise ValueError(f"The adapter on {path} is merged, or is a variant such as DoRA. {_USE_PEFT}")
        if own := [_update(layer, name) for name in names if name in layer.scaling]:
            scaling = next((each.scaling for each in own if each.scaling), 0.0)
            up = torch.cat([each.up * (each.scaling / scaling if scaling else 1) for each in own], dim=1)
            updates[path] = Update(up, torch.cat([each.down for each in own]), scaling)
            if not all(each.isfinite().all() for each in updates[path][:2]):
                raise ValueError(f"The adapter on {path} holds a NaN or an infinity: its training has diverged.")
    return updates


def _update(layer: Any, name: str) -> Update:
    if name in layer.lora_A:
        pair = layer.lora_B[name].weight, layer.lora_A[name].weight
    else:
        pair = layer.lora_embedding_A[name].T, layer.lora_embedding_B[name].T
    up, down = (each.detach().to("cpu", torch.float32) for each in pair)
    return Update(up, down, float(layer.scaling[name]))
