"""What a model is built from: its GGUF files, and the folder that `config=` names."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from mllama_gguf.loaders import Metadata, ModelFile, SourceLike, StoredTensor
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.loaders.sources import open_folder

Settings = dict[str, Any]


@dataclass(frozen=True)
class Original:
    """The settings that the model was published with, for what a GGUF file does not record."""

    text: Settings = field(default_factory=dict)
    vision: Settings = field(default_factory=dict)
    generation: Settings = field(default_factory=dict)
    image_processor: Settings = field(default_factory=dict)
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

        template: Any
        if "chat_template.jinja" in folder.names:
            template = folder.fetch("chat_template.jinja").read_text(encoding="utf-8")
        else:
            template = (folder.json("chat_template.json") or folder.json("tokenizer_config.json")).get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}
        images = folder.json("processor_config.json").get("image_processor") or folder.json("preprocessor_config.json")
        return cls(decoder, config.get("vision_config", {}), folder.json("generation_config.json"), images, template)


@dataclass(frozen=True)
class Checkpoint:
    text: ModelFile
    projector: GGUFFile | None
    original: Original
    tensors: dict[str, StoredTensor]  # Of both files, by their names there.

    @property
    def vision_keys(self) -> Metadata:
        return (self.projector or self.text).metadata

    def keys_of(self, tensor_name: str) -> Metadata:
        """Of the file that holds a tensor, or should."""
        is_elsewhere = is_vision(tensor_name) and tensor_name not in self.text.tensors
        return self.vision_keys if is_elsewhere else self.text.metadata
