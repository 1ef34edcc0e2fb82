"""Runs every request of one model, a step at a time."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from mllama_gguf.dynamo import room_for_variants
from mllama_gguf.engine.request import Draft, Request
from mllama_gguf.engine.staleness import CHANGED
from mllama_gguf.engine.step_lock import StepLock
from mllama_gguf.engine.worker import Worker
from mllama_gguf.errors import GGUFError, warn_once
from mllama_gguf.internals import guarding_hooks, network_of, uncompiled
from mllama_gguf.packing.memory import SPREAD, with_advice
from mllama_gguf.packing.offload import execution_device, offload_when_idle
from mllama_gguf.processing.tokenizer import Tokenizer

MAX_LENGTH = 8192  # The default.
MAX_RUNNING = 256

_ADVICE = (
    "Ran out of memory while answering. The cache has been freed, and the pipeline can be called again. Ask for "
    f"fewer images or a lower max_new_tokens. On a GPU, {SPREAD}, or lower max_memory (--max-memory)."
)


class Engine:
    """It has no thread of its own. A caller that waits for tokens runs the steps, each of which serves all callers.

    `add` and `abort` never wait, and any thread may call them. The step lock guards the rest of the state.
    """

    _generating_process: int | None = None  # The one in which a model last ran.

    def __init__(self, model: Any, tokenizer: Tokenizer, max_length: int = MAX_LENGTH, draft: Draft = None) -> None:
        """`model` is a `Model`, and `max_length` the most tokens of a prompt and its answer. Each may be set anew."""
        self.model, self.tokenizer, self.max_length, self.draft = model, tokenizer, max_length, draft
        self.max_running = MAX_RUNNING
        self.step_lock = StepLock()
        self.worker: Worker | None = None
        self._arrivals: deque[Sequence[Request]] = deque()
        self._requests: list[Request] = []  # Those that have been taken in, in their order.
        self._ceiling = MAX_RUNNING  # Halved by running out of memory, and raised by one as each request ends.
        self._stepping = self._resetting = False
        _restarted_after_fork().add(self)

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        """A copy has no caches and no requests."""
        return type(self), (self.model, self.tokenizer, self.max_length, self.draft)

    def _callable_model(self) -> Any:
        if uncompiled(self.model) is self.model or not getattr(self.model, "is_spread_by_default", False):
            return self.model
        warn_once("The model is offloaded, so it does not run compiled whole. pipe.compile() compiles its layers.")
        return network_of(self.model)

    def add(self, requests: Sequence[Request]) -> None:
        """They join before the next step."""
        self._arrivals.append(requests)

    def abort(self, requests: Sequence[Request]) -> None:
        """End what is left of a call."""
        requests[0].call.aborted.set()
        if not self.step_lock.is_mine:
            self.step_lock.run_if_free(self._tidy)  # Otherwise the step that is under way removes them.

    def _tidy(self) -> None:
        self._remove_done()
        if all(request.paused for request in self._requests):
            offload_when_idle(self.model)

    def run_until(self, satisfied: Callable[[], object]) -> None:
        if self._stepping and self.step_lock.is_mine:
            raise RuntimeError("A pipeline cannot be called from inside its own step, as by a hook or a processor.")
        if Engine._generating_process not in (None, os.getpid()) and torch.get_num_threads() > 1:
            warn_once(
                "A process that was forked after generating runs on one thread, since OpenMP would hang. Use spawn."
            )
            torch.set_num_threads(1)
        Engine._generating_process = os.getpid()
        while not satisfied():
            self.step_lock.run_unless(satisfied, self.step)

    @contextmanager
    def between_calls(self) -> Iterator[None]:
        """The lock, once the calls under way have ended. It waits for no stream, whose reader may be this thread."""
        with self.step_lock.exclusive():
            while not self._stepping and not all(each.call.is_stream or each.done for each in self._requests):
                self.step(admit=False)
            yield
            if not self._stepping and self.worker and self.worker.watch.changed():
                self.invalidate()

    def reset(self) -> None:
        """Free the caches. Open streams recompute what they need."""
        with self.between_calls():
            self._resetting = True
            if not self._stepping:
                self._remove_done()

    def after_fork(self) -> None:
        """A child lacks the threads that held the step lock, were halfway through a step, or waited for a call."""
        self.step_lock, self._stepping = StepLock(), False
        self._take_in(len(self._arrivals))
        self._requests = [request for request in self._requests if request.call.is_stream]
        self._drop_worker()

    def invalidate(self) -> None:
        """The model has changed: free the caches, and fail the answers that are under way. The others start anew."""
        with self.step_lock.exclusive():
            for request in self._requests:
                if request.has_begun and not request.done:
                    request.fail(RuntimeError(CHANGED))
            self._drop_worker()

    def step(self, *, admit: bool = True) -> None:
        """Take in what has arrived, run the model once, and deliver the events. The caller has the step lock."""
        running: list[Request] = []
        with_gradients = torch.is_grad_enabled()

        def free() -> None:
            running.extend(self.worker.scheduler.running if self.worker else ())
            self._drop_worker()

        try:
            self._stepping = True
            # The pipeline makes room around a compiled model when it is assigned, but a copy of that model loses it.
            with torch.no_grad(), room_for_variants(), guarding_hooks():
                with_advice(lambda: self._step(admit), _ADVICE, free)
        except torch.OutOfMemoryError as error:
            if not running:
                raise
            self._ran_out_of_memory(running, error)
        except GGUFError as error:  # The model's file has changed.
            self._take_in(len(self._arrivals))
            for request in self._requests:
                if not request.done:
                    request.fail(error)
            self._drop_worker()
        except BaseException:  # Ctrl-C may have struck `no_grad` itself.
            torch.set_grad_enabled(with_gradients)
            raise
        finally:
            self._stepping = False
        if self._resetting or any(request.done for request in self._requests):
            self._remove_done()

    def _step(self, admit: bool) -> None:
        arrivals = list(self._arrivals) if admit else []  # One that comes later has to be checked for too.
        with_streams = any(request.call.is_stream for request in self._requests)
        launched = self.worker.launch_ahead(with_streams=with_streams) if self.worker and not arrivals else None
        if self._is_stale([request for call in arrivals for request in call], by_value=with_streams and not launched):
            self.invalidate()
        self._remove_done()
        self._take_in(len(arrivals))
        if not self._requests:
            return
        if arrivals or not self.worker:
            model, device = self._callable_model(), execution_device(self.model)
            if self.worker and (self.worker.runner.network, self.worker.runner.device) != (network_of(model), device):
                self.invalidate()
            self.worker = self.worker or Worker(model, device, self.max_length, self.draft)
            self.worker.runner.model, self.worker.runner.plans = model, None  # It may have been compiled since.
        self.worker.step(self._requests, min(self.max_running, self._ceiling), launched)

    def _take_in(self, calls: int) -> None:
        for _ in range(calls):
            self._requests += self._arrivals[0]
            self._arrivals.popleft()

    def _is_stale(self, arrivals: list[Request], *, by_value: bool) -> bool:
        """Anything may have changed before a request arrives. Between steps, only a stream's reader has had a turn.

        `by_value` looks for that reader's writes, as a step that was launched ahead has done already.
        """
        if not self.worker:
            return False
        watch = self.worker.watch
        if arrivals:
            with_images = any(each.prompt.images for each in arrivals)
            return watch.changed() or watch.was_patched() or watch.was_written(with_images=with_images)
        if watch.changed(only_decoder=not any(each.may_encode for each in self._requests)):
            return True
        return by_value and watch.seems_written()

    def _ran_out_of_memory(self, running: list[Request], error: Exception) -> None:
        """A request fails only if it runs out alone, from empty caches. So none fails for another's sake."""
        self._ceiling = max(len(running) // 2, 1)
        if not all(map(running[0].is_tied_to, running)):
            warn_once("mllama_gguf ran out of memory, and is running fewer requests at once.")
        elif running[0].ran_out_of_memory:
            running[0].fail(error)
            self._ceiling = MAX_RUNNING  # The fault was that request's.
        else:
            running[0].ran_out_of_memory = True

    def _remove_done(self) -> None:
        if self._resetting or (self.worker and self.worker.inconsistent):
            self._drop_worker()
        if self.worker:
            self.worker.remove_done()
        before, self._requests = len(self._requests), [request for request in self._requests if not request.done]
        self._ceiling = self._ceiling + before - len(self._requests) if self._requests else MAX_RUNNING

    def _drop_worker(self) -> None:
        """A new worker prefills the running requests again."""
        self._resetting = True  # So that after Ctrl-C, the next step finishes this.
        for request in self._requests:
            request.slots, request.images = [], {}
        self.worker, self._resetting = None, False


@functools.cache
def _restarted_after_fork() -> "weakref.WeakSet[Engine]":
    engines = weakref.WeakSet[Engine]()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: list(map(Engine.after_fork, engines)))
    return engines
