"""What a pipeline needs of a text encoder. Another model's may run without an error, and draw nonsense."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from transformers import PretrainedConfig

from mllama_gguf.loaders import Metadata, ModelFile, StoredTensor
from mllama_gguf.transformers import keyless
from mllama_gguf.transformers.encoder import as_encoder
from mllama_gguf.transformers.encoders import encoder_class

_FAMILY = re.compile(r"umt5|t5|clip|qwen\d|gemma\d|llama")


def family_of(name: str) -> str:
    """By the name of a class, a `model_type` or a checkpoint's part. "" for one that no file of ours can be."""
    match = _FAMILY.search(name.lower().replace("mistral", "llama"))
    return match[0] if match else ""


@dataclass(frozen=True)
class EncoderSpec:
    """What is empty or None is not known."""

    class_name: str
    width: int | None = None
    depth: int | None = None
    advice: str = ""

    @classmethod
    def of_config(cls, class_name: str, config: Mapping[str, Any], advice: str) -> Self:
        text = config.get("text_config") or config
        return cls(class_name, text.get("hidden_size") or text.get("d_model"), text.get("num_hidden_layers"), advice)

    def check_model(self, name: str, model: Any) -> None:
        config = getattr(model, "config", None)
        if isinstance(config, PretrainedConfig) and (width := getattr(config.get_text_config(), "hidden_size", None)):
            self._check(name, family_of(config.model_type) or config.model_type, width)

    def encoder_in(self, name: str, file: ModelFile) -> ModelFile:
        """Checked by its keys, before any weight is read."""
        keys = (file := as_encoder(file)).metadata
        family = family_of("llama" if keys.architecture == "llama" else encoder_class(file).__name__)
        width = keys.size(f"{keys.architecture}.embedding_length")
        self._check(f"{name} ({keys.path})", family, width)
        return self._fitted_clip(file, width) if family == "clip" else file

    def _check(self, label: str, family: str, width: int) -> None:
        wanted = family_of(self.class_name)
        if wanted not in ("", family) or self.width not in (None, width):
            needed = f"a {wanted or family}" + f" of width {self.width}" * bool(self.width)
            raise ValueError(f"{label} is a {family} of width {width}, and the pipeline needs {needed}. {self.advice}")

    def _fitted_clip(self, file: ModelFile, width: int) -> ModelFile:
        """A checkpoint may have a projection or a last layer that its pipeline does without, as SD 2's has."""
        keys, count = file.metadata, f"{keyless.CLIP}.block_count"
        if file.is_saved:
            return file
        depth = min(keys.size(count), self.depth or keys.size(count))
        surplus = tuple(f"blk.{layer}." for layer in range(depth, keys.size(count)))
        tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(surplus)}
        if self.class_name in ("CLIPTextModel", "CLIPTextEncoder"):
            tensors.pop("text_projection.weight", None)
        elif "Project" in self.class_name:  # SD3's CLIP-L has none, and its pipeline's is the identity.
            identity = partial(torch.eye, width, dtype=torch.float32, device="cpu")
            tensors.setdefault("text_projection.weight", StoredTensor.computed(identity, (width, width)))
        return replace(file, metadata=Metadata(keys.path, {**keys.values, count: depth}), tensors=tensors)
