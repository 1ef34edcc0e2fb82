"""The lock that a thread holds while it runs one of the engine's steps."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class StepLock:
    """A reentrant lock whose waiters can give up, once another thread's step has done their work for them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner: int | None = None
        self._urgent = 0

    @property
    def is_mine(self) -> bool:
        return self._owner == threading.get_ident()

    @contextmanager
    def unless(self, needless: Callable[[], object]) -> Iterator[bool]:
        """Yields whether it got the lock."""
        with self._acquire(lambda: needless() or (self._owner is None and not self._urgent), needless) as taken:
            yield taken

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """It never waits. Yields whether it got the lock."""
        with self._acquire(lambda: True, lambda: self._owner is not None) as taken:
            yield taken

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """It comes before the next step, whoever else is waiting."""
        if self.is_mine:
            yield
            return
        with self._changed:
            self._urgent += 1
        try:
            with self._acquire(lambda: self._owner is None, lambda: False):
                yield
        finally:
            with self._changed:
                self._urgent -= 1
                self._changed.notify_all()

    @contextmanager
    def _acquire(self, ready: Callable[[], object], needless: Callable[[], object]) -> Iterator[bool]:
        taken = False
        try:
            with self._changed:
                while not ready():
                    self._changed.wait(0.5)  # Without a timeout, Windows would not deliver Ctrl-C.
                if taken := self._owner is None and not needless():
                    self._owner = threading.get_ident()
            yield taken
        finally:
            if taken:
                with self._changed:
                    self._owner = None
                    self._changed.notify_all()
