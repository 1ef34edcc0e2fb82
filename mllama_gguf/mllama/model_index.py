"""The `model_index.json` of a saved pipeline.

We read it ourselves, so that no code in the folder has to be trusted.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import diffusers

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders.sources import HubOptions, SourceLike, open_folder
from mllama_gguf.packing.remote_code import PACKAGE, model_texts, module_text

NAME, MODEL_FOLDER = "model_index.json", "model"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 24
_MODULE, _CLASS, _VERSION_KEY = "pipeline", "MllamaPipeline", "_mllama_gguf_format_version"


@dataclass(frozen=True)
class Index:
    max_length: int
    defaults: Mapping[str, Any]

    def texts(self, model: object) -> dict[str, str]:
        """With the modules by which diffusers' own `from_pretrained` finds the classes."""
        fields = {
            "_class_name": [_MODULE, _CLASS],
            "_diffusers_version": diffusers.__version__,
            _VERSION_KEY: FORMAT_VERSION,
            # The package's own name, so that its modules are free to move.
            "model": ["mllama_gguf", "MllamaModel"],
            "processor": ["mllama_gguf", "MllamaProcessor"],
            "max_length": int(self.max_length),
            "defaults": dict(self.defaults),
        }
        return {
            **{f"{MODEL_FOLDER}/{name}": text for name, text in model_texts(model, {}).items()},
            f"processor/{PACKAGE}.py": module_text("MllamaProcessor"),
            f"{_MODULE}.py": module_text(_CLASS),
            NAME: json.dumps(fields, indent=2) + "\n",
        }

    @classmethod
    def find(cls, repository: SourceLike, subfolder: str | None, options: HubOptions) -> Self | None:
        """None if the folder or repository is not a pipeline that we saved."""
        folder = open_folder(repository, subfolder, options)
        return cls._read(folder.fetch(NAME)) if folder and NAME in folder.names else None

    @classmethod
    def _read(cls, path: Path) -> Self | None:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
        if _VERSION_KEY.encode() not in data:  # Another pipeline's, which may lie beside a GGUF file.
            return None
        try:
            fields = json.loads(data)
            version = fields[_VERSION_KEY]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise GGUFError(f"{path} is damaged, or over {MAX_BYTES >> 20} MiB: {error}.") from None
        if version != FORMAT_VERSION:
            raise GGUFError(
                f"{path}: it was saved in format {version!r:.40}, and this release reads {FORMAT_VERSION}. "
                "Upgrade mllama-gguf."
            )
        if type(fields.get("max_length")) is not int or not isinstance(fields.get("defaults"), dict):
            raise GGUFError(f"{path} is damaged: it needs a number for max_length, and an object for defaults.")
        return cls(fields["max_length"], fields["defaults"])
