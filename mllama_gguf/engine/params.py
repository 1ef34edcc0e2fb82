"""The keywords that shape an answer, checked."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from torch import Tensor

from mllama_gguf.errors import InputError, warn_of_loss

MAX_TOP_LOGPROBS = 20

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]  # From `input_ids` and `scores` to scores, as in transformers.

_RULES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("0 or more", lambda value: 0 <= value < math.inf),
    "top_p": ("between 0 and 1", lambda value: 0 <= value <= 1),
    "min_p": ("between 0 and 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("above 0", lambda value: 0 < value < math.inf),
    "presence_penalty": ("between -100 and 100", lambda value: abs(value) <= 100),
    "frequency_penalty": ("between -100 and 100", lambda value: abs(value) <= 100),
}


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int = 512
    temperature: float = 0.6
    top_p: float = 0.9
    top_k: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logits_processor: Sequence[LogitsProcessor] = ()
    logprobs: int | None = None
    stop: Sequence[str] = ()
    # The rest are not keywords of the pipeline.
    penalty_window: int | None = None  # As in Ollama, all penalties count so many of the latest tokens, prompt or not.
    ignore_eos: bool = False
    # Who asks, where callers do not trust each other. Only equal salts share caches, and then only whole messages.
    cache_salt: str | None = None

    @classmethod
    def parse(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """What the caller gives comes before what was stored with the model, and that before the defaults."""
        if unknown := [name for name in given if name not in KEYWORDS]:
            raise TypeError(f"MllamaPipeline got an unexpected keyword argument {unknown[0]!r}")
        values = {name: value for name, value in {**stored, **given}.items() if name in _STORABLE}
        for name, read in ("stop", _stops), ("logit_bias", _biases), ("logits_processor", _processors):
            if (value := values.pop(name, None)) is not None:
                values[name] = read(value)
        return cls(**values)

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens)
        for name, (rule, holds) in _RULES.items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not holds(float(value)):
                raise InputError(f"{name} must be a number {rule}, got {value!r}.")
        for name in "top_k", "penalty_window":
            if (value := getattr(self, name)) is not None and (not isinstance(value, int | Integral) or value < 0):
                raise InputError(f"{name} must be a whole number, 0 or more, got {value!r}.")
        if (top := self.logprobs) is not None and not (_is_whole(top) and 0 <= top <= MAX_TOP_LOGPROBS):
            raise InputError(f"logprobs must be a number of alternatives from 0 to {MAX_TOP_LOGPROBS}, got {top!r}.")


KEYWORDS = frozenset(each.name for each in fields(SamplingParams)) - {"penalty_window", "ignore_eos", "cache_salt"}
_STORABLE = KEYWORDS | {"penalty_window"}


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _stops(given: Any) -> list[str]:
    stops = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, got {given!r}.")
    return stops


def _biases(given: Any) -> dict[int, float]:
    """JSON, and so OpenAI's API, spells the token ids as strings."""
    if not isinstance(given, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, got {given!r:.200}.")
    for token, bias in given.items():
        if not (_is_whole(token) or (isinstance(token, str) and token.isdecimal())):
            raise InputError(f"logit_bias takes token ids as its keys, got {token!r:.80}.")
        if not isinstance(bias, Real) or not -math.inf <= float(bias) <= 100:
            raise InputError(f"logit_bias takes numbers up to 100, and -inf, got {bias!r:.80} for token {token}.")
    return {int(token): float(bias) for token, bias in given.items()}


def _processors(given: Any) -> list[LogitsProcessor]:
    processors = list(given) if isinstance(given, Iterable) else [given]
    if not all(map(callable, processors)):
        raise InputError(f"logits_processor must be a list of callables, got {given!r:.200}.")
    return processors


def usable(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings stored with a model, less any whose value is unfit."""
    kept = {}
    for name, value in stored.items():
        try:
            SamplingParams.parse({name: value}, {})
            if name == "system" and not isinstance(value, str | None):
                raise InputError(f"system must be a string, got {value!r:.80}.")
            kept[name] = value
        except ValueError as error:
            warn_of_loss(f"A setting stored with the model is not applied: {error}")
    return kept


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, got {value!r}.")
