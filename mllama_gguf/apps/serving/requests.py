"""Turns what a client asks, in either protocol, into requests for the engine."""

import bisect
import hashlib
import itertools
import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from mllama_gguf.apps.serving.exchange import Exchange
from mllama_gguf.apps.serving.failures import APIError, PromptTooLong, TooManyImages, blaming
from mllama_gguf.apps.serving.images import Access
from mllama_gguf.engine.client import MAX_BATCH
from mllama_gguf.engine.request import Request
from mllama_gguf.engine.sampling import seeded
from mllama_gguf.errors import LimitError
from mllama_gguf.mllama.client import Client, pop_tools
from mllama_gguf.processing.messages import Message, in_call_order
from mllama_gguf.processing.prompt import Prompt, TiledImage, image_spans
from mllama_gguf.processing.tools import Tools

_LONGEST_TOKEN = 128  # Characters, in Llama 3's vocabulary.
_PLACEHOLDER = TiledImage(torch.empty(0, device="cpu"), 0)


class ImageSource(NamedTuple):
    source: str


class ChatMessage(NamedTuple):
    role: str
    parts: Sequence[str | ImageSource]
    calls: Sequence[Any] = ()  # Of tools, in OpenAI's shape.
    call_id: Any = None  # Of the call whose result this is.

    def for_pipeline(self) -> Message:
        content = list(map(_part, self.parts))
        return {"role": self.role, "content": content, "tool_calls": self.calls, "tool_call_id": self.call_id}


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[ChatMessage]
    keywords: Mapping[str, Any]  # The pipeline's, and `seed`.
    caller: Sequence[Any]  # What the body tells of who is calling.
    penalty_window: int | None = None
    raw: Sequence[str | Sequence[int]] = ()  # Whole prompts, as text or tokens. `messages` then hold only images.
    earlier: Sequence[int] = ()  # Tokens to put before the prompt.
    continuing: bool = False  # Whether the answer goes on from the last message.
    answers: int = 1  # To each prompt.
    truncate: bool = False  # Whether the oldest turns are dropped if the prompt does not fit.

    @property
    def images(self) -> list[ImageSource]:
        return [part for message in self.messages for part in message.parts if isinstance(part, ImageSource)]

    def shown(self, tools: Tools | None) -> Tools | None:
        return tools.beside_an_image() if tools and self.images else tools


