"""What is known of one HTTP request, from its headers to the end of its reply."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.engine.request import Request


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, requests: Sequence[Request], answers: int) -> Self:
        """A prompt counts once, however many `answers` it has."""
        firsts = requests[::answers]
        return cls(
            sum(len(request.prompt.ids) for request in firsts),
            sum(request.cached_tokens for request in firsts),
            sum(len(request.answer.tokens) for request in requests),
        )


@dataclass
class Exchange:
    id: str
    sender: Sequence[str | None]  # What the connection and the headers tell of who is calling.
    disconnected: threading.Event = field(default_factory=threading.Event)  # Set once nobody awaits the answer.
    has_begun: bool = False  # Whether its reply has.
    status: int = 0  # A stream that fails or is left has another than the one that it began with.
    reason: str = ""  # Why it was refused, or ended early.
    dropped: dict[str, int] = field(default_factory=dict)  # How much of each kind of input the model was not shown.
    requests: Sequence[Request] = ()
    answers: int = 1  # To each prompt.
    start: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None
    last_token_seconds: float = 0.0

    def seconds(self) -> float:
        return time.perf_counter() - self.start

    def record_token(self) -> None:
        self.last_token_seconds = self.seconds()
        self.first_token_seconds = self.first_token_seconds or self.last_token_seconds

    def record_failure(self, failure: APIError) -> None:
        self.status, self.reason = failure.status, failure.reason

    @property
    def usage(self) -> Usage:
        return Usage.of(self.requests, self.answers)

    @property
    def finish_reasons(self) -> list[str]:
        return [request.answer.finish_reason or ("error" if request.error else "abort") for request in self.requests]

    @property
    def seconds_per_token(self) -> float | None:
        """Of the longest answer, after its first token."""
        steps = max((len(request.answer.tokens) for request in self.requests), default=0) - 1
        if steps < 1 or self.first_token_seconds is None:
            return None
        return (self.last_token_seconds - self.first_token_seconds) / steps
