"""The keywords that shape an answer, checked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from mllama_gguf.errors import InputError, warn_once
from mllama_gguf.generation.sampling import Sampler

DEFAULTS: Mapping[str, Any] = {
    "max_new_tokens": 512,
    "temperature": 0.6,
    "top_p": 0.9,
    "top_k": None,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "stop": None,
}


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int
    stops: Sequence[str]
    sampler: Sampler

    @classmethod
    def parse(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """What the caller gives comes before what was stored with the model, and that before the defaults."""
        if unknown := [name for name in given if name not in DEFAULTS]:
            raise TypeError(f"MllamaPipeline got an unexpected keyword argument {unknown[0]!r}")
        values = {name: given.get(name, stored.get(name, default)) for name, default in DEFAULTS.items()}
        limit, stop = values.pop("max_new_tokens"), values.pop("stop")
        check_count("max_new_tokens", limit)
        stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop] * (stop is not None)
        if not all(isinstance(text, str) and text for text in stops):
            raise InputError(f"stop must be a string or a list of strings, none of them empty, got {stop!r}.")
        return cls(limit, stops, Sampler(**values))


def usable(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings stored with a model, less any that Ollama takes and we do not."""
    kept = {}
    for name, value in stored.items():
        try:
            Settings.parse({name: value}, {})
            kept[name] = value
        except ValueError as error:
            warn_once(f"A setting stored with the model is not applied: {error}")
    return kept


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, got {value!r}.")
