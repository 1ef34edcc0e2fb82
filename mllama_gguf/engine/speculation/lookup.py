"""Prompt lookup: guesses that an answer goes on as its latest tokens did before, in the prompt or in itself."""

import sys
from collections.abc import Sequence

from mllama_gguf.engine.request import Request
from mllama_gguf.engine.speculation.estimates import Guess

# By the length of the n-gram that matched: how often the guess is right.
_PRIORS = {1: 0.25, 2: 0.45, 3: 0.6, 4: 0.7, 6: 0.85, 10: 0.9}
_CONTESTED = 0.4  # The share of that which is left if the n-gram first went on in another way.


class Lookup:
    """For one request. It spells each token as a character, since `str.rfind` outruns an index kept in Python."""

    def __init__(self, request: Request) -> None:
        self._request, self._text = request, _spelled(request.prompt.ids)

    def guess(self, draft: Sequence[int]) -> Guess | None:
        """The token after the latest occurrence of the longest n-gram that ends the answer and `draft`."""
        request, prompt = self._request, len(self._request.prompt.ids)
        self._text += _spelled(request.answer.tokens[len(self._text) - prompt :])
        text, length, after = self._text + _spelled(draft), 0, 0
        for size in _PRIORS:
            if (start := text.rfind(text[-size:], 0, -1)) < 0:
                break
            length, after = size, start + size
        if not length:
            return None
        token = request.token(after) if after < request.length else draft[after - request.length]
        contested = text[text.find(text[-length:]) + length] != text[after]
        prior = _PRIORS[length] * (_CONTESTED if contested else 1)
        return Guess(token, ("lookup", length, after < prompt, contested), prior)


def _spelled(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
