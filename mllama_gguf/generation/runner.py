"""Lets batches take turns at the model, and hands each the context that the last one left."""

import os
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Self

import torch

from mllama_gguf.errors import warn_once
from mllama_gguf.generation.batch import Batch
from mllama_gguf.generation.context import Context
from mllama_gguf.generation.results import MllamaPipelineOutput
from mllama_gguf.model.memory import SPREAD, with_advice

_ADVICE = (
    "Ran out of memory while answering. The cache has been freed, and the pipeline can be called again. Ask for "
    f"fewer prompts at once, fewer images or a lower max_new_tokens. On a GPU, {SPREAD}, or lower its max_memory."
)


_RUNNERS: "weakref.WeakSet[Runner]" = weakref.WeakSet()


class Runner:
    _generating_process: int | None = None  # The one in which a model last ran.

    def __init__(self) -> None:
        self._start()
        _RUNNERS.add(self)

    def _start(self) -> None:
        self.turn = threading.RLock()
        self._context: Context | None = None
        self._latest: object = None  # Only the latest batch since a reset may leave its cache behind.

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """A copy starts afresh."""
        return type(self), ()

    def reset(self) -> None:
        with self.turn:
            self._context = self._latest = None

    def forget_text(self) -> None:
        """The next batch gets exactly what it would after a reset, but without encoding the same images again."""
        with self.turn:
            if self._context is not None:
                self._context.forget_text()

    def run(
        self, batch: Batch, device: torch.device, on_step: Callable[[], object]
    ) -> Generator[str, None, MllamaPipelineOutput]:
        """Yield the first answer's text as it comes.

        The lock is never held across a yield, and the cache is this batch's alone until it ends. So a stream
        that is left half read blocks no other call, and none disturbs it.
        """
        if Runner._generating_process not in (None, os.getpid()) and torch.get_num_threads() > 1:
            warn_once(
                "A process that was forked after generating runs on one thread, since OpenMP would hang. Use spawn."
            )
            torch.set_num_threads(1)
        Runner._generating_process = os.getpid()
        with self.turn:
            context = self._context
            if context is None or not context.suits(batch.model, device):
                context = Context(batch.model, device)
            self._context = context.without_cache()
            self._latest = ticket = object()

        def free() -> None:
            batch.free()
            context.free()

        try:
            while not batch.done:
                with self.turn:
                    piece = with_advice(lambda: batch.step(context), _ADVICE, free)
                on_step()
                if piece:
                    yield piece
        finally:
            # Without the lock, since the garbage collector may close a stream in any thread.
            if self._latest is ticket:
                self._context = context
        return batch.result()


def _start_anew() -> None:
    """A forked child lacks the threads that held a turn, or were halfway through a step."""
    for runner in _RUNNERS:
        runner._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
