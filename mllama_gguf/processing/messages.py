"""Reads a conversation in the transformers or OpenAI format."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mllama_gguf.errors import InputError
from mllama_gguf.processing.images import ImageLike
from mllama_gguf.processing.tools import ToolCall

Message = Mapping[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "ipython",
    "ipython": "ipython",
}
_PART_TYPES = "text", "image", "image_url"


class JsonText(str):
    """A tool's result that was not text. A template that can write the value by itself is given that."""


class Turn(NamedTuple):
    role: str
    parts: list[str | None]  # None is the place of an image.
    calls: Sequence[ToolCall] = ()


def read_messages(
    messages: Sequence[Message], images: Sequence[ImageLike], system: str | None
) -> tuple[list[Turn], list[ImageLike]]:
    """The turns, and the image for each of their places in order.

    `images` fill the image parts that carry no image. With no such part they open the last user turn.
    """
    turns, carried = read_turns(messages)
    if system and turns[0].role == "system":
        raise InputError("The messages already start with a system message. Leave out that one, or system=.")

    empty = sum(image is None for own in carried for image in own)
    if images and not empty:
        last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=None)
        if last is None:
            raise InputError("An image needs a user message to go with.")
        turns[last].parts[:0] = [None] * len(images)
        carried[last][:0] = images
    elif empty != len(images):
        raise InputError(f"The messages have places for {empty} images, but {len(images)} were given.")
    spare, order = iter(images), in_call_order(messages)
    filled = [[next(spare) if image is None else image for image in own] for own in carried]
    first = [_read_message({"role": "system", "content": system})[0]] if system else []
    return first + [turns[index] for index in order], [image for index in order for image in filled[index]]


def in_call_order(messages: Sequence[Message]) -> list[int]:
    """The messages' indices, with tools' results in the order of their calls, since the model is shown no ids.

    The results of one message's calls trade places, unless one of them has no known id. A result that comes after
    later calls moves up to its own.
    """
    calls, latest = dict[str, tuple[int, int]](), -1  # By id: the message, and the place among its calls.
    results = defaultdict[int, list[tuple[int, int]]](list)  # By message: each result's call's place, and its index.
    positions = [(index, index) for index in range(len(messages))]
    for index, message in enumerate(messages):
        if made := message.get("tool_calls"):
            latest = index
            calls |= {str(call["id"]): (index, at) for at, call in enumerate(made) if call.get("id") is not None}
        elif _ROLES[message["role"]] == "ipython":
            caller, place = calls.get(str(message.get("tool_call_id")), (latest, -1))
            results[caller].append((place, index))
            if caller != latest:
                positions[index] = caller, index
    for own in results.values():
        if min(own)[0] >= 0:
            for (_, index), position in zip(sorted(own), sorted(positions[index] for _, index in own), strict=True):
                positions[index] = position
    return sorted(range(len(messages)), key=positions.__getitem__)


def read_turns(messages: Sequence[Message]) -> tuple[list[Turn], list[list[ImageLike | None]]]:
    """The turns, and for each the images that its parts carry."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one {'role': ..., 'content': ...}.")
    read = list(map(_read_message, messages))
    return [turn for turn, _ in read], [images for _, images in read]


def _read_message(message: Message) -> tuple[Turn, list[ImageLike | None]]:
    if not isinstance(message, Mapping) or message.get("role") not in tuple(_ROLES):
        raise InputError(f"A message is a mapping whose role is one of {', '.join(_ROLES)}, got {message!r:.200}.")
    if message.get("images"):
        raise InputError("A message's 'images' is not supported. Put text and images in its 'content'.")
    calls = message.get("tool_calls") or ()
    if calls and not (message["role"] == "assistant" and isinstance(calls, list | tuple)):
        raise InputError("Only the assistant's messages have tool_calls, which are a list.")
    content = message.get("content") or [] if calls else message.get("content")
    if _ROLES[message["role"]] == "ipython" and _is_data(content):
        content = _json_text(content)
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple):
        raise InputError(f"A message's content is a string or a list of parts, got {content!r:.200}.")

    turn, images = Turn(_ROLES[message["role"]], [], tuple(map(ToolCall.read, calls))), []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                turn.parts.append(text)
            case {"type": "image" | "image_url"}:
                sources = (part.get(key) for key in ("image", "image_url", "url", "path"))
                source = next((source for source in sources if source is not None), None)
                turn.parts.append(None)
                images.append(source.get("url") if isinstance(source, Mapping) else source)
            case _:
                raise InputError(f"A part of a message has the type text, image or image_url, got {part!r:.200}.")
    return turn, images


def _is_data(content: object) -> bool:
    if isinstance(content, list | tuple):
        return bool(content) and not any(
            isinstance(each, Mapping) and each.get("type") in _PART_TYPES for each in content
        )
    return isinstance(content, Mapping | int | float)


def _json_text(result: object) -> JsonText:
    try:
        return JsonText(json.dumps(dict(result) if isinstance(result, Mapping) else result, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A tool's result is text, a list of parts, or in JSON's types: {error!s:.200}.") from None
