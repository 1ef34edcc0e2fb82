"""A source of either kind, as the keys and tensors of the file to write. No weight is read yet."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mllama_gguf.engine.params import usable
from mllama_gguf.errors import GGUFError, warn_of_loss
from mllama_gguf.loaders import FileOptions, Metadata, SourceLike, StoredTensor, adapter, in_repository
from mllama_gguf.loaders.decoder import interleaved
from mllama_gguf.loaders.defaults import with_defaults
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.safetensors import open_tensors, shard_names
from mllama_gguf.loaders.sources import open_folder
from mllama_gguf.loaders.sources.folder import Folder
from mllama_gguf.mllama import model_index
from mllama_gguf.mllama.checkpoint import Checkpoint, load_checkpoint
from mllama_gguf.mllama.convert.config import Config, check_preprocessor, generation_defaults
from mllama_gguf.mllama.convert.features import VisionFeatures, feature_keys, trained_features
from mllama_gguf.mllama.convert.vocabulary import vocabulary_keys
from mllama_gguf.mllama.hf_layers import interleaved_head
from mllama_gguf.mllama.layout import CROSS_ROWS, OUR_KEYS, VISION_ROWS, converted_layout, is_cross_gate
from mllama_gguf.mllama.model import MllamaModel, checked_model
from mllama_gguf.mllama.names import gguf_name, hf_name
from mllama_gguf.mllama.processor import MllamaProcessor
from mllama_gguf.paths import typed_path
from mllama_gguf.quant.ggml_types import BLOCK_SIZES

# They describe the files that were read, and not the model.
_OF_THE_FILE = "split.", "mllama-gguf.", "general.alignment", "general.parameter_count"


@dataclass(frozen=True)
class ConversionPlan:
    keys: dict[str, Any]
    tensors: dict[str, StoredTensor]
    model: MllamaModel  # On the meta device.
    from_gguf: bool
    adapter: Path | None = None  # The one that Ollama stored with the model.

    def source_name(self, name: str) -> str:
        """A tensor's name, as the source has it."""
        return name if self.from_gguf else hf_name(name)


class GGUFSource(NamedTuple):
    source: SourceLike
    saved: model_index.Index | None = None  # The settings of the pipeline that it is part of.


def find(source: SourceLike, options: FileOptions, *, with_adapter: bool) -> Folder | GGUFSource:
    """A Hugging Face checkpoint's folder, or else the source of a GGUF file."""
    path = typed_path(source)
    if os.path.isfile(path) and path.name.endswith((".safetensors", ".json")):  # noqa: PTH113
        if path.suffix == ".safetensors" and not re.fullmatch(r"model(-\d+-of-\d+)?", path.stem):
            raise ValueError(f"{source}: give the checkpoint's folder, whose weights are named model.safetensors.")
        source = path.parent
    folder = None if source == "demo" and not path.is_dir() else open_folder(source, None, options.hub)
    if folder is None:
        return GGUFSource(source)
    has_weights = any(name.startswith("model") and name.endswith(".safetensors") for name in folder.names)
    if model_index.NAME in folder.names and "config.json" not in folder.names:
        index = model_index.Index.find(source, None, options.hub)
        return GGUFSource(in_repository(source, None, model_index.MODEL_FOLDER), index)
    if not has_weights and any(name.lower().endswith(".gguf") for name in folder.names):
        return GGUFSource(in_repository(source, None, None))
    if adapter.CONFIG in folder.names and not has_weights:
        raise ValueError(f"{folder.label} is an adapter. Give its base model as the source, and this with --lora.")
    if adapter.CONFIG in folder.names and not with_adapter:
        warn_of_loss(f"{folder.label} also holds an adapter, which is left out. If it is not merged yet, add --lora.")
    if "config.json" not in folder.names and not path.is_dir():
        return GGUFSource(source)  # GGUF files may lie deeper in a repository.
    if "config.json" not in folder.names:
        shard_names(folder, "model")  # Names pickled weights.
        raise FileNotFoundError(f"{folder.label} has no config.json.")
    return folder


