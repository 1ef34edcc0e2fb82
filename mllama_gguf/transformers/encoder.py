"""Loads a file into one of transformers' models, and saves it again still packed."""

import contextlib
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import torch
from transformers import PreTrainedModel

from mllama_gguf.diffusion import packed
from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import FileOptions, SourceLike, StoredTensor, in_repository, saved
from mllama_gguf.mllama.checkpoint import Checkpoint, load_checkpoint
from mllama_gguf.packing.options import LoadOptions, component_options
from mllama_gguf.transformers.names import VERSION, VERSION_KEY, Names, is_saved


class PackedEncoder(PreTrainedModel):
    """What a model of transformers needs in order to come from a GGUF file. Each family says how it differs."""

    file_architectures: ClassVar[tuple[str, ...]]
    names: ClassVar[Names]
    file_keys: dict[str, Any]  # Those that `save_pretrained` writes.

    @classmethod
    def empty(cls, checkpoint: Checkpoint, vocab_size: int) -> Self:
        """The model that the keys describe. It is called on the meta device."""
        raise NotImplementedError

    def converted(self, name: str, tensor: StoredTensor) -> StoredTensor:
        """Undoes what llama.cpp's converter did to the values."""
        return tensor

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The compute type of one tensor, in a model whose own is `dtype`."""
        return dtype

    def finish(self) -> None:
        """Once the weights are in, make what no file holds."""

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, pretrained_model_name_or_path: SourceLike, *, subfolder: str | None = None, **options: Any
    ) -> Self:
        """Load what `save_pretrained` wrote."""
        packed.check_options(options := component_options(options), cls.__name__)
        chosen = LoadOptions.parse(**options)
        source = in_repository(pretrained_model_name_or_path, None, subfolder)
        return filled(*fitting_encoder(cls, load_checkpoint(source, chosen.files, encoder=True)), chosen)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:  # type: ignore[override]
        """Write the weights, still packed."""
        keys = self.file_keys | {saved.ENCODER_KEY: True, VERSION_KEY: VERSION}
        packed.save(self, keys, save_directory, options, partial(_check_saved, type(self)))

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A text encoder gives only hidden states. It has no output matrix to generate with.")


Encoder = TypeVar("Encoder", bound=PackedEncoder)


def fitting_encoder(kind: type[Encoder], checkpoint: Checkpoint) -> tuple[Encoder, dict[str, StoredTensor]]:
    """An empty model and the tensors for it, or an error if they do not fit. No weight is read."""
    keys, architecture = checkpoint.metadata, checkpoint.architecture
    if architecture not in kind.file_architectures:
        raise keys.error(f"this is not a {kind.__name__}. Load it with load_text_encoder")
    tensors = kind.names.renamed(checkpoint)

    def error(name: str, cause: str) -> GGUFError:
        return checkpoint.tensor_error(kind.names.stored_name(checkpoint, name), cause)

    if (embedding := f"{kind.names.outer['token_embd']}.weight") not in tensors:
        raise error(embedding, "is missing")
    if (rows := tensors[embedding].shape[0]) < len(keys.get_list("tokenizer.ggml.tokens", str, [])):
        raise error(embedding, f"has {rows} rows, too few for the vocabulary")
    with torch.device("meta"):
        model = kind.empty(checkpoint, rows)
    if misfit := next(packed.misfits(model, tensors), None):
        raise error(*misfit)

    wanted = "general.architecture", "general.name", "general.license", "general.file_type", "tokenizer."
    model.file_keys = keys.starting_with(*wanted, f"{architecture}.")
    if not is_saved(checkpoint):
        tensors = {name: model.converted(name, tensor) for name, tensor in tensors.items()}
    return model, tensors


def filled(model: Encoder, tensors: Mapping[str, StoredTensor], options: LoadOptions) -> Encoder:
    """Give an empty model its weights and its device. Casting it whole would round the rope frequencies."""
    dtype_of = partial(model.dtype_of, dtype=options.dtype)
    packed.fill(model, tensors, options.kernels, dtype_of, lambda path: path.endswith("relative_attention_bias"))
    with torch.device("cpu"):
        model.finish()
    model.config.dtype = options.dtype
    _install_output_hooks(model)
    packed.move(model, options)
    return model.eval()


def _install_output_hooks(model: PreTrainedModel) -> None:
    """transformers would add these at the first call for `hidden_states`, under a lock that dynamo cannot trace."""
    with contextlib.suppress(ImportError):  # Its earlier releases have no such hooks.
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        maybe_install_capturing_hooks(model)


def _check_saved(kind: type[PackedEncoder], path: Path) -> None:
    """What is saved must load."""
    try:
        # Not mapped: an error would keep the map, and Windows could not delete the file.
        fitting_encoder(kind, load_checkpoint(path, FileOptions(disable_mmap=True), encoder=True))
    except GGUFError as error:
        raise ValueError(f"Cannot save an encoder whose layers were changed: {str(error).partition(': ')[2]}") from None
