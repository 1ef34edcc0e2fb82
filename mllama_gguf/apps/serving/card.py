"""What the server says about its model."""

import hashlib
import json
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from gguf import LlamaFileType

from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.mllama.client import Client
from mllama_gguf.mllama.config import TextConfig
from mllama_gguf.packing.save import file_keys
from mllama_gguf.packing.state_dict import stored_tensors

_USUAL_NAME = "llama3.2-vision"  # Apps look for it and its tags in the list before they ask anything.
_SIZES = {(40, 4096): "11b", (100, 8192): "90b"}  # By the decoder's layers and width.
_FILE_TYPES = {str(kind.value): name for kind in LlamaFileType if (name := kind.name.partition("_")[2])}


def tagged(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def usual_names(config: TextConfig, quantization: str) -> list[str]:
    """Ollama's own for a model of this size."""
    tags = ["latest"]
    if size := _SIZES.get((config.layers, config.width)):
        tags += [
            size,
            f"{size}-instruct-{'fp16' if quantization == 'F16' else quantization[0].lower() + quantization[1:]}",
        ]
    return [f"{_USUAL_NAME}:{tag}" for tag in tags]


@dataclass(frozen=True)
class Card:
    names: list[str]
    source_name: str  # It is known by this too, though other names are listed.
    created: int
    size: int
    size_on_gpus: int
    parameters: int
    quantization: str
    sees: bool
    max_length: int
    keys: dict[str, Any]  # The file's, less the vocabulary.
    digest: str  # Of those keys and the sizes, and not of the weights, which would take long to read.

    @classmethod
    def of(cls, client: Client, source: str, served_names: Sequence[str] = ()) -> Self:
        model, types = client.network, Counter[str]()
        for tensor in stored_tensors(model).values():
            types[tensor.qtype.name] += math.prod(tensor.shape)
        keys = {
            key: value
            for key, value in file_keys(model).items()
            if not (key.startswith("tokenizer.") and isinstance(value, list))
        }
        name = source.removeprefix("ollama:").replace("\\", "/").rpartition("/")[2].removesuffix(".gguf")
        quantization = _FILE_TYPES.get(str(keys.get("general.file_type")), types.most_common(1)[0][0])
        names = list(served_names) or [tagged(name)]
        names += usual_names(model.text_config, quantization) if model.v is not None else []
        return cls(
            names=list(dict.fromkeys(names)),
            source_name=name,
            created=int(time.time()),
            size=sum(weight.nbytes for weight in model.parameters()),
            size_on_gpus=sum(weight.nbytes for weight in model.parameters() if weight.is_cuda),
            parameters=types.total(),
            quantization=quantization,
            sees=model.v is not None,
            max_length=client.max_length,
            keys=keys,
            digest=hashlib.sha256(json.dumps([keys, types], sort_keys=True).encode()).hexdigest(),
        )

    def is_named(self, name: str) -> bool:
        """As Ollama compares names: in any case, and with or without `:latest`."""
        return any(tagged(name).lower() == tagged(own).lower() for own in (*self.names, self.source_name))

    def name_for(self, asked: str) -> str:
        """What a reply calls the model, which answers whatever name it is `asked` by."""
        return asked if self.is_named(asked) else self.names[0]

    def check_name(self, name: str) -> None:
        if not self.is_named(name):
            message = f"model {name!r:.200} not found. This server has only {self.names[0]!r}: see --served-name."
            raise APIError(404, message, param="model", code="model_not_found", reason="It names another model.")
