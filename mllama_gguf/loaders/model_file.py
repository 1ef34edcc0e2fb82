"""Opens the file that holds a model, wherever its source points."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import saved
from mllama_gguf.loaders.files import GGUFFile, open_gguf
from mllama_gguf.loaders.sources import HubOptions, Source, SourceLike, resolve


@dataclass(frozen=True)
class FileOptions:
    projector: SourceLike | Literal[False] | None = None
    layout: str | None = None
    disable_mmap: bool = False
    hub: HubOptions = field(default_factory=HubOptions)

    @classmethod
    def parse(cls, **options: Any) -> Self:
        """From flat keywords. As in diffusers, the Hub's concern downloads and have no effect on a local file."""
        hub = HubOptions(**{each.name: options.pop(each.name) for each in fields(HubOptions) if each.name in options})
        if unknown := [name for name in options if name not in ("projector", "layout", "disable_mmap")]:
            raise TypeError(f"Loading a GGUF model got an unexpected keyword argument {unknown[0]!r}")
        return cls(**options, hub=hub)


@dataclass(frozen=True)
class ModelFile(GGUFFile):
    source: Source
    options: FileOptions
    named_projector: Source | None  # The one that `projector=` names.
    is_saved: bool  # Whether `save_pretrained` wrote it.


def is_vision(tensor_name: str) -> bool:
    """Whether GGUF's conventions give the tensor to a vision tower or its projector."""
    return tensor_name.startswith(("v.", "mm."))


def open_model(
    source: SourceLike,
    options: FileOptions,
    *,
    adapted: bool = False,
    encoder: bool = False,
    transformers: bool = False,
) -> ModelFile:
    """Fetch what is not here, and read the header. The weights are left for whoever asks for them.

    A model that was stored with an adapter is refused, unless the caller says with `adapted` that it applies one.
    So is a saved text encoder, without `encoder`, and a saved model from `load_model`, without `transformers`.
    """
    # First, so that a mistake in it is not found out after a long download.
    projector = resolve(options.projector, options.hub, projector=True) if options.projector else None
    found = resolve(source, options.hub)
    if found.adapter and not adapted:
        raise GGUFError(
            f"{source} has a LoRA adapter, which only the pipeline and `mllama-gguf convert` apply. Convert it to one "
            f"file first. Its base model is {found.path}."
        )
    file = open_gguf(found, disable_mmap=options.disable_mmap)
    is_saved = file.metadata.values.get("general.architecture") == saved.ARCHITECTURE
    keys = saved.model_keys(file.metadata) if is_saved else file.metadata
    if file.tensors and all(map(is_vision, file.tensors)):
        raise keys.error("this is a projector. Load the model's text file, and this one is found beside it")
    if keys.values.get("general.type") == "adapter":
        raise keys.error("this is a LoRA adapter, not a model")
    if keys.values.get(saved.ENCODER_KEY) and not encoder:
        raise keys.error("this is a saved text encoder, which has no output matrix. Only load_text_encoder takes it")
    if saved.MODEL_KEY in keys.values and not transformers:
        raise keys.error("this was saved from transformers' model, under its names. Only load_model takes it")
    return ModelFile(file.paths, keys, file.tensors, found, options, projector, is_saved)
