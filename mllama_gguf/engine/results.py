"""What the pipeline returns."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Self

from diffusers.utils import BaseOutput

from mllama_gguf.engine.answer import FinishReason
from mllama_gguf.processing.tools import ToolCall


@dataclass
class Stats(BaseOutput):
    """Counts are totals over the batch. The two rates cover the steps after the first token, and are 0 without any."""

    prompt_tokens: int
    new_tokens: int
    seconds_to_first_token: float
    tokens_per_second: float
    bytes_per_second: float  # Of weights read.
    cached_tokens: int = 0  # Those of `prompt_tokens` that the prefix cache had.
    drafted_tokens: int = 0  # Guesses that the model was run on.
    accepted_tokens: int = 0  # Those of them that were right, each of which saved its answer a pass over the weights.


@dataclass(frozen=True)
class TokenLogprob:
    """By the model's own distribution, before temperature, penalties and grammar."""

    id: int
    text: str  # A control token's name, and U+FFFD for a part of a character.
    logprob: float
    top: list[tuple[int, float]]  # The likeliest ids with their logprobs, the likeliest first.


@dataclass
class MllamaPipelineOutput(BaseOutput):
    texts: list[str]
    sequences: list[list[int]]  # The new token ids, the stop token included.
    finish_reasons: list[FinishReason]
    stats: Stats
    logprobs: list[list[TokenLogprob]] | None = None  # If they were asked for: one for each of `sequences`.
    tool_calls: list[list[ToolCall]] | None = None  # If there were tools. An answer's text comes before its calls.


class Stream(Iterator[str]):
    """The pieces of one answer. `result` is None until the last has been taken. Closing it stops the model."""

    def __init__(self, pieces: Generator[str, None, MllamaPipelineOutput]) -> None:
        self.result: MllamaPipelineOutput | None = None
        self._pieces = pieces

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result = self.result or end.value
            raise StopIteration from None

    def close(self) -> None:
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
