"""What OpenAI's routes share: fields of their bodies, ids, usage, and server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse

from mllama_gguf.apps.serving.card import Card
from mllama_gguf.apps.serving.exchange import Usage
from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.fields import Caller, Factor, Fields, List, Penalty, Sampling
from mllama_gguf.apps.serving.openai import extensions
from mllama_gguf.engine.request import Request
from mllama_gguf.processing.tools import ToolCall

MAX_ANSWERS = 128  # To one prompt.


class Refusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class NamedSchema(BaseModel):
    body: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # Where the Responses API has it, and llama.cpp's clients put it.
    inline: dict[str, Any] | None = Field(default=None, alias="schema")

    def wanted_schema(self) -> Mapping[str, Any] | None:
        schema = self.json_schema.body if self.json_schema else self.inline
        if self.type == "json_schema" and schema is None and not self.json_schema:
            raise APIError(400, "response_format lacks its json_schema.", param="response_format.json_schema")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class Body(Sampling, Caller):
    model: str = ""
    stream: bool = False
    repetition_penalty: Factor | None = None
    repeat_penalty: Factor | None = None  # llama.cpp's name for it.
    logit_bias: dict[int, Penalty] = Field(default_factory=dict, fail_fast=True)

    ignored = extensions.IGNORED.union(
        ["metadata", "store", "service_tier", "prediction", "prompt_cache_options", "prompt_cache_retention"]
    )
    unsupported: ClassVar = {
        **dict.fromkeys(["functions", "audio", "moderation", "web_search_options"], ()),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        **extensions.UNSUPPORTED,
    }

    def keywords(self, **more: Any) -> dict[str, Any]:
        """With those of `more` that are not None."""
        more |= {"repetition_penalty": self.repetition_penalty or self.repeat_penalty}
        more |= {"logit_bias": self.logit_bias or None}
        return super().keywords() | {name: value for name, value in more.items() if value is not None}


class Conversation(Body):
    tools: List[dict[str, Any]] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None  # This field and the next are vLLM's.
    continue_final_message: bool = False

    unsupported: ClassVar = {**Body.unsupported, "add_special_tokens": (False,)}

    @classmethod
    def without_effect(cls, given: Mapping[str, Any]) -> set[str]:
        return {"tools"} if given.get("tool_choice") == "none" else set()

    def keywords(self, **more: Any) -> dict[str, Any]:
        tools = {"tools": self.tools, "tool_choice": self.tool_choice or None}
        return super().keywords(chat_template_kwargs=self.chat_template_kwargs, **tools, **more)

    def calls(self, request: Request) -> list[ToolCall]:
        return request.answer.tool_calls[: None if self.parallel_tool_calls else 1]


class StreamOptions(Fields):
    include_usage: bool = False

    ignored = frozenset({"include_obfuscation", "continuous_usage_stats"})


class Choices(Body):
    """A body whose reply is a list of choices."""

    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None  # Other servers' clients write -1 for no limit.
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()

    def head(self, card: Card, prefix: str, kind: str) -> dict[str, Any]:
        return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": card.name_for(self.model)}

    def usage(self, requests: Sequence[Request]) -> dict[str, Any]:
        prompt, cached, new = Usage.of(requests, self.n)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def streamed(
        self, head: dict[str, Any], choices: AsyncIterator[dict[str, Any]], requests: Sequence[Request]
    ) -> StreamingResponse:
        """A chunk for each of `choices`."""
        counts = {"usage": None} if self.stream_options.include_usage else {}

        async def events() -> AsyncIterator[str]:
            try:
                async for choice in choices:
                    yield event(head | {"choices": [choice]} | counts)
            except Exception as error:
                yield event(APIError.of(error).body("/v1/"))
                return
            if counts:
                yield event(head | {"choices": [], "usage": self.usage(requests)})
            yield "data: [DONE]\n\n"

        return event_stream(events())


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def event(data: Mapping[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
