"""Loads a file into one of transformers' models, and saves it again still packed."""

import contextlib
import re
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

import torch
from transformers import PreTrainedModel

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import (
    FileOptions,
    Metadata,
    ModelFile,
    SourceLike,
    in_repository,
    one_snapshot,
    open_model,
    saved,
)
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.packing.compiled_calls import CompiledCalls
from mllama_gguf.packing.mapped_files import check_before_forward
from mllama_gguf.packing.options import LoadOptions, refuse_options
from mllama_gguf.packing.pretrained import Pretrained
from mllama_gguf.transformers import keyless
from mllama_gguf.transformers.architectures import Architecture
from mllama_gguf.transformers.checkpoint import ENCODER_VERSION, VERSION, Checkpoint, Original
from mllama_gguf.transformers.loader import Family, check_tensors, empty_model, fill_model, open_checkpoint

ARCHITECTURES = "llama", "t5encoder", "t5", "qwen3", "qwen2vl", "qwen3vl", "gemma2", "gemma3", "mistral3"
_UNUSED = "output.", "dec."  # The output matrix, and T5's decoder.


def open_encoder(source: SourceLike, options: FileOptions) -> ModelFile:
    file = open_model(in_repository(source, None, None), options, encoder=True)
    return as_encoder(file if keyless.has_keys(file) else keyless.main_encoder(file))


def as_encoder(file: ModelFile) -> ModelFile:
    """With llama.cpp's names and keys, for an architecture that has an encoder."""
    if not keyless.has_keys(file):
        return keyless.with_keys(file)
    keys = file.metadata
    if keys.architecture not in (*ARCHITECTURES, keyless.CLIP):
        wanted = " or ".join(map(repr, ARCHITECTURES))
        raise keys.error(f"the architecture is {keys.architecture!r:.80}, and a text encoder needs {wanted}")
    if keys.architecture != "mistral3":
        return file
    # llama.cpp now writes Mistral Small 3 as `mistral3`, and used to write the same tensors as `llama`.
    values = {re.sub(r"^mistral3\.", "llama.", key): value for key, value in keys.values.items()}
    return replace(file, metadata=Metadata(keys.path, values | {"general.architecture": "llama"}))


class PackedEncoder(Pretrained):
    """What a model of transformers needs in order to come from a GGUF file. Each family says how it differs."""

    file_architectures: ClassVar[tuple[str, ...]]
    family: ClassVar[Family]  # Its last row is the model's, with or without a projector.

    def trim(self: Any, checkpoint: Checkpoint) -> None:
        """On the meta device, remove the modules that an encoder does without."""

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The compute type of one tensor, in a model whose own is `dtype`."""
        return dtype

    def finish(self: Any) -> None:
        """Once the weights are in."""

    @classmethod
    def from_gguf(cls, source: SourceLike, **options: Any) -> Self:
        refuse_options(options, cls.__name__, takes_projector=len(cls.family) > 1)
        chosen = LoadOptions.of_component(**options)
        with one_snapshot():
            model, checkpoint = checked_encoder(cls, open_encoder(source, chosen.files))
        return filled(model, checkpoint, chosen)

    def check_saved(self, file: ModelFile) -> None:
        checked_encoder(type(self), file)

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A text encoder gives only hidden states. To generate, load the file with load_model.")


def _architecture(kind: Any) -> Architecture:
    return [*kind.family.values()][-1]


def checked_encoder(kind: Any, file: ModelFile) -> tuple[Any, Checkpoint]:
    """An empty model and its tensors, or an error if they do not fit. No weight is read."""
    if file.metadata.architecture not in kind.file_architectures:
        raise file.metadata.error(f"this is not a {kind.__name__}. Load it with load_text_encoder")
    try:
        return _checked(kind, file)
    except (GGUFError, OSError) as error:
        if len(kind.family) == 1 or file.options.projector is not None or any(map(is_vision, file.tensors)):
            raise
        # Most pipelines read only text, so a projector that nobody asked for may not stop them.
        model, checkpoint = _checked(kind, replace(file, options=replace(file.options, projector=False)))
        model.why_no_images = str(error)
        return model, checkpoint


def _checked(kind: Any, file: ModelFile) -> tuple[Any, Checkpoint]:
    used = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_UNUSED)}
    checkpoint = replace(open_checkpoint(replace(file, tensors=used), kind.family, Original())[1], is_encoder=True)
    (model := empty_model(kind, _architecture(kind), checkpoint)).trim(checkpoint)
    check_tensors(model, _architecture(kind), checkpoint)
    model.origin = checkpoint.origin().with_keys({saved.ENCODER_KEY: True, ENCODER_VERSION: VERSION})
    return model, checkpoint


def filled(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> Any:
    dtype_of = partial(model.dtype_of, dtype=options.dtype)
    fill_model(model, _architecture(model), checkpoint, options, dtype_of)
    model.finish()
    model.register_forward_pre_hook(check_before_forward)
    _install_output_hooks(model)
    CompiledCalls.install(model)
    return options.place(model).eval()


def _install_output_hooks(model: PreTrainedModel) -> None:
    """transformers would add these at the first call for `hidden_states`, under a lock that dynamo cannot trace."""
    with contextlib.suppress(ImportError):  # Its earlier releases have no such hooks.
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        maybe_install_capturing_hooks(model)
