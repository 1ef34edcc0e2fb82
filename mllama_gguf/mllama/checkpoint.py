"""Gathers the files of an MLlama or a Llama into one canonical checkpoint. Every quirk of a file ends here."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mllama_gguf.engine.params import usable
from mllama_gguf.errors import GGUFError, warn_of_loss
from mllama_gguf.loaders import (
    FileOptions,
    Metadata,
    ModelFile,
    SourceLike,
    StoredTensor,
    one_snapshot,
    open_model,
)
from mllama_gguf.loaders.defaults import read_defaults
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.loaders.projector import OtherArchitecture, check_width, open_projector
from mllama_gguf.mllama.layout import Layout, converted_layout, detect_layout, is_converted, parse_layout, saved_layout
from mllama_gguf.packing.save import Origin

_PUBLISHED = (
    "The 11B Instruct's is on the Hub, as "
    "leafspark/Llama-3.2-11B-Vision-Instruct-GGUF/Llama-3.2-11B-Vision-Instruct-mmproj.f16.gguf."
)


@dataclass(frozen=True)
class Checkpoint:
    text: GGUFFile
    vision: GGUFFile | None  # The same file, a projector, or none.
    why_no_images: str  # Without `vision`: what to tell someone who asks about an image.
    layout: Layout
    tensors: dict[str, StoredTensor]  # Canonical.
    settings: Mapping[str, Any]  # Keywords for generating that were stored beside the file.
    adapter: Path | None = None  # A LoRA that was stored with it.

    @property
    def metadata(self) -> Metadata:
        return self.text.metadata

    @property
    def architecture(self) -> str:
        return self.metadata.architecture

    def defaults(self) -> dict[str, Any]:
        """The model's own keywords for generating. It warns of any that cannot be applied."""
        return usable(read_defaults(self.metadata, self.settings))

    def origin(self) -> Origin:
        keys = self.layout.row_keys() if self.architecture == "mllama" else {}
        if self.vision:
            keys |= self.vision.metadata.starting_with("mllama.vision.")
        return Origin.read(self.metadata, self.tensors).with_keys(keys)

    def tensor_error(self, name: str, cause: str) -> GGUFError:
        """An error about a tensor, in the terms of the file that holds it or should."""
        file = self.vision if self.vision and is_vision(name) else self.text
        return file.metadata.tensor_error(self.layout.stored_name(name), cause)


@one_snapshot()
def load_checkpoint(source: SourceLike, options: FileOptions | None = None, *, adapted: bool = False) -> Checkpoint:
    """As `open_model`, with the projector too."""
    options = options or FileOptions()
    parse_layout(options.layout)  # A mistake in it is found before a long download.
    return read_checkpoint(open_model(source, options, adapted=adapted))


def read_checkpoint(text: ModelFile) -> Checkpoint:
    keys, architecture, settled = text.metadata, text.metadata.architecture, parse_layout(text.options.layout)
    if architecture not in ("mllama", "llama"):
        raise keys.error(f"the architecture is {architecture!r:.80}, and only 'mllama' and 'llama' are supported")
    if settled and architecture == "llama":
        warn_of_loss(f"{keys.path} is a text-only model, to which layout= does not apply.")
    if settled and text.is_saved:
        raise keys.error("this is a saved model, whose layout was settled before it was saved. Leave out layout=")
    if settled and is_converted(keys):
        raise keys.error("this file records its own layout. Leave out layout=")

    vision: GGUFFile | str
    if architecture == "llama" or any(map(is_vision, text.tensors)):
        if named := text.named_projector:
            raise keys.error(f"only the text file of a two-file MLlama takes a projector, got {named.path}")
        vision = text if architecture == "mllama" else f"{keys.path} is a text-only model, which takes no images."
    else:
        vision = open_projector(text, partial(_check_projector, text), _PUBLISHED)

    file, why_no_images = (None, vision) if isinstance(vision, str) else (vision, "")
    stored = text.tensors | (file.tensors if file else {})
    if text.is_saved:
        layout = saved_layout(keys)
    else:
        layout = converted_layout(keys, stored) if is_converted(keys) else detect_layout(keys, stored, settled)
    if len(tensors := layout.canonical(stored)) < len(stored):
        raise (file or text).metadata.error("some vision tensors are stored twice, under their old and new names")
    return Checkpoint(text, file, why_no_images, layout, tensors, text.source.defaults, text.source.adapter)


def _check_projector(text: GGUFFile, projector: GGUFFile) -> None:
    if (keys := projector.metadata).architecture != "mllama":
        raise OtherArchitecture(f"{keys.path}: this is no projector for MLlama, but for {keys.architecture!r:.80}.")
    check_width(projector, "mm.0.weight", text)
