"""What speculation gains and costs, learnt from recent steps."""

from collections import deque
from collections.abc import Hashable
from statistics import median_low
from typing import NamedTuple

import numpy as np

MAX_ROWS = 16  # In a step that has drafted tokens.

_MEMORY = 0.98  # The share of its past that an acceptance rate keeps at each try.
_PRIOR_TRIES = 8
_PRIOR_ROW_COST = 0.1  # Low, so that more rows get tried.
_TIMINGS = 5  # The latest ones, whose median counts.
_TIMING_LIFE = 256  # Steps. After that a number of rows is tried again, in case its timing was bad luck.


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
    """The median of the latest samples."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_TIMINGS)
        self.value = 0.0

    def record(self, sample: float) -> None:
        self._samples.append(sample)
        self.value = median_low(self._samples)


class StepCosts:
    """The time of a decoding step by its number of rows, relative to one row's.

    Ratios stay true when the context grows or the machine gets busy, which times in seconds would not.
    """

    def __init__(self) -> None:
        self._unit = Timing()  # Seconds for one row.
        self._ratios: dict[int, Timing] = {}
        self._timed_at: dict[int, int] = {}
        self._steps = 0

    def relative(self, seconds: float) -> float:
        return seconds / self._unit.value if self._unit.value else 0.0

    def by_rows(self) -> list[float]:
        """For 0 to `MAX_ROWS` rows. Numbers that have not been timed lie on a line through their neighbours."""
        known = {1: 1.0} | {rows: self._ratios[rows].value for rows in sorted(self._ratios)}
        most = max(known)
        slope = (known[most] - 1) / (most - 1) if most > 1 else _PRIOR_ROW_COST
        known.setdefault(MAX_ROWS, 1 + slope * (MAX_ROWS - 1))
        costs = np.interp(range(MAX_ROWS + 1), list(known), list(known.values()))
        return np.maximum(costs, 1).tolist()

    def record(self, rows: int, seconds: float) -> None:
        if rows > MAX_ROWS:
            return
        self._steps += 1
        unit = self._unit.value
        if rows == 1 or rows in self._ratios or not unit:
            self._unit.record(seconds / self.by_rows()[rows])
        if rows > 1:
            self._ratios.setdefault(rows, Timing()).record(seconds / (unit or self._unit.value))
            self._timed_at[rows] = self._steps
        for stale in [rows for rows, step in self._timed_at.items() if step < self._steps - _TIMING_LIFE]:
            del self._ratios[stale], self._timed_at[stale]
