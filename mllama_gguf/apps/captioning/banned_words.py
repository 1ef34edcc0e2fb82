"""Keeps words out of an answer, in any case and however they are split into tokens."""

import bisect
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from mllama_gguf.engine.answer import Answer
from mllama_gguf.engine.params import LogitsProcessor
from mllama_gguf.processing.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # Bytes.


class BannedWords:
    """The token that would complete one is ruled out, unless it goes on into a longer word."""

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer) -> None:
        # `bytes.lower` folds only ASCII, so the other letters' cases are spelled out.
        cases = (case for word in words for case in (word, word.lower(), word.upper(), word.capitalize(), word.title()))
        self._words = {case.encode().lower() for case in cases}
        self._longest = max(map(len, self._words))
        self._tokenizer = tokenizer
        self._sorted = sorted((tokenizer.token_bytes(token).lower(), token) for token in range(len(tokenizer.tokens)))
        self._always = [token for data, token in self._sorted if self._contains_banned_word(data)]
        self._completing = functools.cache(self._find_completing)

    def processor(self, answer: Answer, before: str) -> LogitsProcessor:
        """For one answer, which goes on from the text `before`."""
        reach = self._longest + _LONGEST_CHARACTER

        def process(_: Tensor, scores: Tensor) -> Tensor:
            text = before.encode() + b"".join(map(self._tokenizer.token_bytes, answer.tokens))
            banned = [token for token in self._banned_tokens(text[-reach:].lower()) if token < scores.shape[1]]
            return scores.index_fill(1, torch.tensor(banned, dtype=torch.long, device=scores.device), -torch.inf)

        return process

    def _banned_tokens(self, text: bytes) -> list[int]:
        tokens = list(self._always)
        for word in self._words:
            for begun in range(len(word)):
                if text.endswith(word[:begun]) and _is_word_boundary(text[: len(text) - begun], word):
                    tokens += self._completing(word, begun)
        return tokens

    def _find_completing(self, word: bytes, begun: int) -> list[int]:
        rest = word[begun:]
        later = (self._sorted[at] for at in range(bisect.bisect_left(self._sorted, (rest,)), len(self._sorted)))
        found = itertools.takewhile(lambda entry: entry[0].startswith(rest), later)
        return [token for data, token in found if _is_word_boundary(word, data[len(rest) :])]

    def _contains_banned_word(self, data: bytes) -> bool:
        """Whether a word lies whole in the token, after its first byte."""
        return any(
            _is_word_boundary(data[:start], word) and _is_word_boundary(word, data[end:])
            for start in range(1, len(data))
            for end in range(start + 1, min(start + self._longest, len(data)) + 1)
            if (word := data[start:end]) in self._words
        )


def _is_word_boundary(left: bytes, right: bytes) -> bool:
    """Whether a word can end between them. In a script without cases, such as Chinese, one can anywhere."""
    ends = left.decode(errors="ignore")[-1:], right.decode(errors="ignore")[:1]
    return not all(end.isdigit() or end.lower() != end.upper() for end in ends)
