"""The settings for generating that a file keeps with its model, under the pipeline's keywords."""

from collections.abc import Mapping
from typing import Any

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders.metadata import Metadata

PREFIXES = _GGUF, _OURS = "general.sampling.", "mllama-gguf.defaults."  # Ours are for what GGUF has no key for.
_KEYS: dict[str, tuple[str, type]] = {
    "temperature": (f"{_GGUF}temp", float),
    "top_k": (f"{_GGUF}top_k", int),
    "top_p": (f"{_GGUF}top_p", float),
    "min_p": (f"{_GGUF}min_p", float),
    "repetition_penalty": (f"{_GGUF}penalty_repeat", float),
    "penalty_window": (f"{_GGUF}penalty_last_n", int),
    "presence_penalty": (f"{_OURS}presence_penalty", float),
    "frequency_penalty": (f"{_OURS}frequency_penalty", float),
    "max_new_tokens": (f"{_OURS}max_new_tokens", int),
    "stop": (f"{_OURS}stop", list),
    "system": (f"{_OURS}system", str),
}
_UNSUPPORTED = f"{_GGUF}mirostat", f"{_GGUF}xtc_probability"  # 0 turns each off.
_LEAST = {"max_new_tokens": 1, "penalty_window": 0}  # In llama.cpp and Ollama, less means no limit.


def read_defaults(keys: Metadata, beside: Mapping[str, Any]) -> dict[str, Any]:
    """What was stored `beside` the file, as by Ollama, comes before its keys. The values are not checked."""
    if ignored := [key for key in _UNSUPPORTED if keys.values.get(key)]:
        warn_of_loss(f"{keys.path} has settings that are not applied: {', '.join(ignored)}.")
    own = {name: _as_typed(keys.values[key]) for name, (key, _) in _KEYS.items() if key in keys.values}
    stored = {name: value for name, value in {**own, **beside}.items() if not _is_off(name, value)}
    return stored | ({"top_k": max(top_k, 0)} if isinstance(top_k := stored.get("top_k"), int) else {})  # 0 is none.


def with_defaults(keys: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`keys`, with these checked settings in place of the ones that they record."""
    if lost := [name for name, value in defaults.items() if name not in _KEYS and value]:
        warn_of_loss(f"A GGUF file has no key for these settings, which are left out: {', '.join(lost)}.")
    recorded, values = {key for key, _ in _KEYS.values()}, dict(defaults)
    if isinstance(stop := values.get("stop"), str):
        values["stop"] = [stop]
    new = {key: kind(values[name]) for name, (key, kind) in _KEYS.items() if values.get(name) is not None}
    return {key: value for key, value in keys.items() if key not in recorded} | new


def _as_typed(value: Any) -> Any:
    """float32 holds 0.6 as 0.6000000238."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _is_off(name: str, value: object) -> bool:
    if name in ("presence_penalty", "frequency_penalty"):
        return value == 0
    return name in _LEAST and isinstance(value, int) and value < _LEAST[name]
