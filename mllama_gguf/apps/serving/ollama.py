"""Ollama's protocol: the routes that apps use to find a model and ask it."""

import json
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from mllama_gguf.apps.serving.card import Card, tagged
from mllama_gguf.apps.serving.dispatch import Dispatcher, Piece, joined
from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.ollama_fields import AnswerBody, Chat, Generate, Pull, Show
from mllama_gguf.engine import request as engine
from mllama_gguf.engine.client import result_of
from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.processing.tokenizer import END_OF_TURN
from mllama_gguf.processing.tools import ToolCall

VERSION = "0.20.7"  # The release of Ollama whose protocol this is. Apps choose their features by it.
_LINES = "application/x-ndjson"
_NOTHING = Piece("", [])
_NEVER = "2262-01-01T00:00:00Z"
_ReplyFields = Callable[[str, Sequence[ToolCall]], dict[str, Any]]  # Puts text and calls in a route's own fields.


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _line(data: Mapping[str, Any]) -> str:
    return json.dumps(data) + "\n"


def _message(text: str, calls: Sequence[ToolCall]) -> dict[str, Any]:
    listed = [
        {"id": f"call_{secrets.token_hex(12)}", "function": {"index": index, **call}}
        for index, call in enumerate(calls)
    ]
    return {"message": {"role": "assistant", "content": text} | ({"tool_calls": listed} if calls else {})}


def _details(card: Card) -> dict[str, Any]:
    family, count = card.keys["general.architecture"], card.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M",
        "quantization_level": card.quantization,
    }


def _final_fields(prepared: engine.Request, start: int) -> dict[str, Any]:
    """Durations are in nanoseconds. Apps divide by them, so none is 0."""
    result = result_of([prepared])
    stats = result.stats
    return {
        "done_reason": result.finish_reasons[0],
        "total_duration": time.perf_counter_ns() - start,
        "load_duration": 1,
        "prompt_eval_count": stats.prompt_tokens,
        "prompt_eval_cached_count": stats.cached_tokens,
        "prompt_eval_duration": round(stats.seconds_to_first_token * 1e9),
        "eval_count": stats.new_tokens,
        "eval_duration": round((stats.new_tokens - 1) / stats.tokens_per_second * 1e9) if stats.new_tokens > 1 else 1,
    }


def routes(dispatcher: Dispatcher, card: Card) -> APIRouter:
    router = APIRouter(prefix="/api")
    names = list(dict.fromkeys(map(tagged, card.names)))

    def listed(name: str) -> dict[str, Any]:
        return {"name": name, "model": name, "size": card.size, "digest": card.digest, "details": _details(card)}

    @router.api_route("/version", methods=["GET", "HEAD"])
    async def version() -> dict[str, Any]:
        return {"version": VERSION}

    @router.api_route("/tags", methods=["GET", "HEAD"])
    async def tags() -> dict[str, Any]:
        return {"models": [listed(name) | {"modified_at": _time(card.created)} for name in names]}

    @router.get("/ps")
    async def loaded() -> dict[str, Any]:
        state = {"expires_at": _NEVER, "size_vram": card.size_on_gpus, "context_length": card.max_length}
        return {"models": [listed(name) | state for name in names]}

    @router.post("/show")
    async def show(request: Request) -> dict[str, Any]:
        body = await dispatcher.parse(Show.parse, request.state.body)
        card.check_name(body.model or body.name or names[0])
        default, info = dispatcher.preparer.default, dict(card.keys)
        parameters = (f"{name:<30} {default(name, getattr(SamplingParams, name))}" for name in ("temperature", "top_p"))
        return {
            "modelfile": "",
            "template": info.pop("tokenizer.chat_template", ""),
            "system": default("system", ""),
            "parameters": "\n".join([f"{'num_ctx':<30} {card.max_length}", *parameters]),
            "details": _details(card),
            "model_info": info | {"general.parameter_count": card.parameters},
            "capabilities": ["completion", *["vision"] * card.sees, "tools"],
            "modified_at": _time(card.created),
        }

    @router.post("/pull")
    async def pull(request: Request) -> Response:
        """Apps pull their model as they start. Nothing is fetched, so it succeeds only for the loaded one."""
        body = await dispatcher.parse(Pull.parse, request.state.body)
        card.check_name(body.model or body.name or names[0])
        return Response(_line({"status": "success"}), media_type=_LINES if body.stream else "application/json")

    @router.post("/chat")
    async def converse(request: Request) -> Response:
        return await answer(request, Chat, _message)

    @router.post("/generate")
    async def generate(request: Request) -> Response:
        return await answer(request, Generate, lambda text, _: {"response": text})

    async def answer(request: Request, kind: type[AnswerBody], reply_fields: _ReplyFields) -> Response:
        start, body = time.perf_counter_ns(), await dispatcher.parse(kind.parse, request.state.body)
        name = card.name_for(body.model)

        def reply(piece: Piece, *, done: bool) -> dict[str, Any]:
            logprobs = {"logprobs": piece.logprobs} if piece.logprobs else {}
            held = reply_fields(piece.text, prepared.answer.tool_calls if piece.is_last else ())
            return {"model": name, "created_at": _time(time.time()), **held, "done": done} | logprobs

        if (chat := body.chat_request(dispatcher.preparer)) is None:
            unloads = re.fullmatch(r"0(\.0)?[a-z]*", str(body.keep_alive))
            return JSONResponse(reply(_NOTHING, done=True) | {"done_reason": "unload" if unloads else "load"})
        (prepared,), pieces = await dispatcher.submit(chat, request.state.exchange)

        def last(piece: Piece) -> dict[str, Any]:
            context = {"context": _context(prepared)} if kind is Generate and not chat.raw else {}
            return reply(piece, done=True) | _final_fields(prepared, start) | context

        async def lines() -> AsyncIterator[str]:
            try:
                async for piece in pieces:
                    if piece.text or piece.logprobs or prepared.answer.tool_calls:
                        yield _line(reply(piece, done=False))
                yield _line(last(_NOTHING))
            except Exception as error:
                yield _line(APIError.of(error).body(request.url.path))

        if body.stream:
            return StreamingResponse(lines(), media_type=_LINES)
        return JSONResponse(last(*await joined(pieces)))

    return router


def _context(prepared: engine.Request) -> list[int]:
    """The exchange as tokens, for the client's next request. It ends the answer's turn even if a limit cut it off."""
    tokens, tokenizer = prepared.prompt.ids + prepared.answer.tokens, prepared.answer.tokenizer
    end = tokenizer.special.get(END_OF_TURN, tokenizer.eos_id)
    return tokens if tokens[-1] in tokenizer.stop_ids or end is None else [*tokens, end]
