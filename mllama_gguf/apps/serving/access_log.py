"""One line of the log for each request. It holds nothing of the body, nor of the answer, but counts."""

import json
import logging
import re
import uuid
from collections.abc import Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mllama_gguf.apps.serving.exchange import Exchange
from mllama_gguf.apps.serving.failures import log
from mllama_gguf.apps.serving.gate import OPEN_PATHS, bearer_key

REQUEST_ID = "X-Request-Id"

_POLLED_PATHS = *OPEN_PATHS, "/metrics"
_USABLE_ID = re.compile(r"[ -~]{1,200}")
_NEEDS_NO_QUOTES = re.compile(r"[\w./:,-]+", re.ASCII)


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    for logger in log, logging.getLogger("uvicorn"):
        logger.addHandler(handler)
    log.setLevel(level.upper())


class AccessLog:
    """The request's state gets an `exchange`. When it ends, it is logged, and `observe` gets it with its path."""

    def __init__(self, app: ASGIApp, observe: Callable[[Exchange, str], None]) -> None:
        self._app, self._observe = app, observe

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, address = Headers(scope=scope), scope["client"] and scope["client"][0]
        given = headers.get(REQUEST_ID, "")
        exchange = scope["state"]["exchange"] = Exchange(
            id=given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex,
            sender=(address, bearer_key(headers), headers.get("origin")),
        )

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.has_begun, exchange.status = True, message["status"]
                MutableHeaders(scope=message)[REQUEST_ID] = exchange.id
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._observe(exchange, path := scope["path"])
            head = {"id": exchange.id, "client": address, "method": scope["method"][:20], "path": path[:200]}
            log.log(_level(exchange, path), "%s", _logfmt(head | _outcome(exchange)))
            exchange.requests = ()  # They hold the images, and an idle connection keeps its last scope.


def _level(exchange: Exchange, path: str) -> int:
    if exchange.status >= 500:
        return logging.ERROR
    if exchange.status >= 400 or any(exchange.dropped.values()):
        return logging.WARNING
    return logging.DEBUG if path in _POLLED_PATHS else logging.INFO


def _outcome(exchange: Exchange) -> dict[str, object]:
    return {
        "status": exchange.status,
        **(exchange.usage._asdict() if exchange.requests else {}),
        **{f"dropped_{kind}": count for kind, count in exchange.dropped.items() if count},
        "finish_reason": ",".join(sorted(set(exchange.finish_reasons))) or None,
        "first_token_seconds": exchange.first_token_seconds,
        "seconds_per_token": exchange.seconds_per_token,
        "seconds": exchange.seconds(),
        "reason": exchange.reason or None,
    }


def _logfmt(fields: dict[str, object]) -> str:
    """Quoting keeps a client from forging a field or a line, or acting on a terminal."""

    def written(value: object) -> str:
        text = f"{value:.4f}" if isinstance(value, float) else str(value)
        return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)

    return " ".join(f"{name}={written(value)}" for name, value in fields.items() if value is not None)
