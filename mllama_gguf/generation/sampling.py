"""Chooses the next token."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from mllama_gguf.errors import InputError
from mllama_gguf.generation.space import upload

# Sorting all 128,256 tokens takes about 10 ms on a CPU, and the nucleus is nearly always among the first few.
_LIKELY_NUCLEUS = 256
_NO_TOKEN = -1


def seeded(seed: int) -> torch.Generator:
    """From any whole number, where torch takes only 64 bits."""
    return torch.Generator().manual_seed(seed % 2**64)


def fetch(draws: list[Tensor]) -> list[int]:
    """The tokens of a step. This is its only wait for the device."""
    tokens = torch.stack(draws).tolist()
    if _NO_TOKEN in tokens:
        raise FloatingPointError(
            "The logits are not finite: the weights are damaged, or float16 overflowed and another dtype is needed."
        )
    return tokens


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
                raise InputError(f"{name} must be a number {rule}, got {value!r}.")
        if self.top_k is not None and (not isinstance(self.top_k, int | Integral) or self.top_k < 0):
            raise InputError(f"top_k must be a whole number, 0 or more, got {self.top_k!r}.")

    def __call__(self, logits: Tensor, history: list[int], generator: torch.Generator | None) -> Tensor:
        """A draw for `fetch`, on the device. `logits` is `[vocabulary]`, and `history` the prompt and answer so far."""
        finite = logits.max().isfinite()
        if self.repetition_penalty != 1:
            logits = self.penalize(logits, history)
        if self.temperature == 0:
            return logits.argmax().where(finite, _NO_TOKEN)
        weights, tokens = self.candidates(logits)
        # This is `torch.multinomial`, whose checks would wait for a GPU or halt it.
        noise = torch.empty_like(weights, device=generator.device if generator else None)
        noise = upload(noise.exponential_(generator=generator), weights.device).clamp_(min=1e-30)
        return tokens.gather(0, (weights / noise).argmax(0, keepdim=True))[0].where(finite, _NO_TOKEN)

    def penalize(self, logits: Tensor, history: list[int]) -> Tensor:
        # The image token has no logit.
        seen = upload(torch.tensor([token for token in set(history) if token < len(logits)]).long(), logits.device)
        scores, penalty = logits[seen], self.repetition_penalty
        return logits.index_put((seen,), torch.where(scores > 0, scores / penalty, scores * penalty))

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' relative weights, zero where filtered out, and their ids."""
        weights = ((logits - logits.max()) / max(self.temperature, 1e-30)).softmax(-1)
        if self.top_k:
            weights, tokens = weights.topk(min(self.top_k, len(weights)))
            weights = weights / weights.sum()
        elif self.top_p < 1:
            weights, tokens = self._nucleus_first(weights)
        else:
            tokens = torch.arange(len(weights), device=weights.device)
        if self.top_p < 1:
            weights[1:] *= weights.cumsum(0)[:-1] < self.top_p
        return weights * (weights >= self.min_p * weights.max()), tokens

    def _nucleus_first(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        if weights.is_cpu:  # A GPU sorts them all sooner than the host can look.
            likely = weights.topk(min(_LIKELY_NUCLEUS, len(weights)))
            if likely.values.sum() >= self.top_p:
                return likely
        return weights.sort(descending=True)
