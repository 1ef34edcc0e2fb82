"""One prompt on its way to an answer, and the call that it belongs to."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from mllama_gguf.engine.answer import Answer, FinishReason
from mllama_gguf.engine.grammar import JsonGuide
from mllama_gguf.engine.hooks import Hooks
from mllama_gguf.engine.image_cache import CachedImage
from mllama_gguf.engine.kv_cache import Key
from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.engine.progress import Progress
from mllama_gguf.engine.results import TokenLogprob
from mllama_gguf.processing.prompt import Content, Prompt

Draft = torch.nn.Module | Literal["lookup", False] | None  # None is "lookup" wherever that cannot change an answer.


class TokenEvent(NamedTuple):
    """A request's next token, or the error that ended it. With neither, its `logits` wait for the caller."""

    request: "Request"
    token: int | None = None
    text: str = ""  # What is now certain, which may lag behind the tokens.
    logprobs: TokenLogprob | None = None
    finish_reason: FinishReason | None = None
    error: Exception | None = None


@dataclass(eq=False)
class Call:
    """What the requests of one call share. They prefill in their order, and decode once all that run have done so.

    So a call that has the engine to itself samples in the same order every time, however long each step lasts.
    """

    events: deque[TokenEvent] = field(default_factory=deque)
    on_event: Callable[[TokenEvent], object] | None = None  # In place of `events`. It runs on the stepping thread.
    on_progress: Callable[[Progress], object] | None = None
    max_unread: int | None = None  # With so many `events` waiting, the call is paused.
    in_lockstep: bool = False  # Whether its rows share random numbers or processors, so that their order matters.
    # Whether the caller chooses the tokens, from the logits of all the rows. They get memory as one request does.
    caller_samples: bool = False
    aborted: threading.Event = field(default_factory=threading.Event)
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    bytes_read: int = 0  # Of weights, in its decoding steps.

    @property
    def is_stream(self) -> bool:
        """Whether it cannot go on without its caller."""
        return self.max_unread is not None or self.caller_samples

    @property
    def paused(self) -> bool:
        return self.max_unread is not None and len(self.events) >= self.max_unread

    def deliver(self, event: TokenEvent) -> None:
        if not self.aborted.is_set():
            (self.on_event or self.events.append)(event)


@dataclass(eq=False)
class Request:
    call: Call
    prompt: Prompt
    params: SamplingParams
    answer: Answer
    generator: torch.Generator | None = None
    guide: JsonGuide | None = None
    has_tools: bool = False
    reuses_prefix: bool = True  # Whether it may take other requests' KV, which off the CPU kernels changes rounding.
    stays_cached: bool = True  # Whether its KV and images are kept for other requests.
    speculates: bool = True  # Whether tokens may be drafted for it.

    logprobs: list[TokenLogprob] = field(default_factory=list)
    logits: torch.Tensor | None = None  # While it waits for its caller to choose the next token.
    error: Exception | None = None
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    # The engine's own.
    slots: list[int] = field(default_factory=list)  # Of the tokens whose KV is computed, which are the first ones.
    images: dict[int, CachedImage] = field(default_factory=dict)  # Those that it holds, by their place in the prompt.
    furthest: int = 0  # The most slots that it has had. Getting those back after a preemption is no cache hit.
    latest_chunk: int = -1  # The number, among all prefills' chunks, of its own latest.
    ran_out_of_memory: bool = False
    scopes: list[Hashable] = field(default_factory=list)  # Under a cache salt: each prompt token's, then the answer's.
    hooks: Hooks = field(default_factory=Hooks)  # Those that it has run under.

    @cached_property
    def content(self) -> Content:
        return self.prompt.content()

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.answer.tokens)

    @property
    def pending(self) -> int:
        """How many tokens lack their KV. The last one does until the request is done."""
        return self.length - len(self.slots)

    @property
    def is_decoding(self) -> bool:
        return bool(self.answer.tokens) and self.pending == 1

    @property
    def may_encode(self) -> bool:
        """Whether an image of its own may yet pass through the tower."""
        if not self.is_decoding:
            return bool(self.prompt.images)
        return any(image.slots is None for image in self.images.values())

    @property
    def has_begun(self) -> bool:
        """Whether its caller may have seen something of its answer."""
        return bool(self.answer.tokens) or self.logits is not None

    @property
    def done(self) -> bool:
        return bool(self.answer.finish_reason or self.error or self.call.aborted.is_set())

    @property
    def paused(self) -> bool:
        return self.call.paused or self.logits is not None

    def is_tied_to(self, other: "Request") -> bool:
        """Whether neither gains by taking the other's memory, since it cannot go on without the other."""
        return other is self or (other.call is self.call and self.call.caller_samples)

    def resume(self, token: int, *, is_last: bool) -> None:
        """With the token that the caller chose. It needs no lock, since a paused request is in no step."""
        self.answer.add(token)
        if is_last:
            self.answer.finish_reason = "stop"
        self.logits = None

    def fail(self, error: Exception) -> None:
        try:
            self.error = error
            self.call.deliver(TokenEvent(self, error=error))
        except BaseException:  # After Ctrl-C it must not pass for done, or its caller would wait forever.
            self.error = None
            raise

    def run_under(self, hooks: Hooks) -> None:
        """Hooks must see every token and image, and what they change must serve no other call."""
        self.hooks = hooks if self.may_encode else hooks._replace(tower=self.hooks.tower)
        self.reuses_prefix = self.stays_cached = False

    def recomputes_differently(self, hooks: Hooks) -> bool:
        """Whether an image or a token that it has lost, as by a reset, would meet other hooks than it first did."""
        in_tower = self.may_encode and hooks.tower != self.hooks.tower
        return in_tower or (not self.is_decoding and hooks.decoder != self.hooks.decoder)

    def token(self, position: int) -> int:
        generated = position - len(self.prompt.ids)
        return self.prompt.ids[position] if generated < 0 else self.answer.tokens[generated]

    def key(self, position: int) -> Key:
        generated = position >= len(self.prompt.ids)
        return Key(self.token(position) if generated else self.content[position], generated, self.scope(position))

    def scope(self, position: int) -> Hashable:
        return self.scopes[min(position, len(self.prompt.ids))] if self.scopes else None

    def image_key(self, index: int) -> Hashable:
        """For the image cache, from a place in the prompt."""
        scope = (self.call, self.hooks) if any(self.hooks) else self.params.cache_salt
        return self.prompt.images[index].digest, scope

    def images_ahead(self, position: int) -> list[int]:
        """The places in the prompt of the images that some token from `position` on sees."""
        return [index for index, span in enumerate(self.prompt.spans) if span.stop > position]
