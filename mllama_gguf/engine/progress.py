"""How long it is until the first token, and a bar that shows it."""

import time
from typing import Any, NamedTuple

from tqdm import tqdm

_MEMORY = 0.9  # The share of its past that a rate keeps at each step.


class Progress(NamedTuple):
    stage: str
    seconds_left: float | None  # None until a step has been timed.


class Pace:
    """The seconds that recent steps of each kind took for their work."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, float]] = {}

    def record(self, kind: str, work: float, seconds: float) -> None:
        past_work, past_seconds = self._totals.get(kind, (0.0, 0.0))
        self._totals[kind] = _MEMORY * past_work + work, _MEMORY * past_seconds + seconds

    def seconds(self, work: dict[str, float]) -> float | None:
        """A kind that has not been timed is taken to go at the other's pace."""
        rates = {kind: seconds / done for kind, (done, seconds) in self._totals.items() if done}
        if not rates:
            return None
        return sum(amount * rates.get(kind, min(rates.values())) for kind, amount in work.items())


class ProgressBar:
    """Shows on a tqdm bar the wait for the first token, and then counts tokens."""

    def __init__(self, bar: Any) -> None:
        self._bar, self._tokens, self._format = bar, bar.total, getattr(bar, "bar_format", None)
        self._start, self._shown = time.perf_counter(), 0.0
        self._stage: str | None = None
        self._counting = False

    def show(self, progress: Progress) -> None:
        bar, (stage, left), now = self._bar, progress, time.perf_counter()
        if bar.disable or self._counting or (stage == self._stage and now - self._shown < bar.mininterval):
            return
        if self._stage is None:
            bar.bar_format = "{l_bar}{bar}| {elapsed}{postfix}"
            bar.reset(total=100)
        self._stage, self._shown, elapsed = stage, now, now - self._start
        bar.n = int(100 * elapsed / (elapsed + left)) if left else 0
        bar.set_postfix_str(stage if left is None else f"{stage}, {tqdm.format_interval(left + 0.5)} left")

    def count(self, tokens: int) -> None:
        bar = self._bar
        if not self._counting and self._stage is not None:
            bar.bar_format = self._format
            bar.set_postfix_str("", refresh=False)
            bar.reset(total=self._tokens)
        self._counting = True
        bar.update(max(tokens - bar.n, 0))
