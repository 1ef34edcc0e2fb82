"""Middleware that checks origins, keys and limits, and cancels a request when its client disconnects."""

import asyncio
import re
import secrets
import traceback
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mllama_gguf.apps.serving.failures import STOPPING, APIError

MAX_BODY_BYTES = 128 << 20
MAX_HELD_BYTES = 1 << 30  # Of all bodies together.
BODY_SECONDS = 120
SEND_SECONDS = 60  # How long a client may leave its reply unread.

OPEN_PATHS = "/", "/health"
QUEUED_PATHS = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/api/chat", "/api/generate"
_CLIENT_LEFT = 499  # As nginx logs it.
# Pages on this machine and desktop apps, which Ollama lets in too.
_LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(app|file|tauri|vscode-webview|vscode-file)://.*"


def origin_pattern(origins: Sequence[str]) -> str:
    return "|".join([_LOCAL_ORIGINS, *(re.escape(origin.rstrip("/")).replace(r"\*", ".*") for origin in origins)])


def bearer_key(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


class Gate:
    """The request's state has an `exchange`, and gets its `body`."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: str, max_queue: int) -> None:
        self._app, self._key, self._origins, self._max_queue = app, api_key, origins, max_queue
        self.requests = self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, exchange = scope["path"], scope["state"]["exchange"]
        try:
            self._check(path, Headers(scope=scope))
            await self._admit(Request(scope, receive), send)
        except ClientDisconnect:
            exchange.record_failure(APIError(_CLIENT_LEFT, "The client left, or stopped reading."))
        except (Exception, asyncio.CancelledError) as error:
            failure = APIError.of(error) if isinstance(error, Exception) else APIError(503, STOPPING)
            traceback.clear_frames(error.__traceback__)  # They hold the whole request, in a cycle.
            exchange.record_failure(failure)
            if not exchange.has_begun:
                await failure.response(path)(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> None:
        # Any page can make a browser post here, even if it cannot read the reply.
        if "origin" in headers and not re.fullmatch(self._origins, headers["origin"]):
            raise APIError(403, f"Pages of {headers['origin']:.200} may not call this server. See --allow-origin.")
        key = bearer_key(headers).encode("latin-1")
        if self._key is not None and path not in OPEN_PATHS and not secrets.compare_digest(key, self._key.encode()):
            raise APIError(401, "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.")
        _check_size(int(headers.get("content-length", 0)))
        if path in QUEUED_PATHS and self.requests >= self._max_queue:
            raise APIError(429, f"The queue is full, with {self.requests} requests. Try again later.")

    async def _admit(self, request: Request, send: Send) -> None:
        queued = request.scope["path"] in QUEUED_PATHS
        request.state.body, request.state.held = bytearray(), 0
        self.requests += queued
        try:
            await self._read(request)
            await self._run(request, send)
        finally:
            request.state.exchange.disconnected.set()
            self.requests -= queued
            self._held -= request.state.held
            del request.state.body  # A traceback may keep the request until the next collection.

    async def _read(self, request: Request) -> None:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    _check_size(request.state.held + len(chunk))
                    if self._held + len(chunk) > MAX_HELD_BYTES:
                        raise APIError(429, f"The queue is full, with {MAX_HELD_BYTES >> 20} MiB. Try again later.")
                    request.state.body += chunk
                    request.state.held += len(chunk)
                    self._held += len(chunk)
        except TimeoutError:
            raise APIError(408, f"The body did not arrive within {BODY_SECONDS} s.") from None

    async def _run(self, request: Request, send: Send) -> None:
        """After the body, the only message to receive is that the client has left or the reply is complete."""
        complete = False

        async def sending(message: Message) -> None:
            nonlocal complete
            complete = message["type"] == "http.response.body" and not message.get("more_body")
            try:
                async with asyncio.timeout(SEND_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        handling = asyncio.ensure_future(self._app(request.scope, asyncio.Future, sending))
        leaving = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([handling, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not (complete or handling.done()):
                raise ClientDisconnect
            await handling
        finally:
            handling.cancel()
            leaving.cancel()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise APIError(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
