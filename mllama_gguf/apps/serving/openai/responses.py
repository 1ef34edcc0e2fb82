"""The Responses API, without its storage."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import Request
from starlette.responses import JSONResponse, Response

from mllama_gguf.apps.serving.card import Card
from mllama_gguf.apps.serving.dispatch import Dispatcher, Piece, joined
from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.openai.common import arguments_of, event, event_stream, new_id
from mllama_gguf.apps.serving.openai.response_fields import ResponseBody
from mllama_gguf.engine import request as engine

Json = dict[str, Any]


async def answer(request: Request, dispatcher: Dispatcher, card: Card) -> Response:
    body = await dispatcher.parse(ResponseBody.parse, request.state.body)
    (prepared,), pieces = await dispatcher.submit(body.chat_request(), request.state.exchange)
    reply = _Reply(body, prepared, card)
    if not body.stream:
        return JSONResponse(reply.finished(*await joined(pieces)))

    async def numbered() -> AsyncIterator[str]:
        numbers = itertools.count()
        async for kind, data in reply.events(pieces):
            yield f"event: {kind}\n" + event({"type": kind, "sequence_number": next(numbers)} | data)

    return event_stream(numbered())


class _Reply:
    def __init__(self, body: ResponseBody, request: engine.Request, card: Card) -> None:
        self._body, self._request, self._message_id = body, request, new_id("msg_")
        self._started: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": card.name_for(body.model),
            "status": "in_progress",
            "output": [],
            "store": False,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **body.model_dump(include={"instructions", "max_output_tokens", "truncation"}),
            **body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}),
        }

    def finished(self, whole: Piece) -> Json:
        request, calls = self._request, self._body.calls(self._request)
        status = "incomplete" if request.answer.finish_reason == "length" and not calls else "completed"
        output = [
            {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_"), "status": status}
            | {"name": call.name, "arguments": arguments_of(call)}
            for call in calls
        ]
        prompt, new = len(request.prompt.ids), len(request.answer.tokens)
        return self._started | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._message(status, [_part(whole)]), *output] if whole.text or not output else output,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": new,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + new,
            },
        }

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[tuple[str, Json]]:
        yield "response.created", {"response": self._started}
        yield "response.in_progress", {"response": self._started}
        place, seen = {"item_id": self._message_id, "output_index": 0, "content_index": 0}, list[Piece]()
        try:
            async for piece in pieces:
                if self._request.answer.tool_calls and not self._request.answer.text:  # Then this is the only piece.
                    continue
                if not seen:
                    yield "response.output_item.added", {"output_index": 0, "item": self._message("in_progress", [])}
                    yield "response.content_part.added", place | {"part": _part(Piece("", []))}
                seen.append(piece)
                if piece.text or piece.logprobs:
                    yield "response.output_text.delta", place | {"delta": piece.text, "logprobs": piece.logprobs}
        except Exception as error:
            failed = {"status": "failed", "error": {"code": "server_error", "message": APIError.of(error).message}}
            yield "response.failed", {"response": self._started | failed}
            return
        whole = Piece(self._request.answer.text, [entry for piece in seen for entry in piece.logprobs])
        finished = self.finished(whole)
        if seen:
            yield "response.output_text.done", place | {"text": whole.text, "logprobs": whole.logprobs}
            yield "response.content_part.done", place | {"part": _part(whole)}
        for index, item in enumerate(finished["output"]):
            for each in [] if item["type"] == "message" else _call_events(index, item):
                yield each
            yield "response.output_item.done", {"output_index": index, "item": item}
        yield f"response.{finished['status']}", {"response": finished}

    def _message(self, status: str, content: list[Json]) -> Json:
        return {"type": "message", "id": self._message_id, "role": "assistant", "status": status, "content": content}


def _part(piece: Piece) -> Json:
    return {"type": "output_text", "text": piece.text, "annotations": [], "logprobs": piece.logprobs}


def _call_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"], "output_index": index}
    yield (
        "response.output_item.added",
        {"output_index": index, "item": item | {"status": "in_progress", "arguments": ""}},
    )
    yield "response.function_call_arguments.delta", place | {"delta": item["arguments"]}
    yield "response.function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
