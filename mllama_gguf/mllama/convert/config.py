"""From transformers' `config.json` and the settings beside it, in their old and new spellings, to GGUF's keys."""

import math
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders import Metadata
from mllama_gguf.loaders.safetensors import already_quantized
from mllama_gguf.mllama.tiling import DEVIATION, MEAN

# For each key: its name in config.json, and transformers' default, which a saved file may leave out.
_TEXT: dict[str, tuple[str, Any]] = {
    "block_count": ("num_hidden_layers", 32),
    "context_length": ("max_position_embeddings", 2048),
    "embedding_length": ("hidden_size", 4096),
    "feed_forward_length": ("intermediate_size", 11008),
    "attention.head_count": ("num_attention_heads", 32),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", 1e-6),
    "vocab_size": ("vocab_size", 32000),
}
_MLLAMA_TEXT = {
    "num_hidden_layers": 40,
    "max_position_embeddings": 131072,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "vocab_size": 128256,
    "rope_theta": 500000.0,
    "cross_attention_layers": [3, 8, 13, 18, 23, 28, 33, 38],
}
_VISION: dict[str, tuple[str, Any]] = {
    "block_count": ("num_hidden_layers", 32),
    "global.block_count": ("num_global_layers", 8),
    "intermediate_layers_indices": ("intermediate_layers_indices", [3, 7, 15, 23, 30]),
    "embedding_length": ("hidden_size", 1280),
    "feed_forward_length": ("intermediate_size", 5120),
    "attention.head_count": ("attention_heads", 16),
    "attention.layer_norm_epsilon": ("norm_eps", 1e-5),
    "image_size": ("image_size", 448),
    "patch_size": ("patch_size", 14),
    "max_num_tiles": ("max_num_tiles", 4),
    "num_channels": ("num_channels", 3),
}
# In generation_config.json: the settings that the pipeline has, and the values at which the others do nothing.
_GENERATION = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "max_new_tokens")}
_GENERATION |= {f"{name}_penalty": f"{name}_penalty" for name in ("repetition", "presence", "frequency")}
_GENERATION |= {"stop_strings": "stop"}
_UNSUPPORTED = dict.fromkeys(["num_beams", "typical_p"], 1) | dict.fromkeys(["epsilon_cutoff", "eta_cutoff"], 0)
_UNSUPPORTED |= dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"], 0)
_UNSUPPORTED |= dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"], 0)


