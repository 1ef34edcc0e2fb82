"""Prompt lookup: guesses that an answer goes on as its latest tokens did before, in the prompt or in itself."""

import sys
from collections.abc import Sequence

from mllama_gguf.engine.request import Request
from mllama_gguf.engine.speculation.estimates import Guess

# By the length of the n-gram that matched: how often the guess is right.
_PRIORS = {1: 0.2, 2: 0.4, 3: 0.5, 4: 0.65, 6: 0.75, 10: 0.9}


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
        return Guess(token, ("lookup", length, after < prompt, contested), _PRIORS[length])


def _spelled(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
