"""A file's vocabulary as one of transformers' tokenizers."""

from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from mllama_gguf.loaders import Metadata
from mllama_gguf.processing.pre_tokenizers import SPLITTINGS
from mllama_gguf.processing.tokenizer import Tokenizer
from mllama_gguf.transformers import pieces


class TekkenTokenizer(PreTrainedTokenizerFast):
    """Plain text is read as for any `llama` file, and a conversation as by Mistral's own tokenizer."""

    __module__ = "mllama_gguf"  # A saved pipeline records it: see `saved_names.py`.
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


def chat_tokenizer(keys: Metadata, vocabulary: Tokenizer, template: Any) -> PreTrainedTokenizerFast:
    """For a model that generates, and so pads on the left. `template` is for a file that has none."""
    roles = {
        "bos": vocabulary.bos_id,
        "eos": vocabulary.eos_id,
        "unk": vocabulary.named_id(keys, "unknown"),
        "pad": vocabulary.pad_id if (pad := vocabulary.named_id(keys, "padding")) is None else pad,
    }
    known = {role: index for role, index in roles.items() if index is not None}
    tokenizer = _padding_left(_wrapped(keys, vocabulary.standalone(keys), **known))
    tokenizer.chat_template = tokenizer.chat_template or template
    return tokenizer


def make_tokenizer(keys: Metadata, *, is_umt5: bool = False) -> PreTrainedTokenizerFast:
    """For a text encoder."""
    architecture = keys.get("general.architecture", str)
    if not architecture.startswith(("t5", "gemma", "qwen")):
        return _llama(keys)
    if architecture.startswith("t5"):
        unigram = pieces.unigram(keys, extra_ids=300 if is_umt5 else 100)
        return _wrapped(keys, unigram, eos=pieces.token_id(keys, "eos", 1), pad=pieces.token_id(keys, "padding", 0))
    if architecture.startswith("gemma"):
        bpe = pieces.bpe(keys)
        roles = {"bos": ("bos", 2), "eos": ("eos", 1), "pad": ("padding", 0)}
        ids = {role: pieces.token_id(keys, *named) for role, named in roles.items()}
        return _padding_left(_wrapped(keys, bpe, **ids))
    bpe, eos = Tokenizer(keys).standalone(keys), pieces.token_id(keys, "eos")
    bpe.normalizer = tokenizers.normalizers.NFC()  # Qwen's, which no key records.
    # Some publishers name another token for padding, and Flux 2 Klein reads the padded positions too.
    named, own = pieces.token_id(keys, "padding", eos), bpe.token_to_id("<|endoftext|>")
    return _wrapped(keys, bpe, eos=eos, pad=named if own is None else own)


def _llama(keys: Metadata) -> PreTrainedTokenizerFast:
    ours = Tokenizer(keys)
    roles = {"bos_token": ours.bos_id, "eos_token": ours.eos_id, "pad_token": ours.eos_id}
    is_tekken = SPLITTINGS.get(keys.get("tokenizer.ggml.pre", str, "default")) == SPLITTINGS["tekken"]
    return (TekkenTokenizer if is_tekken else PreTrainedTokenizerFast)(
        tokenizer_object=ours.standalone(keys),
        split_special_tokens=True,  # A prompt that spells one is only text.
        **_settings(keys, with_template=is_tekken),
        **{role: ours.tokens[token] for role, token in roles.items() if token is not None},
    )


def _wrapped(keys: Metadata, tokenizer: tokenizers.Tokenizer, **roles: int) -> PreTrainedTokenizerFast:
    """Special tokens in the text count, since pipelines spell their templates with them."""
    tokens = {f"{role}_token": tokenizer.id_to_token(index) for role, index in roles.items()}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_settings(keys, with_template=True), **tokens)


def _padding_left(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # The second is what is saved.
    return tokenizer


def _settings(keys: Metadata, *, with_template: bool) -> dict[str, Any]:
    template = with_template and keys.get("tokenizer.chat_template", str, "")
    return {
        "model_max_length": keys.get(f"{keys.get('general.architecture', str)}.context_length", int, 0) or None,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **({"chat_template": template} if template else {}),
    }