@dataclass(frozen=True)
class Preparer:
    client: Client
    max_images: int
    access: Access = field(default_factory=Access)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # The pipeline's keywords and `seed`, from the flags.

    def default(self, name: str, otherwise: Any) -> Any:
        return self.defaults.get(name, self.client.defaults.get(name, otherwise))

    def requests(self, chat: ChatRequest, exchange: Exchange) -> tuple[list[Request], list[ImageSource]]:
        """The requests have placeholders for the images, so that what is wrong with the text is found first."""
        start = time.perf_counter()
        # In both protocols an answer may fill the context.
        keywords = {**self.defaults, "max_new_tokens": self.default("max_new_tokens", self.client.max_length)}
        keywords |= chat.keywords
        with blaming("tools"):
            offered = pop_tools(keywords, continuing=chat.continuing)
        # The images are opened apart from the prompt, so they must be in its order already.
        order = in_call_order([message.for_pipeline() for message in chat.messages])
        chat = replace(chat, messages=[chat.messages[index] for index in order])
        if (count := chat.answers * max(len(chat.raw), 1)) > MAX_BATCH:
            raise APIError(400, f"The request asks for {count} answers, and the limit is {MAX_BATCH}.", param="n")
        with blaming("messages or prompt"):
            kept, prompts = self._fitted(chat, offered, keywords["max_new_tokens"])
        if tools := kept.shown(offered):
            prompts = [self._with_tools_end(prompt, kept, tools) for prompt in prompts]
        exchange.dropped = {
            "tools": len(offered.functions) if offered and not tools else 0,
            "messages": len(chat.messages) - len(kept.messages),
            "context_tokens": len(chat.earlier) - len(kept.earlier),
            # A context has only the places of its images.
            "images": len(chat.images) - len(kept.images) + chat.earlier.count(self.client.prompter.tokenizer.image_id),
        }
        self._check_tokens(list(chat.keywords.get("logit_bias", ())), "logit_bias")

        for name in "system", "chat_template_kwargs":
            keywords.pop(name, None)
        if (seed := keywords.pop("seed", None)) is not None:
            keywords["generator"] = [seeded(seed + index % chat.answers) for index in range(count)]
        prompts = [prompt for prompt in prompts for _ in range(chat.answers)]
        salt = hashlib.sha256(json.dumps([exchange.sender, chat.caller]).encode()).hexdigest()
        window = self.default("penalty_window", None) if chat.penalty_window is None else chat.penalty_window
        with blaming("schema or sampling options"):
            requests = self.client.requests(
                prompts, keywords, start=start, tools=tools, penalty_window=window, cache_salt=salt
            )
        return requests, kept.images

    def _fitted(self, chat: ChatRequest, tools: Tools | None, new_tokens: int) -> tuple[ChatRequest, list[Prompt]]:
        if chat.truncate:
            with suppress(LimitError):
                return chat, self._prompts(chat, tools)
            chat = self._truncated(chat, tools, min(new_tokens, self.client.max_length // 4))
        try:
            return chat, self._prompts(chat, tools)
        except PromptTooLong as error:
            if tools := chat.shown(tools):
                raise PromptTooLong(f"{error} The tools take {self._tool_tokens(tools)} of its tokens.") from None
            raise

    def _with_tools_end(self, prompt: Prompt, chat: ChatRequest, tools: Tools) -> Prompt:
        """It is where the prompt parts from one with another first question. So a new chat finds the tools cached."""
        opening = list(itertools.takewhile(lambda message: message.role in ("system", "developer"), chat.messages))
        if (other := replace(chat, messages=[*opening, ChatMessage("user", ["?"])], continuing=False)).images:
            return prompt
        pairs = enumerate(zip(prompt.ids, self._templated(other, [], tools).ids, strict=False))
        return replace(prompt, tools_end=next((at for at, (own, its) in pairs if own != its), 0))

    def _tool_tokens(self, tools: Tools) -> str:
        try:
            self.check_length(len(json.dumps(tools.listed)))
        except PromptTooLong:
            return f"more than {self.client.max_length}"
        return str(self.client.tool_tokens(tools))

    def _truncated(self, chat: ChatRequest, tools: Tools | None, room: int) -> ChatRequest:
        """With the most of its latest turns that leave `room` for the answer, or else only the last.

        The last user message always stays. After it, a turn is the assistant's calls with their results.
        """
        roles = [message.role for message in chat.messages]
        questions = [index for index, role in enumerate(roles) if role == "user"]
        if chat.earlier:
            tokenizer = self.client.prompter.tokenizer
            bos = chat.earlier[: chat.earlier[0] == tokenizer.bos_id]
            cuts = [index for index, token in enumerate(chat.earlier, 1) if token in tokenizer.stop_ids]
            cuts = sorted({*cuts, len(chat.earlier)})
        else:
            cuts = questions or [0]
            last_result = max((index for index, role in enumerate(roles) if role == "tool"), default=0)
            cuts = cuts + [at for at in range(cuts[-1] + 1, last_result) if roles[at] == "assistant" != roles[at - 1]]

        def after(cut: int) -> ChatRequest:
            if chat.earlier:
                return replace(chat, earlier=[*bos, *chat.earlier[cut:]])
            kept = [index for index in range(cut) if roles[index] in ("system", "developer") or index in questions[-1:]]
            return replace(chat, messages=[*(chat.messages[index] for index in kept), *chat.messages[cut:]])

        def fits(cut: int) -> bool:
            try:
                return self.client.room_after(self._prompts(after(cut), tools)[0]) >= room
            except LimitError:
                return False

        # The tools come back when the last image goes, so a later cut may be the longer.
        imageless = bisect.bisect_left(cuts, True, key=lambda cut: not after(cut).images)
        for alike in cuts[:imageless], cuts[imageless:]:
            if (index := bisect.bisect_left(alike, True, key=fits)) < len(alike):
                return after(alike[index])
        return after(cuts[-1])

    def check_length(self, characters: int, tokens: int = 0) -> None:
        """What cannot fit is refused before the tokenizer spends minutes on it."""
        if characters > (room := self.client.max_length) * _LONGEST_TOKEN or tokens > room:
            raise self._too_long(f"more than {room} tokens")

    def _prompts(self, chat: ChatRequest, tools: Tools | None) -> list[Prompt]:
        """Raises `LimitError` for what is too long, or has too many images."""
        if (count := len(chat.images)) > self.max_images:
            raise TooManyImages(f"The request has {count} images, and the limit is {self.max_images}.")
        images: list[Any] = [_PLACEHOLDER] * count
        if chat.raw:
            return [self._within_length(self._raw(each, images)) for each in chat.raw]
        return [self._within_length(self._templated(chat, images, chat.shown(tools)))]

    def _within_length(self, prompt: Prompt) -> Prompt:
        if len(prompt.ids) >= self.client.max_length:
            raise self._too_long(f"{len(prompt.ids)} tokens")
        return prompt

    def _raw(self, given: str | Sequence[int], images: list[Any]) -> Prompt:
        if isinstance(given, str):
            self.check_length(len(given))
            return self.client.prompter.from_raw(given, images)
        self._check_tokens(given, "prompt")
        return self.client.prompter.from_token_ids(list(given), images)

    def _templated(self, chat: ChatRequest, images: list[Any], tools: Tools | None) -> Prompt:
        prompter, name = self.client.prompter, "chat_template_kwargs"
        variables = {**self.defaults.get(name, {}), **chat.keywords.get(name, {})}
        text = [part for message in chat.messages for part in message.parts if isinstance(part, str)]
        values = variables, tools and tools.listed, [message.calls for message in chat.messages if message.calls]
        self.check_length(sum(map(len, text)) + len(json.dumps(values)), len(chat.messages) + len(chat.earlier))
        messages = [message.for_pipeline() for message in chat.messages]
        system = self.default("system", None)
        prompt = prompter.from_messages(messages, images, None, system, variables, chat.continuing, tools)
        if not chat.earlier:
            return prompt
        self._check_tokens(chat.earlier, "context")
        tokenizer, ids = prompter.tokenizer, prompt.ids
        ids = [token for token in chat.earlier if token != tokenizer.image_id] + ids[ids[0] == tokenizer.bos_id :]
        return replace(prompt, ids=ids, spans=image_spans(ids, tokenizer.image_id))

    def _check_tokens(self, tokens: Sequence[int], name: str) -> None:
        count = len(self.client.prompter.tokenizer.tokens)
        if not all(0 <= token < count for token in tokens):
            raise APIError(400, f"{name} has a token outside the vocabulary of {count}.", param=name)

    def _too_long(self, length: str) -> PromptTooLong:
        message = f"The prompt has {length}, and the limit with its answer is {self.client.max_length}."
        return PromptTooLong(f"{message} Shorten it, or raise --max-length.")


def _part(part: str | ImageSource) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
