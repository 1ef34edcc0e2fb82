"""One request's draft as it grows, and the guesses that need no model."""

from collections.abc import Iterator

from mllama_gguf.engine.request import Request
from mllama_gguf.engine.speculation.estimates import Acceptance, Guess
from mllama_gguf.engine.speculation.lookup import Lookup


class DraftState:
    def __init__(self, request: Request, acceptance: Acceptance) -> None:
        self.request, self.acceptance, self._lookup = request, acceptance, Lookup(request)
        self.guide = request.guide.fork() if request.guide else None
        self.restart()

    def restart(self) -> None:
        """Begin an empty draft after the answer as it now stands."""
        self._start = len(self.request.answer.tokens)
        self.tokens: list[int] = []
        self.chances: list[float] = []  # For each token, that the draft is right up to and including it.
        self.guesses: list[list[Guess]] = []  # What the drafters said at each token, and perhaps after the last.
        self.model_steps, self.model_is_behind = 0, False

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    @property
    def continued(self) -> list[int]:
        """The answer, with the draft after it."""
        return self.request.answer.tokens + self.tokens

    @property
    def is_full(self) -> bool:
        """An answer's last token needs no logits after it, so it is never drafted."""
        return self._start + len(self.tokens) + 1 >= self.request.answer.limit

    def rate(self, guess: Guess) -> float:
        return self.acceptance.rate(guess.kind, guess.prior)

    def judged(self) -> Iterator[tuple[Guess, bool]]:
        """Whether each guess was right, as far as the answer has since followed the draft."""
        actual = self.request.answer.tokens[self._start :]
        for guesses, drafted, token in zip(self.guesses, [*self.tokens, None], actual, strict=False):
            yield from ((guess, guess.token == token) for guess in guesses)
            if drafted != token:
                return

    def free_guesses(self) -> list[Guess]:
        """At the token after the draft, by lookup and by the schema."""
        found = self._lookup.guess(self.tokens)
        guesses = [found] if found else []
        if not self.guide:
            return guesses
        answer = self.continued
        if (token := self.guide.forced(answer)) is not None:
            return [Guess(token, "forced", 0.98)]
        if (token := self.guide.likely(answer)) is not None:
            guesses.append(Guess(token, ("likely", token), 0.8))
        elif found and self.guesses and any(guess.kind == ("likely", answer[-1]) for guess in self.guesses[-1]):
            # A value begins. The schema's text before it matches that before other values, which says little.
            guesses = [Guess(found.token, "new value", 0.15)]
        return [guess for guess in guesses if self.guide.allows(answer, guess.token)]
