"""`processor.tokenizer`: the file's tokenizer under transformers' names."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

from mllama_gguf.errors import USE_LOAD_MODEL, InputError, not_imitated, warn_of_loss
from mllama_gguf.loaders.atomic import replacing
from mllama_gguf.mllama.prompter import Prompter
from mllama_gguf.paths import typed_path
from mllama_gguf.processing.chat import encode_chat
from mllama_gguf.processing.images import ImageLike
from mllama_gguf.processing.messages import read_turns
from mllama_gguf.processing.padding import ModelInputs, Padding
from mllama_gguf.processing.tokenizer import Tokenizer
from mllama_gguf.processing.tools import Tools

_OF_PADDING = frozenset(each.name for each in fields(Padding))


class FixedSettings:
    """transformers' classes have many more settings, and assigning one of those here would do nothing."""

    settings: ClassVar[tuple[str, ...]]

    def __getattr__(self, name: str) -> NoReturn:
        raise not_imitated(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.settings and not name.startswith("_"):
            raise AttributeError(
                f"Cannot set {name!r} on {type(self).__name__}, only {', '.join(self.settings)}. {USE_LOAD_MODEL}"
            )
        super().__setattr__(name, value)


class _TokenId:
    """One of the ids of the file's tokenizer, from which prompts and chat templates take it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tokenizer: Any, owner: type) -> Any:
        return self if tokenizer is None else getattr(tokenizer.backend, self._name)

    def __set__(self, tokenizer: Any, token: int) -> None:
        if _checked(token := _listed(token)) >= len(tokenizer):
            raise InputError(f"The vocabulary has no token {token}, and packed embeddings cannot grow.")
        setattr(tokenizer.backend, self._name, token)


class _NamedToken:
    """`pad_token` for `pad_token_id`, and so on. Setting either sets both."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._id = f"{name}_id"

    def __get__(self, tokenizer: Any, owner: type) -> Any:
        if tokenizer is None:
            return self
        return None if (token := getattr(tokenizer, self._id)) is None else tokenizer.convert_ids_to_tokens(token)

    def __set__(self, tokenizer: Any, token: str) -> None:
        if (found := tokenizer.convert_tokens_to_ids(token)) is None:
            raise InputError(f"The vocabulary has no token {token!r:.80}, and packed embeddings cannot grow.")
        setattr(tokenizer, self._id, found)


class HfTokenizer(FixedSettings):
    """As in transformers, text that spells a special token is that token, except in the messages of a chat."""

    bos_token, eos_token, pad_token = _NamedToken(), _NamedToken(), _NamedToken()
    bos_token_id, eos_token_id = _TokenId("bos_id"), _TokenId("end_of_turn_id")
    settings = (
        "padding_side",
        "chat_template",
        *(f"{role}_token{end}" for role in ("bos", "eos", "pad") for end in ("", "_id")),
    )

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self.pad_token_id, self.padding_side = self.backend.pad_id, "left"

    @property
    def backend(self) -> Tokenizer:
        return self._prompter.tokenizer

    @property
    def chat_template(self) -> str | None:
        return self._prompter.template or None

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self._prompter.template = self._prompter.keys["tokenizer.chat_template"] = template or ""

    @property
    def all_special_ids(self) -> list[int]:
        return [token for token in self.backend.special.values() if not self.backend.token_bytes(token)]

    @property
    def vocab_size(self) -> int:
        """Without the special tokens."""
        return len(self) - len(self.backend.special)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the chat template, where `convert --lora` finds it. The vocabulary stays in the GGUF file."""
        if self.chat_template:
            with replacing(typed_path(save_directory) / "chat_template.jinja") as file:
                file.write(self.chat_template.encode())

    def __len__(self) -> int:
        return len(self.backend.tokens)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.backend.tokens)}

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        """None for one that the vocabulary lacks."""
        return self._ids.get(tokens) if isinstance(tokens, str) else list(map(self._ids.get, tokens))

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        if isinstance(ids := _listed(ids), list):
            return list(map(self.convert_ids_to_tokens, ids))
        return self.backend.tokens[ids] if _checked(ids) < len(self) else None

    def tokenize(self, text: str) -> list[str]:
        return self.convert_ids_to_tokens(self.backend.encode_raw(text))

    def __call__(self, text: str | Sequence[str], *, add_special_tokens: bool = True, **padding: Any) -> ModelInputs:
        """`input_ids` and `attention_mask`, as lists unless `return_tensors="pt"`. The keywords are the processor's."""
        bos = [self.backend.bos_id] if add_special_tokens and self.backend.adds_bos else []
        rows = [[*(each for each in bos if each is not None), *self.backend.encode_raw(row)] for row in texts(text)]
        return self._batch(rows, padding, single=isinstance(text, str))

    def encode(self, text: str, add_special_tokens: bool = True, **padding: Any) -> Any:
        return self(text, add_special_tokens=add_special_tokens, **padding).input_ids

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **ignored: Any) -> Any:
        """A string, or for a batch a list of them. Spaces are never cleaned up."""
        if unknown := sorted(ignored.keys() - {"clean_up_tokenization_spaces"}):
            raise TypeError(f"decode() got an unexpected keyword argument {unknown[0]!r}")
        ids = listed if isinstance(listed := _listed(token_ids), list) else [listed]
        if ids and isinstance(ids[0], list):
            return [self.decode(row, skip_special_tokens) for row in ids]
        spell = self.backend.token_bytes if skip_special_tokens else self.backend.spelling
        return b"".join(spell(_checked(token)) for token in ids).decode(errors="replace")

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = False, **ignored: Any) -> list[str]:
        return [self.decode(row, skip_special_tokens, **ignored) for row in sequences]

    def apply_chat_template(
        self, conversation: Any, *, tokenize: bool = True, return_dict: bool = True, **options: Any
    ) -> Any:
        """As the processor's, but for its defaults, and that no image is opened."""
        chats = Chats.encode(self._prompter, conversation, **options)
        if not tokenize:
            return chats.text(self.backend)
        inputs = self._batch(chats.rows, chats.padding, single=chats.single)
        return inputs if return_dict else inputs.input_ids

    def _batch(self, rows: list[list[int]], options: Mapping[str, Any], *, single: bool) -> ModelInputs:
        padding = padding_of(self, options)
        inputs = padding.batch(rows, self.pad_token_id)
        if single and padding.return_tensors is None:
            return ModelInputs({name: row for name, (row,) in inputs.items()})
        return inputs


