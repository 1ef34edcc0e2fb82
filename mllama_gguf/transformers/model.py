"""`load_model`: transformers' own model, with its processor and its settings for generating."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import transformers
from torch import Tensor

from mllama_gguf.internals import has_own_adapter, unsplit_blocks
from mllama_gguf.loaders import FileOptions, ModelFile, SourceLike, in_repository, one_snapshot, open_model
from mllama_gguf.loaders.sources import open_folder
from mllama_gguf.mllama.layout import parse_layout
from mllama_gguf.mllama.model_index import MODEL_FOLDER, Index
from mllama_gguf.packing.mapped_files import check_before_forward
from mllama_gguf.packing.options import LoadOptions, refuse_keywords
from mllama_gguf.packing.save import SaveOptions, save
from mllama_gguf.transformers.architectures import ARCHITECTURES, Architecture
from mllama_gguf.transformers.checkpoint import MODEL_VERSION, VERSION, Checkpoint, Original
from mllama_gguf.transformers.generation import generation_config, token_ids
from mllama_gguf.transformers.loader import check_tensors, empty_model, fill_model, open_checkpoint
from mllama_gguf.transformers.quantizer import PackedQuantizer, mark_as_packed
from mllama_gguf.transformers.templates import chat_template
from mllama_gguf.transformers.text_only import refuse_images
from mllama_gguf.transformers.tokenizer import chat_tokenizer


def load(
    source: SourceLike,
    *,
    config: SourceLike | None,
    gguf_file: str | None = None,
    subfolder: str | None = None,
    attn_implementation: str | Mapping[str, str] | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    refuse_keywords(options, "model from load_model", "vision_precision")
    chosen = LoadOptions.parse(**options)
    parse_layout(chosen.files.layout)  # A mistake in it is found before a long download.
    with one_snapshot():
        text, original = _open(source, gguf_file, subfolder, config, chosen.files)
        architecture, checkpoint = open_checkpoint(text, ARCHITECTURES[text.metadata.architecture], original)
    tokenizer = _tokenizer(architecture, checkpoint)
    model = _checked_model(architecture, checkpoint, token_ids(tokenizer))
    model.generation_config = generation_config(checkpoint, tokenizer, architecture.sampling)
    processor = architecture.processor(checkpoint, model.config, tokenizer) if architecture.processor else tokenizer

    fill_model(model, architecture, checkpoint, chosen, lambda _: chosen.dtype)
    if attn_implementation is not None:
        model.set_attn_implementation(attn_implementation)
    original = replace(checkpoint.original, chat_template=tokenizer.chat_template)
    mark_as_packed(model, PackedQuantizer(checkpoint.origin(), original), _save_pretrained)
    model.base_model.register_forward_pre_hook(check_before_forward)
    if (image_id := getattr(model.config, "image_token_id", -1)) >= model.config.get_text_config().vocab_size:
        model.loss_function = partial(_loss_without, image_id, model.loss_function)
    if checkpoint.why_no_images:
        refuse_images(model, tokenizer, checkpoint.why_no_images)
    return chosen.place(model, blocks=unsplit_blocks(model)), processor


def processor_of(text: ModelFile) -> Any:
    """What `load_model` would give with the model of this file, or None if it has no vocabulary or no projector."""
    if "tokenizer.ggml.tokens" not in text.metadata.values or text.metadata.architecture not in ARCHITECTURES:
        return None
    architecture, checkpoint = open_checkpoint(text, ARCHITECTURES[text.metadata.architecture], Original())
    if architecture.processor is None:
        return None
    config = getattr(transformers, architecture.model_class).config_class(**architecture.config(checkpoint))
    return architecture.processor(checkpoint, config, _tokenizer(architecture, checkpoint))


def _tokenizer(architecture: Architecture, checkpoint: Checkpoint) -> Any:
    tokenizer = chat_tokenizer(checkpoint.keys, architecture.named_tokens)
    tokenizer.chat_template = _chat_template(architecture, checkpoint)
    return tokenizer


def _open(
    source: SourceLike, gguf_file: str | None, subfolder: str | None, config: SourceLike | None, files: FileOptions
) -> tuple[ModelFile, Original]:
    if pipeline := None if gguf_file else Index.find(source, subfolder, files.hub):
        subfolder = posixpath.join(subfolder or "", MODEL_FOLDER)
    text = open_model(in_repository(source, gguf_file, subfolder), files, transformers=True)
    if pipeline:
        text = replace(text, source=replace(text.source, defaults=pipeline.defaults))
    keys = text.metadata
    if keys.architecture not in ARCHITECTURES:
        wanted = ", ".join(map(repr, ARCHITECTURES))
        advice = ". Load it with load_text_encoder" * keys.architecture.startswith("t5")
        raise keys.error(f"the architecture is {keys.architecture!r:.80}, and load_model needs one of {wanted}{advice}")
    if keys.architecture != "mllama":
        refuse_keywords({"layout": files.layout}, f"{keys.architecture!r} model", "layout")
    original = Original.recorded(keys) if config is None else Original.read(config, text)
    if config is None and MODEL_VERSION in keys.values and (folder := open_folder(source, subfolder, files.hub)):
        original = original.with_processor(folder)
    return text, original


def _checked_model(architecture: Architecture, checkpoint: Checkpoint, ids: Mapping[str, Any]) -> Any:
    model = empty_model(getattr(transformers, architecture.model_class), architecture, checkpoint, **ids)
    check_tensors(model, architecture, checkpoint)
    return model


def _chat_template(architecture: Architecture, checkpoint: Checkpoint) -> Any:
    """The file's comes first, unless it is a tokenizer's that knows no images, or another was saved beside it."""
    keys, given = checkpoint.keys, checkpoint.original.chat_template
    own = keys.get("tokenizer.chat_template", str, "")
    will_do = "{" in own and (not checkpoint.projector or "image" in own)
    if given and (not will_do or MODEL_VERSION in keys.values):
        return given
    return (not will_do and architecture.chat_template) or chat_template(keys)


def _loss_without(token: int, loss: Any, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """An image token that has no logit cannot be predicted."""
    return loss(logits, labels.masked_fill(labels == token, -100), *args, **kwargs)


def _save_pretrained(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """The adapter of `add_adapter` as transformers saves it, or else one GGUF file, still packed."""
    if has_own_adapter(model):
        return type(model).save_pretrained(model, save_directory, **options)
    if options.pop("state_dict", None) is not None:
        raise ValueError("A packed model saves its own weights. Call load_state_dict first, and leave out state_dict=.")
    quantizer, ids = model.hf_quantizer, token_ids(model.config.get_text_config())
    original = replace(quantizer.original, generation=model.generation_config.to_diff_dict())
    origin = quantizer.origin.with_keys({MODEL_VERSION: VERSION} | original.record())

    def check(file: ModelFile) -> None:
        _checked_model(*open_checkpoint(file, ARCHITECTURES[file.metadata.architecture], original), ids)

    return save(model, origin, save_directory, SaveOptions(**options), check=check)
