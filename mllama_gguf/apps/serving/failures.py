"""What a client is told when its request fails, in the shape of its protocol."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import pydantic
import torch
from starlette.responses import Response

from mllama_gguf.errors import FileChanged, GGUFError, InputError, LimitError

log = logging.getLogger("mllama_gguf.serving")

STOPPING = "The server is stopping."
_TYPE_NAME = re.compile(r"^(str|int|float|[A-Z]\w*)$|[\[-]")  # As pydantic writes one between the names of fields.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class PromptTooLong(LimitError):
    """Clients know this one by its code."""


class TooManyImages(LimitError):
    """Its message holds only counts."""


class APIError(Exception):
    """`param` and `code` are for OpenAI's protocol. If `message` may quote the body, the log gets `reason`."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None, reason: str = ""
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code or _CODES.get(status)
        self.reason = reason or message

    @classmethod
    def of(cls, error: Exception, part: str = "input") -> "APIError":
        """`part` is what the log blames if the fault is the client's."""
        match error:
            case APIError():
                return error
            case pydantic.ValidationError():
                return cls._from_validation(error)
            case PromptTooLong():
                return cls(413, str(error), param="messages", code="context_length_exceeded")
            case TooManyImages():
                return cls(413, str(error))
            case LimitError():
                return cls(413, str(error), reason=f"Past a limit: {part}.")
            case InputError():
                return cls(400, str(error), reason=f"Invalid {part}.")
            case FileChanged():
                return cls(503, "The model's file has changed, so the server must be restarted.", reason=str(error))
            case GGUFError():  # An image for a model that takes none.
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
        # The client's own words may be in pydantic's message, and among the places, as a mapping's key.
        where = fault["loc"][0] if "[key]" in fault["loc"] else place or "body"
        message, reason = f"{place or 'The body':.200}: {fault['msg']:.300}.", f"Invalid {where:.200}: {fault['type']}."
        return cls(400, message, param=place[:200] or None, reason=reason)

    def body(self, path: str) -> dict[str, Any]:
        if not path.startswith("/v1/"):
            return {"error": self.message}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        return Response(json.dumps(self.body(path)), self.status, _HEADERS.get(self.status), "application/json")


@contextmanager
def blaming(part: str) -> Iterator[None]:
    """The package's errors may quote their input, so the log names only the `part` of the request that is at fault."""
    try:
        yield
    except InputError as error:
        raise APIError.of(error, part) from None
