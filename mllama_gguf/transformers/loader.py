"""Builds what a table of `architectures.py` describes, for both loaders. Every check comes before the weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from gguf import GGMLQuantizationType
from torch import nn
from transformers import PreTrainedModel

from mllama_gguf.loaders import Metadata, ModelFile
from mllama_gguf.loaders.decoder import deinterleaved
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.loaders.projector import OtherArchitecture, check_width, open_projector
from mllama_gguf.loaders.sources.names import model_name
from mllama_gguf.packing.lora import allow_adapters
from mllama_gguf.packing.offload import refuse_compiled_groups
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.packing.state_dict import fill, key_errors
from mllama_gguf.quant.layers import QuantLinear
from mllama_gguf.transformers import mllama
from mllama_gguf.transformers.architectures import ARCHITECTURES, Architecture
from mllama_gguf.transformers.checkpoint import Checkpoint, Original, has_transformers_tensors
from mllama_gguf.transformers.precision import set_precision
from mllama_gguf.transformers.transforms import InterleavedLinear

Family = Mapping[str | None, Architecture]

_TYPE = "clip.projector_type"
_PUBLISHED = "It is published with the model, under a name such as mmproj-F16.gguf."


def open_checkpoint(text: ModelFile, family: Family, original: Original) -> tuple[Architecture, Checkpoint]:
    """The text file with its projector, if it has one, and the model that they make."""
    keys = text.metadata
    if has_transformers_tensors(keys):
        stored_name = [*family.values()][-1].stored_name  # The last has the names of a tower too.
        text = replace(text, tensors={stored_name(name): tensor for name, tensor in text.tensors.items()})
    has_tower = any(map(is_vision, text.tensors))
    if has_tower and f"{keys.architecture}.vision.block_count" in keys.values and keys.architecture != "mllama":
        raise keys.error("it holds its vision tower too, as Ollama writes it. Use llama.cpp's text file and mmproj")
    if has_tower and text.options.projector is False:
        text = replace(text, tensors={name: tensor for name, tensor in text.tensors.items() if not is_vision(name)})

    if family is ARCHITECTURES["mllama"]:
        checkpoint = mllama.read(text, original)
        return family["mllama" if checkpoint.projector else None], checkpoint
    if has_tower and _TYPE in keys.values and text.options.projector is None:
        return _with_projector(text, family, text), Checkpoint(text, text, dict(text.tensors), original)

    found: GGUFFile | str = f"{keys.path} takes no images: no projector of its architecture is supported."
    if len(family) > 1 or text.named_projector:
        found = open_projector(text, partial(_with_projector, text, family), _PUBLISHED)
    if not isinstance(found, str):
        return _with_projector(text, family, found), Checkpoint(text, found, text.tensors | found.tensors, original)
    has_tokens = any(each.image_tokens and not _lacking_token(keys, each) for each in family.values())
    beside = (each.own or model_name(each.name) in ("", "model") for each in text.source.projectors())  # As LLaVA's.
    return family[None], Checkpoint(text, None, dict(text.tensors), original, found * (has_tokens or any(beside)))


def _with_projector(text: ModelFile, family: Family, projector: GGUFFile) -> Architecture:
    """The model that the two files make, or an error if they make none."""
    keys = projector.metadata
    if keys.architecture != "clip" and projector is not text:
        raise OtherArchitecture(f"{keys.path}: this projector is for {keys.architecture!r:.80}, and not 'clip'.")
    if (kind := keys.get(_TYPE if _TYPE in keys.values else "clip.vision.projector_type", str, "")) not in family:
        known = " or ".join(repr(each) for each in family if each) or "none"
        raise keys.error(f"the projector's type is {kind!r:.80}, and {text.metadata.path.name} takes {known}")
    output, axis = family[kind].projector_output
    check_width(projector, output, text, axis)
    if token := _lacking_token(text.metadata, family[kind]):
        raise keys.error(f"this projector is for another model: {text.metadata.path.name} has no token {token}")
    return family[kind]


def _lacking_token(keys: Metadata, architecture: Architecture) -> str | None:
    tokens = keys.get_list("tokenizer.ggml.tokens", str, [])
    return next((token for token in architecture.image_tokens if tokens and token not in tokens), None)


def empty_model(kind: Any, architecture: Architecture, checkpoint: Checkpoint, **text_settings: Any) -> Any:
    """On the meta device, but for the buffers that no file holds, such as the rotary frequencies."""
    settings = architecture.config(checkpoint)
    settings.get("text_config", settings).update(text_settings)
    with torch.device("meta"):
        model = kind(kind.config_class(**settings))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
    with torch.device("cpu"):
        model.initialize_weights()
    for prepare in architecture.before_fill:
        prepare(model, checkpoint)
    return model


def check_tensors(model: nn.Module, architecture: Architecture, checkpoint: Checkpoint) -> None:
    """Gives the checkpoint's tensors the form of the model's, or raises for the first that cannot have it."""
    is_saved = has_transformers_tensors(checkpoint.keys)
    for convert in () if is_saved else architecture.convert:
        convert(checkpoint)
    if fault := next(key_errors(model, checkpoint.weights(), architecture.stored_name), None):
        raise checkpoint.tensor_error(*fault)
    for name, tensor in () if is_saved or not architecture.interleaved else checkpoint.tensors.items():
        # peft can merge into a dense weight, so its rows must be where transformers has them.
        is_dense = len(tensor.shape) == 1 or tensor.qtype == GGMLQuantizationType.F32
        if is_dense and (size := _head_size(architecture, checkpoint, name)):
            checkpoint.tensors[name] = tensor.map(partial(deinterleaved, head_size=size))


def fill_model(
    model: Any,
    architecture: Architecture,
    checkpoint: Checkpoint,
    options: LoadOptions,
    dtype_of: Callable[[str], torch.dtype],
) -> None:
    """Give a checked model its weights, on the CPU. Casting it whole would round the rope frequencies."""
    rename = architecture.stored_name
    # T5's table of position biases stays dense.
    weights, kernels = checkpoint.weights(), options.kernels
    fill(model, weights, kernels, rename=rename, dtype_of=dtype_of, is_dense=lambda path: "_bias" in path)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, QuantLinear) and (size := _head_size(architecture, checkpoint, rename(f"{path}.weight"))):
            model.set_submodule(path, InterleavedLinear(layer, size))
    for finish in architecture.after_fill:
        finish(model)
    set_precision(model, kernels, options.precision)
    for config in model.config, *(getattr(model.config, name) for name in model.config.sub_configs):
        config.dtype = options.dtype
    for part in model.modules():  # A decoder or a tower may be compiled alone.
        if isinstance(part, PreTrainedModel):
            part.register_forward_pre_hook(refuse_compiled_groups)
    allow_adapters(model)


def _head_size(architecture: Architecture, checkpoint: Checkpoint, name: str) -> int:
    return architecture.interleaved(checkpoint, name) if architecture.interleaved else 0
