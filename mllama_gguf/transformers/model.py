"""`load_model`: builds what a table of `architectures.py` describes, and fills it through `packing/`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders import ModelFile, SourceLike, in_repository, one_snapshot, open_model
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.projector import OtherArchitecture, check_width, open_projector
from mllama_gguf.loaders.sources.names import model_name
from mllama_gguf.packing.options import LoadOptions, refuse_options
from mllama_gguf.packing.state_dict import fill, key_errors
from mllama_gguf.processing.tokenizer import Tokenizer
from mllama_gguf.transformers import configs
from mllama_gguf.transformers.architectures import ARCHITECTURES, Architecture
from mllama_gguf.transformers.checkpoint import Checkpoint, Original
from mllama_gguf.transformers.names import stored_name
from mllama_gguf.transformers.quantizer import mark_as_packed
from mllama_gguf.transformers.tokenizer import chat_tokenizer


def load(source: SourceLike, config: SourceLike | None, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """Every check comes before the weights are read."""
    refuse_options(options, "model from load_model", takes_projector=True)
    chosen = LoadOptions.parse(**options)
    architecture, checkpoint = _open(source, config, chosen)
    keys, original = checkpoint.text.metadata, checkpoint.original
    vocabulary = Tokenizer(keys)
    tokenizer = chat_tokenizer(keys, vocabulary, original.chat_template)

    model = _empty_model(architecture, checkpoint, tokenizer, chosen.dtype)
    model.generation_config = GenerationConfig.from_dict(
        configs.generation(keys, tokenizer, vocabulary.stop_ids, original.generation)
    )
    processor = architecture.processor(checkpoint, model.config, tokenizer) if architecture.processor else tokenizer
    for prepare in architecture.before_fill:
        prepare(model, checkpoint)
    rename = partial(stored_name, architecture.names)
    if fault := next(key_errors(model, checkpoint.tensors, rename), None):
        raise checkpoint.keys_of(fault[0]).tensor_error(*fault)

    fill(model, checkpoint.tensors, chosen.kernels, rename=rename, dtype_of=lambda _: chosen.dtype)
    for finish in architecture.after_fill:
        finish(model)
    mark_as_packed(model)
    return chosen.place(model), processor


@one_snapshot()
def _open(source: SourceLike, config: SourceLike | None, options: LoadOptions) -> tuple[Architecture, Checkpoint]:
    text = open_model(in_repository(source, None, None), options.files)
    keys = text.metadata
    if keys.architecture not in ARCHITECTURES:
        wanted = " or ".join(map(repr, ARCHITECTURES))
        advice = ". Load it with MllamaPipeline.from_single_file" * (keys.architecture == "mllama")
        raise keys.error(f"the architecture is {keys.architecture!r:.80}, and load_model needs {wanted}{advice}")
    original = Original() if config is None else Original.read(config, text)

    projector = open_projector(text, partial(_with_projector, text))
    if not isinstance(projector, str):
        return _with_projector(text, projector), Checkpoint(text, projector, original, text.tensors | projector.tensors)
    family = ARCHITECTURES[keys.architecture]
    takes_images = any(each.image_tokens and not _lacking_token(text, each) for each in family.values())
    stock = (model_name(each.name) in ("", "model") for each in text.source.projectors())  # As LLaVA's is named.
    if options.files.projector is None and (takes_images or any(stock)):
        warn_of_loss(projector)  # A tokenizer would drop an image without a word.
    return family[None], Checkpoint(text, None, original, dict(text.tensors))


def _with_projector(text: ModelFile, projector: GGUFFile) -> Architecture:
    """The model that the two files make, or an error if they make none."""
    keys, family = projector.metadata, ARCHITECTURES[text.metadata.architecture]
    if keys.architecture != "clip":
        raise OtherArchitecture(f"{keys.path}: this projector is for {keys.architecture!r:.80}, and not 'clip'.")
    if (kind := keys.get("clip.projector_type", str)) not in family:
        known = " or ".join(repr(each) for each in family if each)
        raise keys.error(f"the projector's type is {kind!r:.80}, and load_model needs {known}")
    check_width(projector, family[kind].projector_output, text)
    if token := _lacking_token(text, family[kind]):
        raise keys.error(f"this projector is for another model: {text.metadata.path.name} has no token {token}")
    return family[kind]


def _lacking_token(text: ModelFile, architecture: Architecture) -> str | None:
    tokens = text.metadata.get_list("tokenizer.ggml.tokens", str)
    return next((token for token in architecture.image_tokens if token not in tokens), None)


def _empty_model(architecture: Architecture, checkpoint: Checkpoint, tokenizer: Any, dtype: torch.dtype) -> Any:
    kind: Any = architecture.model_class
    config = kind.config_class(**architecture.config(checkpoint))
    config.get_text_config().update(configs.token_ids(tokenizer))
    with torch.device("meta"):
        model = kind(config)
    for each in config, *(getattr(config, name) for name in config.sub_configs):
        each.dtype = dtype
    return model
