"""OpenAI's protocol: chat completions and the list of models."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response, StreamingResponse

from mllama_gguf.engine.client import result_of
from mllama_gguf.engine.results import Stats
from mllama_gguf.serving.card import Card
from mllama_gguf.serving.dispatch import Dispatcher, joined
from mllama_gguf.serving.failures import Failure
from mllama_gguf.serving.fields import MAX_MESSAGES, Factor, Fields, List, Logprobs, Penalty, Sampling
from mllama_gguf.serving.requests import ChatMessage, ChatRequest, ImageSource


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Refusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Url(BaseModel):
    url: str  # `detail` is a hint of cost. The model has one resolution.


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Url | str


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Annotated[Text | Refusal | ImagePart, Field(discriminator="type")]] = ""
    refusal: str = ""  # What the assistant said in place of an answer.

    harmless = frozenset({"name", "tool_call_id", "annotations", "parsed", "reasoning", "reasoning_content"})
    refused: ClassVar = dict.fromkeys(["tool_calls", "function_call", "audio", "images"], ())

    def chat_message(self) -> ChatMessage:
        content = self.content or self.refusal
        return ChatMessage(self.role, [content] if isinstance(content, str) else list(map(_part, content)))


def _part(part: Text | Refusal | ImagePart) -> str | ImageSource:
    if not isinstance(part, ImagePart):
        return part.text
    return ImageSource(part.image_url if isinstance(part.image_url, str) else part.image_url.url)


class NamedSchema(BaseModel):
    body: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    inline: dict[str, Any] | None = Field(default=None, alias="schema")  # Where llama.cpp's clients put it.

    def wanted(self) -> Mapping[str, Any] | None:
        schema = self.json_schema.body if self.json_schema else self.inline
        if self.type == "json_schema" and schema is None and not self.json_schema:
            raise Failure(400, "response_format lacks its json_schema.", param="response_format.json_schema")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Completion(Sampling, Logprobs):
    model: str = ""
    messages: Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = (
        None  # Clients of other servers write -1 for no limit.
    )
    repetition_penalty: Factor | None = None
    repeat_penalty: Factor | None = None  # llama.cpp's name for it.
    logit_bias: dict[int, Penalty] = Field(default_factory=dict, fail_fast=True)
    response_format: ResponseFormat = ResponseFormat(type="text")
    chat_template_kwargs: dict[str, Any] | None = None  # As in vLLM, as is the next.
    continue_final_message: bool = False

    harmless = frozenset(
        {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "parallel_tool_calls"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "keep_alive", "num_ctx", "num_gpu"}
    )
    refused: ClassVar = {
        **dict.fromkeys(["tools", "functions", "audio", "moderation", "web_search_options"], ()),
        **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
        "n": (1,),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        # Other servers' additions.
        **dict.fromkeys(["grammar", "guided_choice", "guided_grammar", "guided_json", "guided_regex"], ()),
        **dict.fromkeys(["format", "json_schema", "structured_outputs", "stop_token_ids", "chat_template"], ()),
        **dict.fromkeys(["echo", "ignore_eos", "min_tokens", "mirostat", "think", "use_beam_search"], (0,)),
        **dict.fromkeys(["best_of", "typical_p"], (1,)),
    }

    @classmethod
    def without_effect(cls, given: Mapping[str, Any]) -> set[str]:
        return {"tools"} if given.get("tool_choice") == "none" else set()

    def chat_request(self, max_length: int) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        limit = self.max_completion_tokens or (max_length if self.max_tokens == -1 else self.max_tokens)
        more = {
            "max_new_tokens": limit,
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty,
            "json_schema": self.response_format.wanted(),
            "chat_template_kwargs": self.chat_template_kwargs,
            "logit_bias": self.logit_bias or None,
            "logprobs": self.alternatives(),
        }
        return ChatRequest(
            [message.chat_message() for message in self.messages],
            self.keywords() | {name: value for name, value in more.items() if value is not None},
            continuing=self.continue_final_message,
        )


def _usage(stats: Stats) -> dict[str, object]:
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.new_tokens,
        "total_tokens": stats.prompt_tokens + stats.new_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }


def _event(data: Mapping[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def routes(dispatcher: Dispatcher, card: Card) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": card.created, "owned_by": "mllama-gguf"}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in card.names]}

    @router.post("/chat/completions")
    async def complete(request: Request) -> Response:
        body = await dispatcher.parse(Completion.parse, request.state.body)
        prepared = await dispatcher.prepare(body.chat_request(card.max_length), request.state.left)
        pieces, streams_usage = dispatcher.pieces(prepared), body.stream_options.include_usage
        head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model or card.names[0],
        }

        def choices(finish_reason: str | None, logprobs: object = None, **content: object) -> list[dict[str, object]]:
            entries = {"content": logprobs, "refusal": None} if body.logprobs and logprobs is not None else None
            return [{"index": 0, **content, "logprobs": entries, "finish_reason": finish_reason}]

        def chunk(choices: list[dict[str, object]], usage: object = None) -> str:
            counts = {"usage": usage} if streams_usage else {}
            return _event(head | {"object": "chat.completion.chunk", "choices": choices} | counts)

        async def events() -> AsyncIterator[str]:
            yield chunk(choices(None, delta={"role": "assistant", "content": ""}))
            try:
                async for text, logprobs in pieces:
                    yield chunk(choices(None, logprobs, delta={"content": text}))
            except Exception as error:
                yield _event(Failure.of(error).body(request.url.path))
                return
            result = result_of([prepared])
            yield chunk(choices(result.finish_reasons[0], delta={}))
            if streams_usage:
                yield chunk([], _usage(result.stats))
            yield "data: [DONE]\n\n"

        if body.stream:
            return StreamingResponse(events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        text, logprobs = await joined(pieces)
        message = {"role": "assistant", "content": text, "refusal": None}
        result = result_of([prepared])
        whole = {"choices": choices(result.finish_reasons[0], logprobs, message=message), "usage": _usage(result.stats)}
        return JSONResponse(head | {"object": "chat.completion"} | whole)

    return router