class Config:
    def __init__(self, config: Metadata) -> None:
        self.architecture = config.values.get("model_type")
        if self.architecture not in ("mllama", "llama"):
            raise config.error(f"the model_type is {self.architecture!r:.80}, and only 'mllama' and 'llama' convert")
        if quantization := config.values.get("quantization_config"):
            raise already_quantized(
                config.path, config.get("quantization_config", dict).get("quant_method", quantization)
            )
        sees = self.architecture == "mllama"
        self.text = text = _part(config, "text_config", _MLLAMA_TEXT) if sees else _part(config, None, {})
        self.tied = not sees and text.get("tie_word_embeddings", bool, False)
        self.rope = Metadata(
            config.path, text.values | _part(text, "rope_scaling", _part(text, "rope_parameters", {}).values).values
        )
        _expect(text, "hidden_act", "silu")

        keys = _keys(text, _TEXT)
        width, heads = text.size("hidden_size", 4096), text.size("num_attention_heads", 32)
        self.head_size = text.size("head_dim", max(width // heads, 1), limit=4096)
        keys |= {
            "attention.head_count_kv": text.size("num_key_value_heads", heads),
            "rope.dimension_count": self.head_size,
            "rope.freq_base": _number(self.rope, "rope_theta", 10000.0),
        }
        if self.head_size * heads != width:
            keys |= {"attention.key_length": self.head_size, "attention.value_length": self.head_size}
        if sees:
            vision = _part(config, "vision_config", {})
            vision.values.setdefault("attention_heads", vision.values.get("num_attention_heads", 16))
            _expect(vision, "hidden_act", "gelu")
            keys["attention.cross_attention_layers"] = text.get_list("cross_attention_layers", int)
            taps = vision.get_list("intermediate_layers_indices", int, [])
            if any(type(tap) is not int for tap in taps) or taps != sorted(set(taps)):
                raise vision.error(f"intermediate_layers_indices is {taps!r:.80}, and a GGUF file needs them to rise")
            keys |= {f"vision.{key}": value for key, value in _keys(vision, _VISION).items()}
        self.keys = {"general.architecture": self.architecture}
        self.keys |= {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def rope_divisors(self) -> Tensor | None:
        """What each inverse frequency is divided by, which is how GGUF records any scaling."""
        rope = self.rope
        kind = rope.values.get("rope_type", rope.values.get("type", "default"))
        if kind == "default":
            return None
        if kind not in ("linear", "llama3"):
            raise rope.error(f"rope scaling of type {kind!r:.80} is not supported")
        factor, exponents = _number(rope, "factor"), torch.arange(0, self.head_size, 2).double() / self.head_size
        if kind == "linear":
            return torch.full_like(exponents, factor).float()
        # Pairs that turn often within the original context keep their frequency, and the slowest are scaled in full.
        low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        wavelengths = 2 * math.pi * _number(rope, "rope_theta", 10000.0) ** exponents
        kept = ((_number(rope, "original_max_position_embeddings") / wavelengths - low) / (high - low)).clamp(0, 1)
        return (1 / (kept + (1 - kept) / factor)).float()


def generation_defaults(generation: Metadata) -> dict[str, Any]:
    """What `generation_config.json` states, under the pipeline's keywords."""
    values = _part(generation, None, {}).values
    if ignored := [name for name, off in _UNSUPPORTED.items() if values.get(name) and values[name] != off]:
        warn_of_loss(f"{generation.path} has settings that are not applied: {', '.join(ignored)}.")
    defaults = {ours: values[name] for name, ours in _GENERATION.items() if name in values}
    return defaults | {"temperature": 0} if values.get("do_sample") is False else defaults


def check_preprocessor(preprocessor: Metadata) -> None:
    """A GGUF file does not record how pixels are normalized, so every reader does it in Meta's way."""
    advice = "If the weights were trained with Meta's normalization, remove that entry"
    for key in "do_rescale", "do_normalize":
        if preprocessor.values.get(key) is False:
            raise preprocessor.error(f"{key} is false, which a GGUF file cannot record. {advice}")
    for key, ours in ("image_mean", MEAN), ("image_std", DEVIATION):
        theirs = preprocessor.get_list(key, float, list(ours))
        if len(theirs) != 3 or any(abs(a - b) > 1e-3 for a, b in zip(theirs, ours, strict=True)):
            raise preprocessor.error(f"{key} is {theirs!r:.80}, and a GGUF file can only have Meta's. {advice}")


def _part(config: Metadata, key: str | None, defaults: dict[str, Any]) -> Metadata:
    """null stands for the default."""
    values = config.values if key is None else config.get(key, dict, {})
    return Metadata(config.path, defaults | {name: value for name, value in values.items() if value is not None})


def _keys(config: Metadata, table: dict[str, tuple[str, Any]]) -> dict[str, Any]:
    def read(name: str, default: Any) -> Any:
        if isinstance(default, list):
            return config.get_list(name, int, default)
        return _number(config, name, default) if isinstance(default, float) else config.size(name, default, 1 << 31)

    return {key: read(*entry) for key, entry in table.items()}


def _number(config: Metadata, key: str, default: float | None = None) -> float:
    """JSON may write a whole one without its point."""
    value = config.values.get(key)
    return float(config.size(key, limit=1 << 62)) if type(value) is int else config.positive(key, default)


def _expect(config: Metadata, key: str, wanted: str) -> None:
    if (value := config.get(key, str, wanted)) != wanted:
        raise config.error(f"{key} is {value!r:.80}, and only {wanted!r} is supported")
