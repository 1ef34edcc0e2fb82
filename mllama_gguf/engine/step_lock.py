"""The lock that a thread holds while it runs one of the engine's steps."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from mllama_gguf.internals import holds

_PATIENCE = 0.5  # Seconds. A waiter then looks again, in case Ctrl-C cut short whoever should have woken it.


class StepLock:
    """A reentrant lock whose waiters can give up, once another thread's step has done their work for them.

    Ctrl-C may strike on entering any Python function, an `__exit__` too. So a step's lock is released by a direct call
    into C, and nothing here uses `threading.Condition`, which is written in Python.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._urgent = threading.Lock()  # Held while `exclusive` waits.
        self._waiters: set[SimpleQueue[None]] = set()

    @property
    def is_mine(self) -> bool:
        return holds(self._lock)

    def run_if_free(self, work: Callable[[], object]) -> bool:
        """It never waits. Returns whether it did the `work`."""
        if self.is_mine:
            work()
            return True
        try:
            if taken := self._lock.acquire(blocking=False):
                work()
            return taken
        finally:
            try:
                self._lock.release()
            except RuntimeError:  # It was not taken.
                pass
            else:
                self._wake()

    def run_unless(self, needless: Callable[[], object], work: Callable[[], object]) -> None:
        """Wait for the lock and do the `work`, or give up once that is `needless`."""

        def attempt() -> object:
            if self._urgent.locked() and not self.is_mine:
                return needless()
            return self.run_if_free(lambda: needless() or work()) or needless()

        self._wait_for(attempt)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """It comes before the next step, whoever else is waiting."""
        if self.is_mine:
            yield
            return
        try:
            with self._urgent:
                self._wait_for(lambda: self._lock.acquire(blocking=False))
            yield
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass
            self._wake()

    def _wait_for(self, attempt: Callable[[], object]) -> None:
        if attempt():
            return
        waiter = SimpleQueue[None]()
        try:
            self._waiters.add(waiter)
            while not attempt():
                with suppress(Empty):
                    waiter.get(timeout=_PATIENCE)  # Without a timeout, Windows would not deliver Ctrl-C.
        finally:
            self._waiters.discard(waiter)

    def _wake(self) -> None:
        for waiter in list(self._waiters):
            waiter.put(None)
