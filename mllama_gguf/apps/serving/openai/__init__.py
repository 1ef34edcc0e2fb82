"""OpenAI's protocol."""

from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from mllama_gguf.apps.serving.card import Card
from mllama_gguf.apps.serving.dispatch import Dispatcher
from mllama_gguf.apps.serving.openai import chat, completions, responses


def routes(dispatcher: Dispatcher, card: Card) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        card.check_name(name)
        return {"id": name, "object": "model", "created": card.created, "owned_by": "mllama-gguf"}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in card.names]}

    @router.post("/chat/completions")
    async def converse(request: Request) -> Response:
        return await chat.answer(request, dispatcher, card)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await completions.answer(request, dispatcher, card)

    @router.post("/responses")
    async def respond(request: Request) -> Response:
        return await responses.answer(request, dispatcher, card)

    return router
