"""Chooses the next token."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

# Sorting all 128,256 tokens takes about 10 ms on a CPU, and the nucleus is nearly always among the first few.
_LIKELY_NUCLEUS = 256


@dataclass(frozen=True)
class Sampler:
    """The filters apply in transformers' order: repetition penalty, temperature, top-k, top-p, min-p."""

    temperature: float
    top_p: float
    top_k: int | None
    min_p: float
    repetition_penalty: float

    def __post_init__(self) -> None:
        rules: dict[str, tuple[str, Callable[[float], bool]]] = {
            "temperature": ("0 or more", lambda value: 0 <= value < math.inf),
            "top_p": ("between 0 and 1", lambda value: 0 <= value <= 1),
            "min_p": ("between 0 and 1", lambda value: 0 <= value <= 1),
            "repetition_penalty": ("above 0", lambda value: 0 < value < math.inf),
        }
        for name, (rule, holds) in rules.items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not holds(float(value)):
                raise ValueError(f"{name} must be a number {rule}, got {value!r}.")
        if self.top_k is not None and (not isinstance(self.top_k, int | Integral) or self.top_k < 0):
            raise ValueError(f"top_k must be a whole number, 0 or more, got {self.top_k!r}.")

    def __call__(self, logits: Tensor, history: list[int], generator: torch.Generator | None) -> int:
        """`logits` is `[vocabulary]`, and `history` the prompt and the answer so far."""
        if not logits.max().isfinite():
            raise FloatingPointError("The logits are not finite: the weights are damaged, or float16 overflowed.")
        if self.repetition_penalty != 1:
            logits = self.penalize(logits, history)
        if self.temperature == 0:
            return int(logits.argmax())
        weights, tokens = self.candidates(logits)
        if generator is not None:
            weights = weights.to(generator.device)
        return int(tokens[int(torch.multinomial(weights, 1, generator=generator))])

    def penalize(self, logits: Tensor, history: list[int]) -> Tensor:
        # The image token has no logit.
        seen = torch.tensor([token for token in set(history) if token < len(logits)], device=logits.device).long()
        scores, penalty = logits[seen], self.repetition_penalty
        return logits.index_put((seen,), torch.where(scores > 0, scores / penalty, scores * penalty))

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' relative weights, zero where filtered out, and their ids."""
        weights = ((logits - logits.max()) / max(self.temperature, 1e-30)).softmax(-1)
        if self.top_k:
            weights, tokens = weights.topk(min(self.top_k, len(weights)))
            weights = weights / weights.sum()
        elif self.top_p < 1:
            likely = weights.topk(min(_LIKELY_NUCLEUS, len(weights)))
            weights, tokens = likely if likely.values.sum() >= self.top_p else weights.sort(descending=True)
        else:
            tokens = torch.arange(len(weights), device=weights.device)
        if self.top_p < 1:
            weights[1:] *= weights.cumsum(0)[:-1] < self.top_p
        return weights * (weights >= self.min_p * weights.max()), tokens
