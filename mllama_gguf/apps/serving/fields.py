"""What the two protocols' bodies share: each field is honoured, ignored, or refused as unsupported."""

import functools
import itertools
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from mllama_gguf.apps.serving.failures import APIError, log
from mllama_gguf.engine.params import MAX_TOP_LOGPROBS

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_ITEMS = 1 << 18  # In all of a body's arrays and objects. A `context` of Llama 3's full length has half as many.
MAX_MESSAGES = 1 << 14
MAX_ESCAPES = 1 << 23  # A whole body of base64 has 5 million, if its slashes and line ends are all escaped.

T = TypeVar("T")

List = Annotated[list[T], Field(fail_fast=True)]  # Without that, each bad item gets an error of its own.
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Stop | Annotated[List[Stop], Field(max_length=MAX_STOPS)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
Factor = Annotated[float, Field(ge=0.001, le=1000)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_EMPTY: tuple[object, ...] = "", [], {}
_STRING_OR_ITEM = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)


def check_items(body: bytes | bytearray) -> None:
    """Before it is parsed, since an item of two bytes takes a hundred in memory."""
    if body.count(b"\\") > MAX_ESCAPES:
        message = f"The body's text has more than the limit of {MAX_ESCAPES:,} escapes."
        raise APIError(413, message, code="context_length_exceeded")
    if (marks := sum(map(body.count, b",[{"))) > MAX_ITEMS and (marks > MAX_ESCAPES or _has_too_many_items(body)):
        raise APIError(400, f"The body has more than the limit of {MAX_ITEMS:,} items. An image goes in as base64.")


def _has_too_many_items(body: bytes | bytearray) -> bool:
    found = itertools.islice(_STRING_OR_ITEM.finditer(body), 4 * MAX_ITEMS)  # An item has at most two strings.
    are_items = [bool(match.lastindex) for match in found]
    return sum(are_items) > MAX_ITEMS or len(are_items) == 4 * MAX_ITEMS


class Fields(BaseModel):
    """The fields that a subclass declares are honoured. A null is the same as no field."""

    model_config = ConfigDict(allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # Each name's default values, which are accepted.

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = cls.normalized(given)
        idle = cls.without_effect(given)
        given = {name: value for name, value in given.items() if value is not None and name not in idle}
        for name, value in given.items():
            if name in cls.unsupported and value not in (*_EMPTY, *cls.unsupported[name]):
                message = (
                    f"{name} = {reprlib.repr(value):.80} is not supported, and ignoring it would change the answer."
                )
                raise APIError(400, message, param=name, code="unsupported_parameter", reason=f"Unsupported {name}.")
        if unknown := given.keys() - cls.model_fields.keys() - cls.ignored - cls.unsupported.keys():
            _log_unknown(f"{', '.join(sorted(unknown))!r:.200}")
        return given

    @classmethod
    def normalized(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The fields as the protocol's own server would read them."""
        return given

    @classmethod
    def without_effect(cls, given: Mapping[str, Any]) -> set[str]:
        """The fields that others in the same body switch off."""
        return set()

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        """Whatever the content type, as in Ollama, whose examples use `curl -d`."""
        check_items(body)
        return cls.model_validate_json(body)


@functools.lru_cache(maxsize=256)
def _log_unknown(names: str) -> None:
    log.warning("A client sent fields that its protocol lacks, and they are ignored: %s.", names)


class Caller(Fields):
    """The names that a client may give itself or its users. Requests share caches only if all of them are equal."""

    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None

    def caller(self) -> list[Any]:
        return [getattr(self, name) for name in Caller.model_fields]


class Logprobs(Fields):
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def alternatives(self) -> int | None:
        """The pipeline's `logprobs`."""
        return self.top_logprobs if self.logprobs else None


class Sampling(Fields):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    top_k: int | None = None
    min_p: Share | None = None
    stop: Stops = ""
    seed: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None

    def keywords(self) -> dict[str, Any]:
        """The pipeline's keywords that the client gave, and `seed`."""
        stops = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        names = {"temperature", "top_p", "min_p", "seed", "presence_penalty", "frequency_penalty"}
        given = self.model_dump(include=names) | {"stop": stops or None}
        given["top_k"] = self.top_k and max(self.top_k, 0)  # Clients write -1 for no limit.
        return {name: value for name, value in given.items() if value is not None}
