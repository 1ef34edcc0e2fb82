"""An HTTP server that speaks OpenAI's and Ollama's protocols. It needs the `serve` extra."""

import asyncio
import socket
import sys
from collections.abc import Sequence

try:
    import uvicorn
    from fastapi import FastAPI, Request
except ImportError as error:
    raise ImportError("Serving needs FastAPI and uvicorn: install mllama-gguf with its `serve` extra.") from error
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from mllama_gguf.apps.serving import ollama, openai
from mllama_gguf.apps.serving.card import Card
from mllama_gguf.apps.serving.dispatch import Dispatcher, single_threaded
from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.gate import Gate, origin_pattern
from mllama_gguf.apps.serving.images import Access
from mllama_gguf.apps.serving.requests import Preparer
from mllama_gguf.apps.serving.sockets import listen

__all__ = ["Access", "Card", "Dispatcher", "Preparer", "Server", "listen", "make_app", "single_threaded"]

_GRACE = 1  # Seconds that uploads and slow readers get, once the server is told to stop.


def make_app(
    dispatcher: Dispatcher, card: Card, *, api_key: str | None, origins: Sequence[str], max_queue: int
) -> ASGIApp:
    """`origins` are those of web pages that may call, besides pages on this machine."""
    app = FastAPI(openapi_url=None)
    app.include_router(openai.routes(dispatcher, card))
    app.include_router(ollama.routes(dispatcher, card))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, object]:
        return {"status": "ok", "requests": gate.requests, "generating": dispatcher.generating}

    @app.post("/v1/embeddings")
    @app.post("/api/embed")
    @app.post("/api/embeddings")
    async def embeddings() -> Response:
        raise APIError(400, "This model has no embeddings: it only generates text. Serve an embedding model for those.")

    @app.api_route("/", methods=["GET", "HEAD"])
    async def greeting() -> Response:
        return PlainTextResponse("Ollama is running")  # Apps look for these very words.

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        failure = APIError(error.status_code, f"This server has no {request.method} {request.url.path:.200}.")
        return failure.response(request.url.path)

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        raise error  # The gate answers it, in place of Starlette's error page.

    pattern = origin_pattern(origins)
    gate = Gate(app, api_key, pattern, max_queue)
    return CORSMiddleware(gate, allow_origin_regex=pattern, allow_methods=["*"], allow_headers=["*"])


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, dispatcher: Dispatcher) -> None:
        super().__init__(
            uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=_GRACE)
        )
        self._dispatcher = dispatcher

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        if sys.platform != "win32":
            super().run(sockets)
            return
        # The default loop there stops listening for good if one client leaves before it is accepted.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self.serve(sockets))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._dispatcher.stop()
        await super().shutdown(sockets)
