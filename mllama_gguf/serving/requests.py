"""From what a client asks, in neither protocol's terms, to a request for the engine."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from mllama_gguf.engine.client import Client
from mllama_gguf.engine.request import Request
from mllama_gguf.engine.sampling import seeded
from mllama_gguf.errors import LimitError
from mllama_gguf.processing import Prompt
from mllama_gguf.processing.prompt import image_spans
from mllama_gguf.processing.tiling import TiledImage
from mllama_gguf.serving.failures import Failure
from mllama_gguf.serving.images import Access

_LONGEST_TOKEN = 128  # Characters, in Llama 3's vocabulary.
_STAND_IN = TiledImage(torch.empty(0, device="cpu"), 0)


class ImageSource(NamedTuple):
    source: str


class ChatMessage(NamedTuple):
    role: str
    parts: Sequence[str | ImageSource]


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[ChatMessage]
    keywords: Mapping[str, Any]  # The pipeline's, and `seed`.
    penalty_window: int | None = None
    raw: bool = False  # Then there is one message, whose text is the whole prompt.
    earlier: Sequence[int] = ()  # Tokens to put before the prompt.
    continuing: bool = False  # Whether the answer goes on from the last message.

    @property
    def images(self) -> list[ImageSource]:
        return [part for message in self.messages for part in message.parts if isinstance(part, ImageSource)]


@dataclass(frozen=True)
class Preparer:
    client: Client
    max_images: int
    access: Access = field(default_factory=Access)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # The pipeline's keywords and `seed`, from the flags.

    def default(self, name: str, otherwise: Any) -> Any:
        return self.defaults.get(name, self.client.defaults.get(name, otherwise))

    def request(self, chat: ChatRequest) -> Request:
        """With stand-ins for the images, so that what is wrong with the text is found before any is decoded."""
        start = time.perf_counter()
        prompt = self._prompt(chat)
        try:
            self.client.room_after(prompt)
        except LimitError:
            raise self._too_long(f"{len(prompt.ids)} tokens") from None
        self._check_tokens(list(chat.keywords.get("logit_bias", ())), "logit_bias")

        # In both protocols an answer may fill the context.
        keywords = {**self.defaults, "max_new_tokens": self.default("max_new_tokens", self.client.max_length)}
        keywords |= chat.keywords
        for name in "system", "chat_template_kwargs":
            keywords.pop(name, None)
        if (seed := keywords.pop("seed", None)) is not None:
            keywords["generator"] = seeded(seed)
        if chat.continuing and keywords.get("json_schema") is not None:
            raise Failure(400, "An answer in a format cannot continue the assistant's last message.")
        return self.client.requests([prompt], keywords, start=start, penalty_window=chat.penalty_window)[0]

    def check_length(self, characters: int, tokens: int = 0) -> None:
        """What cannot fit is refused before the tokenizer spends minutes on it."""
        if characters > (room := self.client.max_length) * _LONGEST_TOKEN or tokens > room:
            raise self._too_long(f"more than {room} tokens")

    def _prompt(self, chat: ChatRequest) -> Prompt:
        prompter, name = self.client.prompter, "chat_template_kwargs"
        variables = {**self.defaults.get(name, {}), **chat.keywords.get(name, {})}
        text = [part for _, parts in chat.messages for part in parts if isinstance(part, str)]
        characters = sum(map(len, text)) + len(json.dumps(variables))
        self.check_length(characters, len(chat.messages) + len(chat.earlier))
        if (count := len(chat.images)) > self.max_images:
            raise LimitError(f"The request has {count} images, and the limit is {self.max_images}.")
        images: list[Any] = [_STAND_IN] * count

        if chat.raw:
            return prompter.from_raw("".join(text), images)
        messages = [{"role": role, "content": list(map(_part, own))} for role, own in chat.messages]
        prompt = prompter.from_messages(
            messages, images, None, self.default("system", None), variables, chat.continuing
        )
        if not chat.earlier:
            return prompt
        self._check_tokens(chat.earlier, "context")
        tokenizer, ids = prompter.tokenizer, prompt.ids
        ids = [token for token in chat.earlier if token != tokenizer.image_id] + ids[ids[0] == tokenizer.bos_id :]
        return replace(prompt, ids=ids, spans=image_spans(ids, tokenizer.image_id))

    def _check_tokens(self, tokens: Sequence[int], name: str) -> None:
        count = len(self.client.prompter.tokenizer.tokens)
        if not all(0 <= token < count for token in tokens):
            raise Failure(400, f"{name} has a token outside the vocabulary of {count}.", param=name)

    def _too_long(self, length: str) -> Failure:
        message = f"The prompt has {length}, and the limit with its answer is {self.client.max_length}."
        return Failure(
            413, f"{message} Shorten it, or raise --max-length.", param="messages", code="context_length_exceeded"
        )


def _part(part: str | ImageSource) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