def from_gguf(found: GGUFSource, options: FileOptions, features: VisionFeatures | None) -> ConversionPlan:
    unmapped = replace(options, disable_mmap=True)  # A map would stay resident.
    checkpoint = load_checkpoint(found.source, unmapped, adapted=True)
    if features and (vision := checkpoint.vision):
        changed = Metadata(vision.metadata.path, vision.metadata.values | feature_keys(vision.metadata, features))
        checkpoint = replace(checkpoint, vision=replace(vision, metadata=changed))
    model = _checked(checkpoint)
    keys = {key: value for key, value in checkpoint.metadata.values.items() if not key.startswith(_OF_THE_FILE)}
    tensors = dict(checkpoint.tensors)
    if checkpoint.architecture == "mllama":
        keys |= OUR_KEYS | checkpoint.layout.row_keys()
        for name in filter(is_cross_gate, tensors):
            stored = checkpoint.text.tensors[name]
            tensors[name] = stored if checkpoint.layout.raw_cross_gates else stored.map(_before_tanh)
    if checkpoint.vision and model.v:
        keys |= {"mllama.vision.num_channels": 3} | checkpoint.vision.metadata.starting_with("mllama.vision.")
        size, patches = model.v.config.patch_size, tensors["v.patch_embd.weight"]
        if size % BLOCK_SIZES[patches.qtype][0]:  # It was packed as a matrix.
            patches = patches.map(lambda values: values)
        tensors["v.patch_embd.weight"] = replace(patches, shape=(patches.shape[0], 3, size, size))
    keys = with_defaults(keys, usable(found.saved.defaults) if found.saved else checkpoint.defaults())
    return ConversionPlan(keys, tensors, model, from_gguf=True, adapter=checkpoint.adapter)


def _before_tanh(gate: torch.Tensor) -> torch.Tensor:
    return gate.double().atanh().clamp(-20, 20).float()


class _HfCheckpoint(Checkpoint):
    def tensor_error(self, name: str, cause: str) -> GGUFError:
        return self.metadata.tensor_error(hf_name(name), cause)


def from_folder(folder: Folder, features: VisionFeatures | None) -> ConversionPlan:
    """Everything that can be checked without the shards is checked before they are fetched."""
    config = Config(settings := _json(folder, "config.json"))
    shards, divisors = shard_names(folder, "model"), config.rope_divisors()
    keys = config.keys | {"general.name": Path(folder.label).resolve().name} | vocabulary_keys(folder, config)
    keys = with_defaults(keys, usable(generation_defaults(_json(folder, "generation_config.json"))))
    if sees := config.architecture == "mllama":
        keys |= OUR_KEYS | {CROSS_ROWS: "plain", VISION_ROWS: "plain"}
        keys |= feature_keys(Metadata(settings.path, keys), features or trained_features(settings))
        check_preprocessor(_json(folder, "preprocessor_config.json"))
        processor = _json(folder, "processor_config.json")  # transformers 5 keeps it here.
        check_preprocessor(Metadata(processor.path, processor.get("image_processor", dict, {})))

    metadata, tensors = Metadata(Path(folder.label), keys), dict[str, StoredTensor]()
    for name, tensor in open_tensors(folder, shards, mapped=True).items():
        if (ours := gguf_name(name)) and ours in tensors:
            raise metadata.error(f"the tensor {hf_name(ours)} is stored twice, under its old and new names")
        if ours is None and not name.endswith("rotary_emb.inv_freq"):
            raise metadata.error(f"the tensor {name:.200} has no place in the model")
        if ours is not None:
            tensors |= with_gates_applied(ours, tensor)
    # As in transformers, a head that was trained apart stays, whatever the configuration says.
    pair = [tensors[name] for name in ("token_embd.weight", "output.weight") if name in tensors]
    if config.tied and len(pair) == 2 and torch.equal(pair[0].read(), pair[1].read()):
        del tensors["output.weight"]
    if not config.tied and "output.weight" not in tensors:
        raise metadata.error("the tensor lm_head.weight is missing")
    if divisors is not None:
        tensors["rope_freqs.weight"] = StoredTensor.computed(lambda: divisors, (len(divisors),))

    file, layout = GGUFFile([], metadata, tensors), converted_layout(metadata, tensors)
    model = _checked(_HfCheckpoint(file, file if sees else None, "", layout, layout.canonical(tensors), {}))
    tensors = {name: with_rows_ordered(name, tensor, model, keys) for name, tensor in tensors.items()}
    return ConversionPlan(keys, tensors, model, from_gguf=False)


def _json(folder: Folder, name: str) -> Metadata:
    return Metadata(Path(folder.label, name), folder.json(name))


def with_gates_applied(name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    """One of transformers' tensors, as those that stand for it in the file. Vision gates are stored after tanh."""
    if not (name.startswith("v.") and name.endswith("gate")):
        return {name: tensor}
    gates = {name: tensor.map(torch.tanh)}
    if name == "v.tile_position_embd.gate":
        gates["v.position_embd.gate"] = tensor.map(lambda gate: 1 - gate.tanh())
    return gates


def with_rows_ordered(name: str, tensor: StoredTensor, model: MllamaModel, keys: dict[str, Any]) -> StoredTensor:
    """One of transformers' tensors, with its rows in the order that `keys` record."""
    size = interleaved_head(name, model, keys)
    return replace(tensor, read=lambda: interleaved(tensor.packed(), size).flatten()) if size else tensor


def _checked(checkpoint: Checkpoint) -> MllamaModel:
    """What is written must load."""
    model = checked_model(MllamaModel, checkpoint)
    MllamaProcessor(checkpoint)
    return model
