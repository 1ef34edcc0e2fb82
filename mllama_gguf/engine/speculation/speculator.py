"""Decides whether a decoding step may speculate, and holds what speculation needs between steps."""

from collections.abc import Collection

import torch

from mllama_gguf.engine.kv_cache import KVCache
from mllama_gguf.engine.request import Draft, Request
from mllama_gguf.engine.runner import ModelRunner
from mllama_gguf.engine.scheduler import Chunk
from mllama_gguf.engine.speculation.draft_model import DraftModel
from mllama_gguf.engine.speculation.lookahead import Lookahead
from mllama_gguf.engine.speculation.planner import Planner
from mllama_gguf.errors import warn_once

_INEXACT = (
    "Speculative decoding can change the rounding here, and so a near tie between two tokens. It is exact only with "
    "fused layers on the CPU kernels. draft=False turns it off."
)


class Speculator:
    def __init__(self, draft: Draft, max_length: int, runner: ModelRunner, kv_cache: KVCache) -> None:
        self._runner, self._kv_cache = runner, kv_cache
        self._asked_for = draft is not None
        self._enabled = draft is not False and (self._asked_for or runner.device.type == "cpu")
        model = DraftModel(draft, runner.device, max_length) if isinstance(draft, torch.nn.Module) else None
        self._planner = Planner(model, runner.network.vocab_size)
        self.lookahead = Lookahead(kv_cache.pool)

    def ready(self, chunks: list[Chunk]) -> list[Chunk]:
        """Those of a decoding step's chunks that go on by themselves, since the lookahead has their logits."""
        ready = [chunk for chunk in chunks if chunk.request in self.lookahead]
        return ready if _may_drift_apart(chunks) else []

    def drafted(self, chunks: list[Chunk]) -> list[Chunk]:
        """The same chunks of a decoding step, with their drafts."""
        requests = [chunk.request for chunk in chunks if chunk.request.speculates]
        if not (self._enabled and requests and _may_drift_apart(chunks)):
            return chunks
        if any(chunk.request.ran_out_of_memory for chunk in chunks):
            return chunks
        room = self._kv_cache.pool.budget.limit - self._kv_cache.in_use - len(chunks)
        drafts = self._planner.plan(requests, len(chunks), room)
        # Asked last, since it looks at every layer.
        if drafts and not self._runner.is_batch_invariant(with_images=any(each.request.images for each in chunks)):
            if not self._asked_for:
                return chunks
            warn_once(_INEXACT)
        return [chunk._replace(draft=drafts.get(chunk.request, ())) for chunk in chunks]

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        """The time that the model took for a decoding step."""
        self._planner.costs[len(chunks)].record(sum(len(chunk.draft) for chunk in chunks), seconds)

    def prune(self, running: Collection[Request]) -> None:
        self.lookahead.prune(running)
        self._planner.prune(running)


def _may_drift_apart(chunks: list[Chunk]) -> bool:
    """Speculation is off for a batch whose rows share a generator or a logits processor, or that has a stream."""
    return len(chunks) == 1 or not any(each.request.call.in_lockstep or each.request.call.is_stream for each in chunks)
