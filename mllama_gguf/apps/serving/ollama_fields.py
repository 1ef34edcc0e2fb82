"""The bodies of Ollama's requests."""

import codecs
import functools
import itertools
import math
import re
from abc import abstractmethod
from collections import defaultdict, deque
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from mllama_gguf.apps.serving.failures import APIError, log
from mllama_gguf.apps.serving.fields import (
    MAX_ITEMS,
    MAX_MESSAGES,
    Caller,
    Factor,
    Fields,
    List,
    Logprobs,
    Sampling,
    check_items,
)
from mllama_gguf.apps.serving.ollama_tools import called_name, lower_names, read_call, read_tool
from mllama_gguf.apps.serving.requests import ChatMessage, ChatRequest, ImageSource, Preparer
from mllama_gguf.processing.tokenizer import IMAGE

_RAW_IMAGE = re.compile(rf"\[img-(\d+)\](?:{re.escape(IMAGE)})?")
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_CHUNK_BYTES = 1 << 20
_REPEAT_LAST_N = 64  # Ollama's default.
_WHOLE_NUMBERS = "top_k", "seed", "num_predict", "repeat_last_n"
_DROPPED_SAMPLERS = {"mirostat": (0,), "tfs_z": (0, 1), "typical_p": (0, 1)}  # With the values that turn each off.


class GoFields(Fields):
    """Read as Go reads JSON: names in any case, and what is not Unicode as U+FFFD."""

    @classmethod
    def normalized(cls, given: dict[str, Any]) -> dict[str, Any]:
        return lower_names(given)

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        check_items(body)
        if not body.isascii():  # In chunks, since a whole string may take four bytes a character.
            chunks = (bytes(body[start : start + _CHUNK_BYTES]) for start in range(0, len(body), _CHUNK_BYTES))
            body = b"".join(map(str.encode, codecs.iterdecode(chunks, "utf-8", "replace")))
        body = body.replace(rb"\\", rb"\u005c")  # So that each backslash left begins an escape.
        return cls.model_validate_json(_HALF_A_PAIR.sub(rb"\\ufffd", body, MAX_ITEMS))


@functools.cache
def _log_dropped(name: str) -> None:
    log.warning("A client set %s, which is ignored, as it is by Ollama.", name)