def padding_of(tokenizer: HfTokenizer, options: Mapping[str, Any]) -> Padding:
    _check_keywords(options)
    return Padding(**{**options, "padding_side": options.get("padding_side") or tokenizer.padding_side})


def _check_keywords(options: Iterable[str]) -> None:
    if unknown := sorted(set(options) - _OF_PADDING):
        raise TypeError(f"Tokenizing got an unexpected keyword argument {unknown[0]!r}. {USE_LOAD_MODEL}")


def texts(text: object) -> list[str]:
    if not is_text(text):
        raise InputError(f"text must be a string or a list of at least one, got {text!r:.200}.")
    return [text] if isinstance(text, str) else list(text)  # type: ignore[call-overload]


def is_text(value: object) -> bool:
    rows = value if isinstance(value, list | tuple) else [value]
    return bool(rows) and all(isinstance(row, str) for row in rows)


class Chats(NamedTuple):
    """What `apply_chat_template` was given, with the template applied."""

    rows: list[list[int]]
    images: list[list[ImageLike | None]]  # None for an image part that carries none.
    single: bool
    padding: dict[str, Any]

    @classmethod
    def encode(
        cls,
        prompter: Prompter,
        conversation: Any,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        tools: Any = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> "Chats":
        if add_generation_prompt and continue_final_message:
            raise InputError("Give add_generation_prompt or continue_final_message, not both.")
        if others.pop("return_assistant_tokens_mask", False):
            raise InputError(f"return_assistant_tokens_mask is not supported. {USE_LOAD_MODEL}")
        _check_keywords((processor_kwargs or {}).keys() - {"add_special_tokens"})
        others |= processor_kwargs or {}
        others.pop("add_special_tokens", None)  # The template writes them.
        padding = {name: others.pop(name) for name in others.keys() & _OF_PADDING}
        variables = {name: value for name, value in others.items() if value is not None}
        single = not (isinstance(conversation, list | tuple) and conversation and isinstance(conversation[0], list))
        how = prompter.tokenizer, chat_template or prompter.template, variables, continue_final_message
        chats, offered = cls([], [], single, padding), Tools.parse(tools, None)
        for turns, carried in map(read_turns, [conversation] if single else conversation):
            chats.images.append([image for own in carried for image in own])
            if chats.images[-1]:
                prompter.vision()  # Its error is clearer than a template's.
            chats.rows.append(encode_chat(turns, *how, add_generation_prompt=add_generation_prompt, tools=offered))
        return chats

    def text(self, tokenizer: Tokenizer) -> str | list[str]:
        rendered = [b"".join(map(tokenizer.spelling, row)).decode(errors="replace") for row in self.rows]
        special = frozenset(tokenizer.special.values())

        def count(ids: list[int]) -> int:
            return sum(token in special for token in ids)

        if any(count(tokenizer.encode_raw(text)) > count(row) for text, row in zip(rendered, self.rows, strict=True)):
            warn_of_loss(
                "A message spells a special token, which it will become when this string is tokenized. "
                "apply_chat_template(..., tokenize=True) keeps it text."
            )
        return rendered[0] if self.single else rendered


def _listed(ids: Any) -> Any:
    """Tensors and arrays, at any depth, as lists and numbers."""
    if hasattr(ids, "tolist"):
        return ids.tolist()
    return list(map(_listed, ids)) if isinstance(ids, list | tuple) else ids


def _checked(token: object) -> int:
    if not isinstance(token, int) or token < 0:
        raise InputError(f"A token id is a whole number, 0 or more, got {token!r:.80}.")
    return token
