"""The `draft` keyword: what it may be, and whether a draft model fits the model that it drafts for."""

import itertools
import os
from dataclasses import replace
from typing import Literal

from gguf import TokenType

from mllama_gguf.engine.request import Draft
from mllama_gguf.errors import InputError
from mllama_gguf.loaders import FileOptions, SourceLike
from mllama_gguf.mllama.checkpoint import Checkpoint, load_checkpoint
from mllama_gguf.mllama.model import MllamaModel, checked_model, fill_model
from mllama_gguf.packing.options import LoadOptions

DraftSource = SourceLike | Literal[False] | None  # Or "lookup".


def check_draft(draft: object) -> None:
    if not (draft is None or draft is False or (isinstance(draft, str | os.PathLike) and draft != "")):
        raise InputError(f"draft must be a model's source, 'lookup' or False, got {draft!r:.200}.")


def load_draft(draft: DraftSource, target: Checkpoint, options: LoadOptions) -> Draft:
    """A draft model goes whole on the main device. The target's `revision`, `layout` and `projector` are not its."""
    if draft is None or draft is False:
        return draft
    if draft == "lookup":
        return "lookup"
    hub = replace(options.files.hub, revision=None)
    checkpoint = load_checkpoint(draft, FileOptions(False, disable_mmap=options.files.disable_mmap, hub=hub))
    _check_vocabulary(checkpoint, target)
    model = fill_model(checked_model(MllamaModel, checkpoint), checkpoint, options)
    return model.place(replace(options, placement=None))


def _check_vocabulary(draft: Checkpoint, target: Checkpoint) -> None:
    """Only ordinary tokens must match. Llama 3.2 1B lacks the image token, and names some reserved ones otherwise."""
    for index, (own, wanted) in enumerate(itertools.zip_longest(_ordinary_tokens(draft), _ordinary_tokens(target))):
        if own != wanted:
            got, want = ("not an ordinary token" if each is None else f"{each!r:.80}" for each in (own, wanted))
            raise draft.metadata.error(
                f"this draft has another vocabulary than {target.metadata.path}: token {index} is {got} here, and "
                f"{want} there. Use a smaller model of the same family, or draft='lookup'"
            )


def _ordinary_tokens(checkpoint: Checkpoint) -> list[str | None]:
    """By id, with None for the others."""
    tokens = checkpoint.metadata.get_list("tokenizer.ggml.tokens", str)
    types = checkpoint.metadata.get_list("tokenizer.ggml.token_type", int)
    return [token if kind == TokenType.NORMAL else None for token, kind in zip(tokens, types, strict=False)]
