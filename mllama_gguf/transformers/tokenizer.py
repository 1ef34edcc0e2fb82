"""A file's vocabulary as one of transformers' tokenizers."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from mllama_gguf.loaders import Metadata
from mllama_gguf.packing.remote_code import SavedWithModule
from mllama_gguf.processing.tokenizer import Tokenizer, named_id
from mllama_gguf.transformers import pieces, templates


class TekkenTokenizer(SavedWithModule, PreTrainedTokenizerFast):
    """Plain text is read as for any `llama` file, and a conversation as by Mistral's own tokenizer."""

    chat_padding_side = "left"
    pad_token: Any

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        """The template's special tokens count, and padding is `<pad>`: Flux 2 reads the states there too."""
        before = self.split_special_tokens, self.padding_side, self.pad_token
        self.split_special_tokens, self.padding_side = False, self.chat_padding_side
        if "<pad>" in self.get_added_vocab():
            self.pad_token = "<pad>"
        try:
            return super().apply_chat_template(*args, **kwargs)
        finally:
            self.split_special_tokens, self.padding_side, self.pad_token = before


def chat_tokenizer(keys: Metadata, named: Mapping[str, str]) -> PreTrainedTokenizerFast:
    """For a model that generates. `named` are tokens that a processor reads from it, by their attributes."""
    if keys.architecture.startswith("qwen"):
        # It pads on the right, as published: diffusers' pipelines cut a fixed number of tokens off the left.
        return _qwen(keys)
    if keys.architecture.startswith("gemma") and keys.get("tokenizer.ggml.model", str) != "gpt2":
        return _gemma(keys, named)
    ours, pad = Tokenizer(keys), named_id(keys, "padding")
    roles = {"bos": ours.bos_id, "eos": ours.eos_id, "unk": named_id(keys, "unknown")}
    roles["pad"] = ours.pad_id if pad is None else pad
    known = {role: index for role, index in roles.items() if index is not None}
    return _padding_left(_wrapped(keys, ours.standalone(keys), known, named))


def make_tokenizer(keys: Metadata, *, is_umt5: bool = False) -> PreTrainedTokenizerFast:
    """For a text encoder."""
    if keys.architecture.startswith("t5"):
        roles = {"eos": pieces.token_id(keys, "eos", 1), "pad": pieces.token_id(keys, "padding", 0)}
        return _wrapped(keys, pieces.unigram(keys, extra_ids=300 if is_umt5 else 100), roles, {})
    return chat_tokenizer(keys, {}) if keys.architecture.startswith(("gemma", "qwen")) else _llama(keys)


def _gemma(keys: Metadata, named: Mapping[str, str]) -> PreTrainedTokenizerFast:
    bpe, roles = pieces.bpe(keys), {"bos": ("bos", 2), "eos": ("eos", 1), "pad": ("padding", 0)}
    # A converter that reads only the SentencePiece model takes these for text.
    markers = (f"<{end}_of_{what}>" for end in ("start", "end") for what in ("turn", "image"))
    bpe.add_special_tokens([each for each in markers if bpe.token_to_id(each) is not None])
    ids = {role: pieces.token_id(keys, *recorded) for role, recorded in roles.items()}
    return _padding_left(_wrapped(keys, bpe, ids, named))


def _qwen(keys: Metadata) -> PreTrainedTokenizerFast:
    bpe, eos = Tokenizer(keys).standalone(keys), pieces.token_id(keys, "eos")
    bpe.normalizer = tokenizers.normalizers.NFC()  # No key records it.
    # Some publishers name another token for padding, and Flux 2 Klein reads the padded positions too.
    named, own = pieces.token_id(keys, "padding", eos), bpe.token_to_id("<|endoftext|>")
    return _wrapped(keys, bpe, {"eos": eos, "pad": named if own is None else own}, {})


def _llama(keys: Metadata) -> PreTrainedTokenizerFast:
    ours = Tokenizer(keys)
    roles = {"bos_token": ours.bos_id, "eos_token": ours.eos_id, "pad_token": ours.eos_id}
    is_tekken = templates.is_tekken(keys)
    return (TekkenTokenizer if is_tekken else PreTrainedTokenizerFast)(
        tokenizer_object=ours.standalone(keys),
        split_special_tokens=True,  # A prompt that spells one is only text.
        **_settings(keys, with_template=is_tekken),
        **{role: ours.tokens[token] for role, token in roles.items() if token is not None},
    )


def _wrapped(
    keys: Metadata, tokenizer: tokenizers.Tokenizer, roles: Mapping[str, int], named: Mapping[str, str]
) -> PreTrainedTokenizerFast:
    """Special tokens in the text count, since pipelines spell their templates with them."""
    tokens = {f"{role}_token": tokenizer.id_to_token(index) for role, index in roles.items()} | dict(named)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_settings(keys, with_template=True), **tokens)


def _padding_left(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # The second is what is saved.
    return tokenizer


def _settings(keys: Metadata, *, with_template: bool) -> dict[str, Any]:
    template = with_template and templates.chat_template(keys)
    return {
        "model_max_length": keys.get(f"{keys.get('general.architecture', str)}.context_length", int, 0) or None,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **({"chat_template": template} if template else {}),
    }
