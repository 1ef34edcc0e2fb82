"""What speculation gains and costs, learnt from recent steps."""

from collections import deque
from collections.abc import Hashable
from statistics import median_low
from typing import NamedTuple

import numpy as np

MAX_ROWS = 16  # In a step that has drafted tokens.

_MEMORY = 0.98  # The share of its past that an acceptance rate keeps at each try.
_PRIOR_TRIES = 4
_PRIOR_ROW_COST = 0.1  # Low, so that more rows get tried.
_TIMINGS = 5
_PLAIN_EVERY = 48  # Steps at least, since the others are timed against it.
_RATIO_LIFE = 256  # Steps. After that a number of rows is tried again, in case its timing was bad luck.


class Guess(NamedTuple):
    token: int
    kind: Hashable  # Guesses of one kind are right about equally often.
    prior: float  # How often, until that has been seen.


class Acceptance:
    """How often each kind of guess is right, when all those before it in its draft were."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def rate(self, kind: Hashable, prior: float) -> float:
        hits, tries = self._counts.get(kind, (0.0, 0.0))
        return (hits + _PRIOR_TRIES * prior) / (tries + _PRIOR_TRIES)

    def record(self, kind: Hashable, hit: bool) -> None:
        hits, tries = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = _MEMORY * hits + hit, _MEMORY * tries + 1


class Timing:
    """The median of the latest samples, so that one interruption does not count."""

    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=_TIMINGS)
        self.value = 0.0

    def record(self, sample: float) -> None:
        self.samples.append(sample)
        self.value = median_low(self.samples)


class StepCosts:
    """For one size of batch: the time of a step by its number of drafted tokens, relative to a step with none.

    Ratios stay true when the context grows or the machine gets busy, which times in seconds would not.
    """

    def __init__(self) -> None:
        self.plain_seconds = Timing()
        self._ratios: dict[int, Timing] = {}
        self._timed_at: dict[int, int] = {}
        self._steps = 0

    @property
    def needs_plain_step(self) -> bool:
        return len(self.plain_seconds.samples) < 2 or self._steps - self._timed_at[0] >= _PLAIN_EVERY

    def up_to(self, most: int) -> list[float]:
        """For 0 to `most` drafted tokens. Numbers that have not been timed lie on a line through their neighbours."""
        fresh = sorted(count for count in self._ratios if self._steps - self._timed_at[count] < _RATIO_LIFE)
        known = {0: 1.0} | {count: self._ratios[count].value for count in fresh}
        slope = (known[fresh[-1]] - 1) / fresh[-1] if fresh else _PRIOR_ROW_COST
        known[MAX_ROWS] = 1 + slope * MAX_ROWS
        return np.interp(range(most + 1), list(known), list(known.values())).clip(min=1).tolist()

    def record(self, drafted: int, seconds: float) -> None:
        self._steps += 1
        self._timed_at[drafted] = self._steps
        if drafted:
            self._ratios.setdefault(drafted, Timing()).record(seconds / self.plain_seconds.value)
        else:
            self.plain_seconds.record(seconds)
