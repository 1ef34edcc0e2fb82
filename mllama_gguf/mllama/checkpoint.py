"""Gathers the files that a source names into one canonical checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mllama_gguf.errors import GGUFError, warn_once
from mllama_gguf.loaders import FileOptions, saved
from mllama_gguf.loaders.files import GGUFFile, open_gguf
from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.projector import find_projector, is_vision, open_projector
from mllama_gguf.loaders.sources import SourceLike, one_snapshot, resolve
from mllama_gguf.loaders.tensors import StoredTensor
from mllama_gguf.mllama.layout import Layout, converted_layout, detect_layout, is_converted, parse_layout, saved_layout

ARCHITECTURES = ("mllama", "llama")
ENCODERS = ("llama", "t5encoder", "t5", "qwen3", "qwen2vl", "gemma2", "gemma3", "mistral3")


@dataclass(frozen=True)
class Checkpoint:
    text: GGUFFile
    vision: GGUFFile | None  # The same file, a projector, or none.
    why_no_images: str  # Without `vision`: what to tell someone who asks about an image.
    layout: Layout
    tensors: dict[str, StoredTensor]  # Canonical.
    defaults: Mapping[str, Any]  # Keywords for generating that were stored with the model.
    adapter: Path | None = None  # A LoRA that was stored with it.

    @property
    def metadata(self) -> Metadata:
        return self.text.metadata

    @property
    def architecture(self) -> str:
        return self.metadata.get("general.architecture", str)

    def tensor_error(self, name: str, cause: str) -> GGUFError:
        """An error about a tensor, in the terms of the file that holds it or should."""
        file = self.vision if self.vision and is_vision(name) else self.text
        return file.metadata.error(f"the tensor {self.layout.stored_name(name)} {cause}")


def _as_llama(file: GGUFFile) -> GGUFFile:
    """llama.cpp now writes Mistral Small 3 as `mistral3`, and used to write the same tensors as `llama`."""
    keys = file.metadata
    if keys.get("mistral3.attention.temperature_scale", float, 0.0):
        raise keys.error("its attention is scaled by position, as in Ministral 3, which is not supported")
    values = {re.sub(r"^mistral3\.", "llama.", key): value for key, value in keys.values.items()}
    return replace(file, metadata=Metadata(keys.path, values | {"general.architecture": "llama"}))


@one_snapshot()
def load_checkpoint(
    source: SourceLike, options: FileOptions | None = None, *, encoder: bool = False, adapted: bool = False
) -> Checkpoint:
    """Fetch what is not here, and read the headers. The weights are left for whoever asks for them.

    A model that was stored with an adapter is refused, unless the caller says with `adapted` that it applies one.
    """
    options = options or FileOptions()
    settled = parse_layout(options.layout)
    # First, so that a mistake in it is not found out after a long download.
    projector = resolve(options.projector, options.hub, projector=True) if options.projector else None
    found = resolve(source, options.hub)
    if found.adapter and not adapted:
        raise GGUFError(
            f"{source} has a LoRA adapter, which only the pipeline and `mllama-gguf convert` apply. Convert it to one "
            f"file first. Its base model is {found.path}."
        )
    text = open_gguf(found, disable_mmap=options.disable_mmap)
    if is_saved := text.metadata.get("general.architecture", str) == saved.ARCHITECTURE:
        text = saved.unwrapped(text)
    if encoder and text.metadata.get("general.architecture", str) == "mistral3":
        text = _as_llama(text)
    keys = text.metadata

    architecture = keys.get("general.architecture", str)
    if text.tensors and all(map(is_vision, text.tensors)):
        raise keys.error("this is a projector. Load the model's text file, and this one is found beside it")
    if keys.values.get("general.type") == "adapter":
        raise keys.error("this is a LoRA adapter, not a model")
    if settled and architecture == "llama":
        warn_once(f"{keys.path} is a text-only model, to which layout= does not apply.")
    if settled and is_saved:
        raise keys.error("this is a saved model, whose layout was settled before it was saved. Leave out layout=")
    if settled and is_converted(keys):
        raise keys.error("this file records its own layout. Leave out layout=")
    if keys.values.get(saved.ENCODER_KEY) and not encoder:
        raise keys.error("this is a saved text encoder, which has no output matrix. Only load_text_encoder takes it")
    if encoder and architecture not in ENCODERS:
        wanted = " or ".join(map(repr, ENCODERS))
        raise keys.error(f"the architecture is {architecture!r:.80}, and a text encoder needs {wanted}")
    if encoder and architecture != "llama":  # These have no projector, and only one layout.
        return Checkpoint(text, None, "A text encoder takes no images.", saved_layout(keys), text.tensors, {})
    if architecture not in ARCHITECTURES:
        raise keys.error(f"the architecture is {architecture!r:.80}, and only 'mllama' and 'llama' are supported")

    vision: GGUFFile | str
    if architecture == "llama" or any(map(is_vision, text.tensors)):
        if projector:
            raise keys.error(f"only the text file of a two-file MLlama takes a projector, got {projector.path}")
        vision = text if architecture == "mllama" else f"{keys.path} is a text-only model, which takes no images."
    elif is_saved:
        if projector:
            raise keys.error("a saved model takes no projector. Load the files that it came from")
        vision = f"{keys.path} was saved without its projector, so it takes no images."
    elif projector:
        vision = open_projector(projector, text, disable_mmap=options.disable_mmap)
    elif options.projector is False:
        vision = f"{keys.path} was loaded without its projector, so it takes no images."
    else:
        vision = find_projector(found, text, disable_mmap=options.disable_mmap)

    file, why_no_images = (None, vision) if isinstance(vision, str) else (vision, "")
    stored = text.tensors | (file.tensors if file else {})
    if is_saved:
        layout = saved_layout(keys)
    else:
        layout = converted_layout(keys, stored) if is_converted(keys) else detect_layout(keys, stored, settled)
    checkpoint = Checkpoint(text, file, why_no_images, layout, layout.canonical(stored), found.defaults, found.adapter)
    if len(checkpoint.tensors) < len(stored):
        raise (file or text).metadata.error("some vision tensors are stored twice, under their old and new names")
    return checkpoint
