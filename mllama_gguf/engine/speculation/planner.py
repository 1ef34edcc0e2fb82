"""Decides which tokens to draft, and how many of them are worth a row of the step."""

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from mllama_gguf.engine.request import Request
from mllama_gguf.engine.speculation.draft import DraftState
from mllama_gguf.engine.speculation.draft_model import DraftModel
from mllama_gguf.engine.speculation.estimates import MAX_ROWS, Acceptance, Guess, StepCosts
from mllama_gguf.errors import InputError

_HOPELESS = 0.05  # A draft whose chance falls below this is not made longer.
_ANY_MODEL = "any model", 0.7  # The kind and the prior of a draft model's guess, before its confidence is known.
_PRIOR_GAIN, _GAIN_MEMORY = 1.5, 0.95
_PROBE_EVERY = 32  # Steps without the draft model, after which it runs anyway to see if it has become worth it.


class _Price(NamedTuple):
    """In expected tokens: what the time would yield at the rate of the step as planned so far."""

    row: float
    model_step: float


class Planner:
    """It maximizes a step's expected tokens for its time.

    A guess costs nothing to judge, since the answer later shows if it was right. So the acceptance rates stay
    current even while nothing is worth verifying.
    """

    def __init__(self, model: DraftModel | None, vocabulary: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self.costs = defaultdict[int, StepCosts](StepCosts)  # By the size of the batch.
        self._acceptance = Acceptance()
        self._drafts: dict[Request, DraftState] = {}
        self._model_gain = _PRIOR_GAIN  # The speed-up that was expected of recent steps that ran the draft model.
        self._idle_steps = _PROBE_EVERY  # Since the last of them.

    def plan(self, requests: Sequence[Request], rows: int, room: int) -> dict[Request, list[int]]:
        """The drafts of `requests`, in a step that has `rows` without them, and `room` for so many more slots."""
        if (most := min(MAX_ROWS - rows, room)) < 1 or self.costs[rows].needs_plain_step:
            return {}
        drafts, costs = list(map(self._restarted, requests)), self.costs[rows].up_to(most)
        model_cost = self._model.step_seconds.value / self.costs[rows].plain_seconds.value if self._model else 0.0
        self._idle_steps += rows == 1
        self._grow(drafts, rows, costs, model_cost)

        ranked = sorted(((chance, draft) for draft in drafts for chance in draft.chances), key=lambda each: -each[0])
        expected = list(itertools.accumulate((chance for chance, _ in ranked), initial=float(rows)))
        count = max(range(len(expected)), key=lambda count: expected[count] / costs[count])
        if model_steps := sum(draft.model_steps for draft in drafts):
            gain = expected[count] / rows / (costs[count] + model_steps * model_cost)
            self._model_gain, self._idle_steps = _GAIN_MEMORY * self._model_gain + (1 - _GAIN_MEMORY) * gain, 0
        chosen = [draft for _, draft in ranked[:count]]
        return {draft.request: draft.tokens[: chosen.count(draft)] for draft in chosen}

    def prune(self, running: Container[Request]) -> None:
        self._drafts = {request: draft for request, draft in self._drafts.items() if request in running}
        if self._model:
            self._model.prune(running)

    def _restarted(self, request: Request) -> DraftState:
        if request not in self._drafts:
            # The rates show in an answer's speed, and tell of the answers and schemas that they were learnt from.
            acceptance = self._acceptance if request.params.cache_salt is None else Acceptance()
            self._drafts[request] = DraftState(request, acceptance)
        draft = self._drafts[request]
        for guess, hit in draft.judged():
            draft.acceptance.record(guess.kind, hit)
        draft.restart()
        return draft

    def _grow(self, drafts: list[DraftState], rows: int, costs: list[float], model_cost: float) -> None:
        """Add tokens while `costs` has room, each to the draft that is likeliest to be right so far."""
        growing, expected, count = list(drafts), float(rows), 0
        while growing and count + 1 < len(costs):
            draft = max(growing, key=lambda draft: draft.chance)
            # Kernels take rows in groups, so one more row may cost much where three more cost little each.
            row_cost = min((cost - costs[count]) / more for more, cost in enumerate(costs[count + 1 : count + 4], 1))
            rate = expected / (costs[count] + model_cost * sum(each.model_steps for each in drafts))
            try:
                extended = self._extend(draft, _Price(rate * row_cost, rate * model_cost))
            except InputError:  # The draft took its grammar to a limit, which the answer may never reach.
                extended = False
                del self._drafts[draft.request]
            if extended:
                expected, count = expected + draft.chance, count + 1
            else:
                growing.remove(draft)

    def _extend(self, draft: DraftState, price: _Price) -> bool:
        """Whether it got another token."""
        if draft.chance < _HOPELESS or draft.is_full:
            return False
        guesses, overall = draft.free_guesses(), []
        if self._model and self._model_pays(draft, max(map(draft.rate, guesses), default=0.0), price):
            ruled_out = draft.guide.ruled_out(draft.continued, self._model.vocabulary) if draft.guide else None
            guess = self._model.guess(draft.request, draft.tokens, ruled_out)
            draft.model_steps, draft.model_is_behind = draft.model_steps + 1, guess is None
            if guess:
                guesses.append(guess)
                overall.append(Guess(guess.token, *_ANY_MODEL))
        draft.guesses.append(guesses + overall)
        best = max(guesses, key=draft.rate, default=None)
        if best is None or best.token in draft.request.answer.stop_ids or best.token >= self._vocabulary:
            return False
        draft.chances.append(draft.chance * draft.rate(best))
        draft.tokens.append(best.token)
        return True

    def _model_pays(self, draft: DraftState, free_rate: float, price: _Price) -> bool:
        """Whether a step of the draft model is likely to beat both a free guess and no guess."""
        if draft.model_is_behind:
            return False
        probing = self._idle_steps > _PROBE_EVERY
        if probing and draft.model_steps < 2:  # The first catches up, so only the second shows what a step takes.
            return True
        gain = draft.chance * draft.acceptance.rate(*_ANY_MODEL) - max(draft.chance * free_rate, price.row)
        return gain > price.model_step and (probing or self._model_gain > 1)
