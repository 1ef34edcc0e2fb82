"""Chat completions."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from mllama_gguf.apps.serving.card import Card
from mllama_gguf.apps.serving.dispatch import Dispatcher, Piece, joined
from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.fields import MAX_MESSAGES, Fields, List, Logprobs
from mllama_gguf.apps.serving.openai.common import Choices, Conversation, Refusal, arguments_of, new_id
from mllama_gguf.apps.serving.requests import ChatMessage, ChatRequest, ImageSource


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Url(BaseModel):
    url: str  # `detail` is a hint of cost. The model has one resolution.


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Url | str


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Annotated[Text | Refusal | ImagePart, Field(discriminator="type")]] = ""
    refusal: str = ""  # What the assistant said in place of an answer.
    tool_calls: List[dict[str, Any]] = Field(default_factory=list)
    tool_call_id: Any = None
    prefix: bool = False  # How Mistral's and DeepSeek's clients ask for a last message to be continued.

    ignored = frozenset({"name", "annotations", "parsed", "reasoning", "reasoning_content"})
    unsupported: ClassVar = dict.fromkeys(["function_call", "audio", "images"], ())

    def chat_message(self) -> ChatMessage:
        content = self.content or self.refusal
        parts = [content] if isinstance(content, str) else list(map(_part, content))
        return ChatMessage(self.role, parts, self.tool_calls, self.tool_call_id)


def _part(part: Text | Refusal | ImagePart) -> str | ImageSource:
    if not isinstance(part, ImagePart):
        return part.text
    return ImageSource(part.image_url if isinstance(part.image_url, str) else part.image_url.url)


class ChatCompletion(Conversation, Choices, Logprobs):
    messages: Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    add_generation_prompt: bool = True  # vLLM's clients turn it off to continue the final message.

    unsupported: ClassVar = {**Conversation.unsupported, "echo": (0,), "max_output_tokens": ()}

    def chat_request(self, max_length: int) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        continuing = self.continue_final_message or self.messages[-1].prefix
        if not (self.add_generation_prompt or continuing):
            message = "add_generation_prompt = false is supported only with continue_final_message."
            raise APIError(400, message, param="add_generation_prompt", code="unsupported_parameter")
        limit = self.max_completion_tokens or (max_length if self.max_tokens == -1 else self.max_tokens)
        return ChatRequest(
            [message.chat_message() for message in self.messages],
            self.keywords(
                max_new_tokens=limit, json_schema=self.response_format.wanted_schema(), logprobs=self.alternatives()
            ),
            self.caller(),
            continuing=continuing,
            answers=self.n,
        )


async def answer(request: Request, dispatcher: Dispatcher, card: Card) -> Response:
    body = await dispatcher.parse(ChatCompletion.parse, request.state.body)
    prepared, pieces = await dispatcher.submit(body.chat_request(card.max_length), request.state.exchange)

    def choice(row: int, logprobs: object = None, *, ends: bool = False, **content: object) -> dict[str, Any]:
        own = prepared[row].answer
        entries = {"content": logprobs, "refusal": None} if body.logprobs and logprobs is not None else None
        reason = None if not ends else "tool_calls" if own.tool_calls else own.finish_reason
        return {"index": row, **content, "logprobs": entries, "finish_reason": reason}

    def fields(piece: Piece) -> dict[str, Any]:
        if not (piece.is_last and (calls := body.calls(prepared[piece.row]))):
            return {"content": piece.text}
        listed = [
            {
                "id": new_id("call_"),
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_of(call)},
            }
            | ({"index": index} if body.stream else {})
            for index, call in enumerate(calls)
        ]
        return {"content": piece.text or None, "tool_calls": listed}

    async def deltas() -> AsyncIterator[dict[str, Any]]:
        for row in range(body.n):
            yield choice(row, delta={"role": "assistant", "content": ""})
        async for piece in pieces:
            if any((delta := fields(piece)).values()) or piece.logprobs:
                yield choice(piece.row, piece.logprobs, delta=delta)
            if piece.is_last:
                yield choice(piece.row, ends=True, delta={})

    if body.stream:
        return body.streamed(body.head(card, "chatcmpl-", "chat.completion.chunk"), deltas(), prepared)
    choices = [
        choice(whole.row, whole.logprobs, ends=True, message={"role": "assistant", **fields(whole), "refusal": None})
        for whole in await joined(pieces)
    ]
    head = body.head(card, "chatcmpl-", "chat.completion")
    return JSONResponse(head | {"choices": choices, "usage": body.usage(prepared)})
