"""Guesses with a smaller model, which reads the text and sees no image."""

import math
import time
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mllama_gguf.engine.inputs import Row
from mllama_gguf.engine.kv_cache import Key, KVCache
from mllama_gguf.engine.logits import processed
from mllama_gguf.engine.pool import Budget, KVPool
from mllama_gguf.engine.request import Request
from mllama_gguf.engine.runner import ModelRunner
from mllama_gguf.engine.sampling import foresee
from mllama_gguf.engine.speculation.estimates import Guess, Timing
from mllama_gguf.errors import warn_once

_CHUNK = 256  # The most tokens that it catches up on in one step, which other requests and Ctrl-C wait for.
_DECODED = 8  # Up to so many go as decode rows, and more as a prefill.
_CONFIDENCES = 10  # Kinds of guess.


@dataclass
class _Context:
    prompt: list[int]  # Less the tokens that the draft model lacks.
    scopes: list[Hashable]  # Of those, and then the answer's.
    tokens: list[int] = field(default_factory=list)  # Those that have their KV, drafted ones among them.
    slots: list[int] = field(default_factory=list)

    def keys(self, tokens: Sequence[int], start: int) -> Iterator[Key]:
        return (Key(token, True, self.scopes[min(at, len(self.prompt))]) for at, token in enumerate(tokens, start))


class DraftModel:
    """It has a KV cache of its own, which is a prefix cache too."""

    def __init__(self, model: torch.nn.Module, device: torch.device, max_length: int) -> None:
        self._runner = ModelRunner(model.to(device), device)
        self._budget = Budget(max_length, max_length)
        self.vocabulary = self._runner.network.vocab_size
        self.step_seconds = Timing()
        self._start_afresh()

    def guess(self, request: Request, draft: Sequence[int], ruled_out: Tensor | None) -> Guess | None:
        """The token after the answer and `draft`. None while the model is still catching up on a long prompt."""
        start = time.perf_counter()
        try:
            logits, count = self._catch_up(request, draft)
        except BaseException:  # Ctrl-C may have left its records half written.
            self._start_afresh()
            raise
        guess = None if logits is None else _chosen(logits, request, draft, ruled_out)
        if 0 < count <= _DECODED:
            self.step_seconds.record(time.perf_counter() - start)
        return guess

    def prune(self, running: Container[Request]) -> None:
        for request in [request for request in self._contexts if request not in running]:
            self._cache.release(self._contexts.pop(request).slots)

    def _start_afresh(self) -> None:
        self._cache = KVCache(KVPool(self._runner.network.text_layout(self._runner.device), self._budget))
        self._contexts: dict[Request, _Context] = {}

    def _readable(self, tokens: Sequence[int], request: Request) -> list[int]:
        image = request.answer.tokenizer.image_id
        return [token for token in tokens if token < self.vocabulary and token != image]

    def _context(self, request: Request) -> _Context:
        ids = request.prompt.ids
        readable = set(prompt := self._readable(ids, request))
        positions = [position for position, token in enumerate(ids) if token in readable]
        return _Context(prompt, list(map(request.scope, [*positions, len(ids)])))

    def _catch_up(self, request: Request, draft: Sequence[int]) -> tuple[Tensor | None, int]:
        """Compute what KV is missing. Returns the last token's logits if it got that far, and the tokens computed."""
        if request not in self._contexts:
            self._contexts[request] = self._context(request)
        context, cache = self._contexts[request], self._cache
        tokens = context.prompt + self._readable([*request.answer.tokens, *draft], request)
        if not tokens:
            return None, 0

        kept = min(len(context.tokens), len(tokens) - 1)
        while context.tokens[:kept] != tokens[:kept]:  # Rejected tokens are at the end.
            kept -= 1
        cache.release(context.slots, keep=kept)
        cache.acquire(context.slots, cache.match(context.slots, context.keys(tokens[kept:-1], kept)))

        positions = range(len(context.slots), min(len(context.slots) + _CHUNK, len(tokens)))
        new, reserved = tokens[positions.start : positions.stop], cache.reserve(len(positions))
        slots = context.slots + reserved
        if len(new) <= _DECODED:
            rows = [Row([tokens[position]], [position], slots[: position + 1]) for position in positions]
        else:
            rows = [Row(new, list(positions), slots)]
        logits = self._runner.run(rows, cache.pool)[-1]
        if request.stays_cached:
            cache.commit(context.slots, context.keys(new, positions.start), reserved, share=True)
        else:
            cache.commit_privately(context.slots, reserved)
        context.tokens = tokens[: positions.stop]
        return logits if positions.stop == len(tokens) else None, len(new)


def _chosen(logits: Tensor, request: Request, draft: Sequence[int], ruled_out: Tensor | None) -> Guess | None:
    """Sample as the request will, from a copy of its random numbers, so that the two models tend to agree."""
    if not logits.max().isfinite():
        warn_once("The draft model's logits are not finite, so it drafts nothing. Its weights may be damaged.")
        return None
    params = replace(request.params, logits_processor=())
    history = request.prompt.ids, [*request.answer.tokens, *draft]
    scores = processed(logits[None], params, [history], ruled_out=ruled_out)[0]
    best, share = foresee(scores, params, request.generator, len(draft))
    if math.isnan(confidence := float(share)):  # Every token is ruled out.
        return None
    level = min(int(confidence * _CONFIDENCES), _CONFIDENCES - 1)
    return Guess(int(best), ("model", level), (level + 1) / (_CONFIDENCES + 0.5))