class Options(GoFields, Sampling):
    num_predict: int | None = None
    repeat_penalty: Factor | Literal[0] | None = None  # Clients in Go write 0 for a value that is not set.
    repeat_last_n: int | None = None

    ignored = frozenset(
        {"num_ctx", "num_batch", "num_gpu", "num_thread", "num_keep", "num_gqa", "main_gpu", "draft_num_predict"}
        | {"numa", "low_vram", "f16_kv", "logits_all", "vocab_only", "embedding_only", "use_mmap", "use_mlock"}
        | {"mirostat_eta", "mirostat_tau", "penalize_newline"}
    )

    @classmethod
    def normalized(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = super().normalized(given)
        for name, idle in _DROPPED_SAMPLERS.items():
            if given.pop(name, None) not in (None, *idle):
                _log_dropped(name)
        for name in "top_p", "min_p":
            if isinstance(value := given.get(name), int | float):
                given[name] = min(max(value, 0), 1)
        for name in _WHOLE_NUMBERS:
            if isinstance(value := given.get(name), float) and math.isfinite(value):
                given[name] = int(value)
        return given


class AnswerBody(GoFields, Logprobs, Caller):
    model: str = ""
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: Options = Options()
    keep_alive: float | str = ""
    truncate: bool = True
    tools: List[Annotated[dict[str, Any], AfterValidator(read_tool)]] = Field(default_factory=list)

    ignored = frozenset({"shift", "runner"})  # The context is never shifted: an answer that fills it ends.
    unsupported: ClassVar = {
        **dict.fromkeys(["suffix", "template"], ()),
        **dict.fromkeys(["think", "_debug_render_only", "width", "height", "steps"], (0,)),
    }

    @abstractmethod
    def chat_request(self, preparer: Preparer) -> ChatRequest | None:
        """None if the client only wants the model loaded or unloaded."""

    def _chat_request(self, preparer: Preparer, messages: list[ChatMessage], **more: Any) -> ChatRequest:
        options, keywords, most = self.options, self.options.keywords(), preparer.client.max_length
        if options.seed == -1:
            keywords["seed"] = None
        if options.num_predict:
            keywords["max_new_tokens"] = options.num_predict if options.num_predict > 0 else most
        if self.format != "":
            keywords["json_schema"] = {"type": "object"} if self.format == "json" else self.format
        if options.repeat_penalty:
            keywords["repetition_penalty"] = options.repeat_penalty
        if self.logprobs:
            keywords["logprobs"] = self.alternatives()
        if (window := options.repeat_last_n) is None:
            window = preparer.default("penalty_window", _REPEAT_LAST_N)
        window = most if window < 0 else window
        keywords["tools"] = self.tools
        return ChatRequest(messages, keywords, self.caller(), window, truncate=self.truncate, **more)


class Message(GoFields):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    images: List[str] = Field(default_factory=list)
    tool_calls: List[Annotated[dict[str, Any], AfterValidator(read_call)]] = Field(default_factory=list)
    tool_call_id: Any = None
    tool_name: str = ""

    ignored = frozenset({"thinking"})

    def chat_message(self) -> ChatMessage:
        return ChatMessage(self.role, _with_images(self.images, self.content), self.tool_calls, self.tool_call_id)


class Chat(AnswerBody):
    messages: List[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)

    def chat_request(self, preparer: Preparer) -> ChatRequest | None:
        if not self.messages:
            return None
        _match_results_by_name(self.messages)
        messages = _merged([message.chat_message() for message in self.messages])
        role, parts, calls, _ = messages[-1]
        if len(messages) > 1 and role == "assistant" and not calls and all(isinstance(part, str) for part in parts):
            continuing = any(parts)  # Ollama continues such a message.
            return self._chat_request(preparer, messages if continuing else messages[:-1], continuing=continuing)
        return self._chat_request(preparer, messages)


def _match_results_by_name(messages: list[Message]) -> None:
    """Ollama's clients give a result its tool's name, and seldom an id. It gets that of the first such call."""
    unanswered = defaultdict[str, deque[Any]](deque)
    for index, message in enumerate(messages):
        if message.tool_calls:
            unanswered.clear()
        for place, call in enumerate(message.tool_calls):
            call["id"] = call.get("id") or f"{index}.{place}"
            unanswered[str(called_name(call))].append(call["id"])
        if message.role == "tool" and unanswered[message.tool_name]:
            first = unanswered[message.tool_name].popleft()
            message.tool_call_id = message.tool_call_id or first


def _with_images(images: list[str], text: str) -> list[str | ImageSource]:
    """Each image takes the place of the next [img], and those that find none go first."""
    first, *pieces = text.split("[img]", len(images))
    parts: list[str | ImageSource] = [*map(ImageSource, images[len(pieces) :]), first]
    for image, piece in zip(images, pieces, strict=False):
        parts += [ImageSource(image), piece]
    return parts


def _merged(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Neighbours of one role become one message, unless they are tools' results."""
    merged: list[tuple[str, list[str | ImageSource], list[Any], Any]] = []
    for role, parts, calls, call_id in messages:
        if merged and merged[-1][0] == role != "tool":
            merged[-1][1].extend(["\n\n", *parts])
            merged[-1][2].extend(calls)
        else:
            merged.append((role, list(parts), list(calls), call_id))
    return [ChatMessage(role, _joined(parts), calls, call_id) for role, parts, calls, call_id in merged]


def _joined(parts: list[str | ImageSource]) -> list[str | ImageSource]:
    runs = itertools.groupby(parts, lambda part: isinstance(part, str))
    return [part for is_text, run in runs for part in (["".join(map(str, run))] if is_text else run)]


class Generate(AnswerBody):
    prompt: str = ""
    images: List[str] = Field(default_factory=list)
    system: str = ""
    context: List[int] = Field(default_factory=list)
    raw: bool = False

    unsupported: ClassVar = {**AnswerBody.unsupported, "tools": ()}

    def chat_request(self, preparer: Preparer) -> ChatRequest | None:
        if not (self.prompt or self.images):
            return None
        if not self.raw:
            messages = [ChatMessage("system", [self.system])] * bool(self.system) + [
                ChatMessage("user", _with_images(self.images, self.prompt))
            ]
            return self._chat_request(preparer, messages, earlier=self.context)
        if self.system or self.context:
            raise APIError(400, "A raw prompt takes no system message or context.")
        preparer.check_length(len(self.prompt))
        images = list(map(ImageSource, self.images))
        prompt, marks = _RAW_IMAGE.sub(IMAGE, self.prompt), _RAW_IMAGE.findall(self.prompt)
        if marks != list(map(str, range(len(marks)))) or prompt.count(IMAGE) != len(images):
            raise APIError(
                400, "A raw prompt must place each of its images, in their order: [img-0], [img-1] and so on."
            )
        return self._chat_request(preparer, [ChatMessage("user", images)], raw=[prompt])


class Show(GoFields):
    model: str = ""
    name: str = ""  # What older clients call it.

    ignored = frozenset({"verbose", "system", "template", "options"})


class Pull(Show):
    stream: bool = True

    ignored = frozenset({"insecure", "username", "password"})
