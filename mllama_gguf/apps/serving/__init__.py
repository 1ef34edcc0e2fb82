"""An HTTP server that speaks OpenAI's and Ollama's protocols. It needs the `serve` extra."""

from collections.abc import Sequence

try:
    import prometheus_client  # noqa: F401
    import uvicorn  # noqa: F401
    from fastapi import FastAPI, Request
except ImportError as error:
    raise ImportError(f"Serving needs {error.name}: install mllama-gguf with its `serve` extra.") from error
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from mllama_gguf.apps.serving import ollama, openai
from mllama_gguf.apps.serving.access_log import REQUEST_ID, AccessLog, log_to_stderr
from mllama_gguf.apps.serving.card import Card
from mllama_gguf.apps.serving.dispatch import Dispatcher, single_threaded
from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.gate import Gate, origin_pattern
from mllama_gguf.apps.serving.images import Access
from mllama_gguf.apps.serving.metrics import Metrics
from mllama_gguf.apps.serving.requests import Preparer
from mllama_gguf.apps.serving.server import Server
from mllama_gguf.apps.serving.sockets import listen
from mllama_gguf.packing.mapped_files import check_files

__all__ = [
    "Access",
    "Card",
    "Dispatcher",
    "Preparer",
    "Server",
    "listen",
    "log_to_stderr",
    "make_app",
    "single_threaded",
]


def make_app(
    dispatcher: Dispatcher, card: Card, *, api_key: str | None, origins: Sequence[str], max_queue: int
) -> ASGIApp:
    """`origins` are those of web pages that may call, besides pages on this machine."""
    app, metrics = FastAPI(openapi_url=None), Metrics(dispatcher, card.names[0])
    app.include_router(openai.routes(dispatcher, card))
    app.include_router(ollama.routes(dispatcher, card))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, object]:
        check_files(dispatcher.preparer.client.network)
        return {"status": "ok", "requests": gate.requests, "generating": dispatcher.generating}

    @app.get("/metrics")
    async def scrape() -> Response:
        return metrics.response()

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
        raise APIError(error.status_code, f"This server has no {request.method:.20} {request.url.path:.200}.")

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        raise error  # The gate answers it, in place of Starlette's error page.

    pattern = origin_pattern(origins)
    gate = Gate(app, api_key, pattern, max_queue)
    cors = CORSMiddleware(
        gate, allow_origin_regex=pattern, allow_methods=["*"], allow_headers=["*"], expose_headers=[REQUEST_ID]
    )
    return AccessLog(cors, metrics.observe)
