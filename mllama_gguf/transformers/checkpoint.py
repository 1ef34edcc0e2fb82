"""What a model is built from: its GGUF files, and the folder that `config=` names."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import Metadata, ModelFile, SourceLike, StoredTensor, saved
from mllama_gguf.loaders.decoder import ROPE
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.loaders.sources import open_folder
from mllama_gguf.loaders.sources.folder import Folder
from mllama_gguf.packing.save import Origin

Settings = dict[str, Any]

# A saved encoder or model has one of these keys. Its tensors have transformers' names and values.
ENCODER_VERSION, MODEL_VERSION, VERSION = "mllama-gguf.encoder_version", saved.MODEL_KEY, 1
_ORIGINAL = "mllama-gguf.original"  # As JSON, in a saved file.


def has_transformers_tensors(keys: Metadata) -> bool:
    for key in ENCODER_VERSION, MODEL_VERSION:
        if (version := keys.get(key, int, VERSION)) != VERSION:
            raise keys.error(f"it was saved in format {version}, and this release reads {VERSION}. Upgrade it")
    return ENCODER_VERSION in keys.values or MODEL_VERSION in keys.values


@dataclass(frozen=True)
class Original:
    """The settings that the model was published with, for what a GGUF file does not record."""

    text: Settings = field(default_factory=dict)
    vision: Settings = field(default_factory=dict)
    generation: Settings = field(default_factory=dict)
    image_processor: Settings = field(default_factory=dict)
    video_processor: Settings = field(default_factory=dict)
    chat_template: Any = None

    @classmethod
    def read(cls, source: SourceLike, text: ModelFile) -> Self:
        folder = open_folder(source, None, replace(text.options.hub, revision=None))  # That is the GGUF's.
        if not folder or not (config := folder.json("config.json")):
            raise FileNotFoundError(f"config= takes a folder or repository with a config.json, and {source} is none.")
        keys, decoder = text.metadata, config.get("text_config") or config
        for theirs, key in ("hidden_size", "embedding_length"), ("num_hidden_layers", "block_count"):
            if decoder.get(theirs, size := keys.size(f"{keys.architecture}.{key}")) != size:
                raise keys.error(f"{folder.label} is another model's: its {theirs} is {decoder[theirs]}, not {size}")
        return cls(decoder, config.get("vision_config", {}), folder.json("generation_config.json")).with_processor(
            folder
        )

    @classmethod
    def recorded(cls, keys: Metadata) -> Self:
        try:
            return cls(**json.loads(keys.get(_ORIGINAL, str, "{}")))
        except (ValueError, TypeError, RecursionError):
            raise keys.error(f"{_ORIGINAL} is damaged") from None

    def record(self) -> dict[str, str]:
        return {_ORIGINAL: json.dumps(asdict(self))}

    def with_processor(self, folder: Folder) -> Self:
        """With the settings of whatever processor or tokenizer was saved there."""
        template: Any
        if "chat_template.jinja" in folder.names:
            template = folder.fetch("chat_template.jinja").read_text(encoding="utf-8")
        else:
            template = (folder.json("chat_template.json") or folder.json("tokenizer_config.json")).get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}
        parts = folder.json("processor_config.json")
        found = {
            "image_processor": parts.get("image_processor") or folder.json("preprocessor_config.json"),
            "video_processor": parts.get("video_processor") or folder.json("video_preprocessor_config.json"),
            "chat_template": template,
        }
        return replace(self, **{name: value for name, value in found.items() if value})


@dataclass(frozen=True)
class Checkpoint:
    text: ModelFile
    projector: GGUFFile | None  # Whichever file holds the vision tower.
    tensors: dict[str, StoredTensor]  # Of both files, by the names that llama.cpp gives them today.
    original: Original = field(default_factory=Original)
    why_no_images: str = ""  # For a vision-language model without its tower.
    is_encoder: bool = False  # Then it has no output matrix, and keeps no cache.
    spellings: dict[str, str] = field(default_factory=dict)  # Parts of the tower's names, and the file's for them.

    @property
    def keys(self) -> Metadata:
        return self.text.metadata

    @property
    def vision_keys(self) -> Metadata:
        return (self.projector or self.text).metadata

    def respell(self, spellings: Mapping[str, str]) -> None:
        """Rename the tower's tensors. Each value is how the file spells its key."""
        ours = {theirs: own for own, theirs in spellings.items()}
        old = {name: self.tensors.pop(name) for name in list(self.tensors) if is_vision(name)}
        self.tensors.update({_respelled(name, ours): tensor for name, tensor in old.items()})
        self.spellings.update(spellings)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise self.tensor_error(name, "is missing")
        return self.tensors[name]

    def tensor_error(self, name: str, cause: str) -> GGUFError:
        """In the terms of the file that holds the tensor, or should."""
        if not is_vision(name) or name in self.text.tensors:
            return self.keys.tensor_error(name, cause)
        return self.vision_keys.tensor_error(_respelled(name, self.spellings), cause)

    def origin(self) -> Origin:
        tower = self.projector.metadata.starting_with("clip.") if self.projector else {}
        return Origin.read(self.keys, self.tensors).with_keys(tower)

    def weights(self) -> dict[str, StoredTensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name != ROPE}


def _respelled(name: str, parts: Mapping[str, str]) -> str:
    return re.sub("|".join(map(re.escape, parts)), lambda match: parts[match[0]], name) if parts else name
