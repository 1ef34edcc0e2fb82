"""What a client is told when its request fails, in the shape of its protocol."""

import json
import logging
import re
from typing import Any, Self

import pydantic
import torch
from starlette.responses import Response

from mllama_gguf.errors import GGUFError, InputError, LimitError

log = logging.getLogger("mllama_gguf.serving")

STOPPING = "The server is stopping."
_TYPE_NAME = re.compile(r"^(str|int|float|[A-Z]\w*)$|[\[-]")  # As pydantic writes one between the names of fields.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class PromptTooLong(LimitError):
    """Clients know this one by its code."""


class APIError(Exception):
    """`param` and `code` are for OpenAI's protocol."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code or _CODES.get(status)

    @classmethod
    def of(cls, error: Exception) -> "APIError":
        match error:
            case APIError():
                return error
            case pydantic.ValidationError():
                return cls._from_validation(error)
            case PromptTooLong():
                return cls(413, str(error), param="messages", code="context_length_exceeded")
            case LimitError():
                return cls(413, str(error))
            case InputError() | GGUFError():  # The second is an image for a model that takes none.
                return cls(400, str(error))
            case MemoryError() | torch.OutOfMemoryError() | FloatingPointError():
                log.error("A request failed.", exc_info=error)
                return cls(500, str(error) or "The server ran out of memory.")
        log.error("A request failed.", exc_info=error)
        return cls(500, "The server failed. Its log has the cause.")

    @classmethod
    def _from_validation(cls, error: pydantic.ValidationError) -> Self:
        # A field of several types fails once for each, and the one that got furthest is the one that was meant.
        fault = max(
            error.errors(include_url=False, include_input=False),
            key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")),
        )
        place = ".".join(part for part in map(str, fault["loc"]) if not _TYPE_NAME.search(part))
        return cls(400, f"{place or 'The body':.200}: {fault['msg']:.300}.", param=place[:200] or None)

    def body(self, path: str) -> dict[str, Any]:
        if not path.startswith("/v1/"):
            return {"error": self.message}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        return Response(json.dumps(self.body(path)), self.status, _HEADERS.get(self.status), "application/json")
