"""Loads a file into one of transformers' models, and saves it again still packed."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

import torch
from transformers import PreTrainedModel

from mllama_gguf.loaders import (
    FileOptions,
    Metadata,
    ModelFile,
    SourceLike,
    StoredTensor,
    in_repository,
    one_snapshot,
    open_model,
    saved,
)
from mllama_gguf.packing.options import LoadOptions, refuse_options
from mllama_gguf.packing.pretrained import Pretrained
from mllama_gguf.packing.save import Origin
from mllama_gguf.packing.state_dict import Rename, fill, key_errors
from mllama_gguf.transformers.checkpoint import Settings
from mllama_gguf.transformers.configs import embedding_rows
from mllama_gguf.transformers.names import Names, stored_name

ARCHITECTURES = "llama", "t5encoder", "t5", "qwen3", "qwen2vl", "gemma2", "gemma3", "mistral3"
# Only a saved encoder has this key. Its tensors have transformers' names and values.
VERSION_KEY, VERSION = "mllama-gguf.encoder_version", 1
_UNUSED = "output.", "dec."  # The output matrix, and T5's decoder.


@one_snapshot()
def open_encoder(source: SourceLike, options: FileOptions) -> ModelFile:
    file = open_model(in_repository(source, None, None), options, encoder=True)
    keys = file.metadata
    if keys.architecture not in ARCHITECTURES:
        wanted = " or ".join(map(repr, ARCHITECTURES))
        raise keys.error(f"the architecture is {keys.architecture!r:.80}, and a text encoder needs {wanted}")
    if keys.architecture != "mistral3":
        return file
    # llama.cpp now writes Mistral Small 3 as `mistral3`, and used to write the same tensors as `llama`.
    if keys.get("mistral3.attention.temperature_scale", float, 0.0):
        raise keys.error("its attention is scaled by position, as in Ministral 3, which is not supported")
    values = {re.sub(r"^mistral3\.", "llama.", key): value for key, value in keys.values.items()}
    return replace(file, metadata=Metadata(keys.path, values | {"general.architecture": "llama"}))


class PackedEncoder(Pretrained):
    """What a model of transformers needs in order to come from a GGUF file. Each family says how it differs."""

    file_architectures: ClassVar[tuple[str, ...]]
    names: ClassVar[Names]
    settings: ClassVar[Callable[[ModelFile], Settings]]

    def trim(self: Any) -> None:
        """On the meta device, remove or replace the modules that no file holds as they are."""

    def converted(self, name: str, tensor: StoredTensor) -> StoredTensor:
        """Undoes what llama.cpp's converter did to the values. `name` is the file's."""
        return tensor

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The compute type of one tensor, in a model whose own is `dtype`."""
        return dtype

    def finish(self: Any) -> None:
        """Once the weights are in, make what no file holds."""
        for module in [each for each in self.modules() if hasattr(each, "rotary_emb")]:
            module.rotary_emb = type(module.rotary_emb)(module.config)

    @classmethod
    def from_gguf(cls, source: SourceLike, **options: Any) -> Self:
        refuse_options(options, cls.__name__)
        chosen = LoadOptions.parse(**options)
        return filled(*checked_encoder(cls, open_encoder(source, chosen.files)), chosen)

    def check_saved(self, file: ModelFile) -> None:
        checked_encoder(type(self), file)

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A text encoder gives only hidden states. It has no output matrix to generate with.")


def checked_encoder(kind: Any, file: ModelFile) -> tuple[Any, dict[str, StoredTensor], Rename]:
    """An empty model, its tensors and the way to their names, or an error if they do not fit. No weight is read."""
    keys = file.metadata
    if keys.architecture not in kind.file_architectures:
        raise keys.error(f"this is not a {kind.__name__}. Load it with load_text_encoder")
    if (version := keys.get(VERSION_KEY, int, VERSION)) != VERSION:
        raise keys.error(f"this encoder was saved in format {version}, and this release reads {VERSION}. Upgrade it")
    is_saved = VERSION_KEY in keys.values
    rename: Rename = str if is_saved else partial(stored_name, kind.names)

    embedding = next(module for module, stored in kind.names.items() if stored == "token_embd")
    rows = embedding_rows(file, rename(f"{embedding}.weight"))
    with torch.device("meta"):
        config = kind.config_class(**kind.settings(file))
        config.get_text_config().vocab_size = rows
        (model := kind(config)).trim()
    tensors = file.tensors
    if not is_saved:
        tensors = {name: model.converted(name, each) for name, each in tensors.items() if not name.startswith(_UNUSED)}
    if fault := next(key_errors(model, tensors, rename), None):
        raise keys.tensor_error(*fault)
    model.origin = Origin.read(keys).with_keys({saved.ENCODER_KEY: True, VERSION_KEY: VERSION})
    return model, tensors, rename


def filled(model: Any, tensors: Mapping[str, StoredTensor], rename: Rename, options: LoadOptions) -> Any:
    """Give an empty model its weights and its device. Casting it whole would round the rope frequencies."""
    dtype_of = partial(model.dtype_of, dtype=options.dtype)
    # T5's table of position biases stays dense.
    fill(model, tensors, options.kernels, rename=rename, dtype_of=dtype_of, is_dense=lambda path: "_bias" in path)
    with torch.device("cpu"):
        model.finish()
    model.config.dtype = options.dtype
    _install_output_hooks(model)
    return options.place(model).eval()


def _install_output_hooks(model: PreTrainedModel) -> None:
    """transformers would add these at the first call for `hidden_states`, under a lock that dynamo cannot trace."""
    with contextlib.suppress(ImportError):  # Its earlier releases have no such hooks.
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        maybe_install_capturing_hooks(model)
