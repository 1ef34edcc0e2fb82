"""The settings with which a model from `load_model` generates."""

from typing import Any

from transformers import GenerationConfig

from mllama_gguf.engine.params import usable
from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders.defaults import read_defaults
from mllama_gguf.processing.tokenizer import stop_ids
from mllama_gguf.transformers.checkpoint import Checkpoint, Settings

_SAMPLING = "temperature", "top_k", "top_p", "min_p"
_ALWAYS = "repetition_penalty", "max_new_tokens"


def token_ids(holder: Any) -> Settings:
    return {name: getattr(holder, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}


def generation_config(checkpoint: Checkpoint, tokenizer: Any, sampling: Settings) -> GenerationConfig:
    """The converter copies a few of the original settings, and never `do_sample`. So those come first if known."""
    keys, special, settings = checkpoint.keys, tokenizer.get_added_vocab(), token_ids(tokenizer)
    stops = stop_ids(keys, special)
    settings["eos_token_id"] = sorted(stops, key=lambda stop: (stop != tokenizer.eos_token_id, stop)) or None
    if checkpoint.original.generation:
        return GenerationConfig.from_dict(settings | checkpoint.original.generation)

    stored = sampling | usable(read_defaults(keys, checkpoint.text.source.defaults))
    samples = stored.get("temperature", 0) > 0
    settings |= {name: stored[name] for name in _ALWAYS + _SAMPLING * samples if name in stored}
    stored["stop"] = [stop for stop in stored.get("stop") or [] if stop not in special]
    if lost := [name for name in ("system", "stop", "presence_penalty", "frequency_penalty") if stored.get(name)]:
        warn_of_loss(f"{keys.path} is stored with settings that generate() does not apply: {', '.join(lost)}.")
    return GenerationConfig.from_dict(settings | ({"do_sample": True} if samples else {}))
