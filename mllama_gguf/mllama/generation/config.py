"""The keywords of `generate`, checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from mllama_gguf.engine.client import MAX_BATCH
from mllama_gguf.engine.params import SamplingParams, check_count
from mllama_gguf.errors import USE_LOAD_MODEL, InputError, not_imitated
from mllama_gguf.processing.tokenizer import Tokenizer

# They change no token: the engine has its own cache, and the others are for beams or describe a configuration.
_WITHOUT_EFFECT = {"use_cache", "cache_implementation", "disable_compile", "compile_config", "tokenizer"}
_WITHOUT_EFFECT |= {"length_penalty", "early_stopping", "bos_token_id", "transformers_version", "_from_model_config"}
_WITHOUT_EFFECT |= {"labels"}  # It comes with a collated batch.
# The values, beside None, at which a keyword that is not supported asks for nothing.
_NEUTRAL = dict.fromkeys(
    ["num_beams", "num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1
)
_NEUTRAL |= dict.fromkeys(["no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "diversity_penalty"], 0)
_NEUTRAL |= dict.fromkeys(["output_attentions", "output_hidden_states", "renormalize_logits", "synced_gpus"], False)
_BY_PROCESSOR = "Pass transformers' class for it in logits_processor."
_ADVICE = {
    "num_beams": "There is no beam search. Sample several answers with num_return_sequences.",
    "assistant_model": "Load the pipeline with draft= for speculative decoding.",
    "prompt_lookup_num_tokens": "Load the pipeline with draft='lookup'.",
    "max_time": "Pass transformers' MaxTimeCriteria in stopping_criteria.",
    "output_hidden_states": "Call the model on the sequences with output_hidden_states=True.",
    **dict.fromkeys(["past_key_values", "cache"], "The pipeline's prefix cache reuses earlier calls' work by itself."),
    **dict.fromkeys(["no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "sequence_bias"], _BY_PROCESSOR),
    **dict.fromkeys(["prefix_allowed_tokens_fn", "typical_p", "begin_suppress_tokens"], _BY_PROCESSOR),
}
# None turns each off.
_FILTERS = {"temperature": 1.0, "top_p": 1.0, "top_k": None, "min_p": 0.0, "repetition_penalty": 1.0}
_FILTERS |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
# From the pipeline's names for what a model may store.
_STORED = {name: name for name in (*_FILTERS, "penalty_window", "max_new_tokens")} | {"stop": "stop_strings"}
# Meta's `generation_config.json`, with transformers' own `top_k`.
_METAS = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 50, "max_new_tokens": None}


class GenerationConfig(SimpleNamespace):
    """`generate` checks the settings, and refuses any that it does not support."""

    def update(self, **settings: Any) -> None:
        vars(self).update(settings)

    def __getattr__(self, name: str) -> NoReturn:
        raise not_imitated(self, name)


def default_config(tokenizer: Tokenizer, stored: Mapping[str, Any]) -> GenerationConfig:
    ids = {"bos_token_id": tokenizer.bos_id, "pad_token_id": tokenizer.pad_id}
    own = {theirs: stored[name] for name, theirs in _STORED.items() if name in stored}
    return GenerationConfig(**_METAS | own, **ids, eos_token_id=sorted(tokenizer.stop_ids))


@dataclass(frozen=True)
class GenerateOptions:
    params: SamplingParams  # Its `temperature` is 0 for greedy search.
    eos_token_id: frozenset[int]
    pad_token_id: int  # -1 if there is none.
    stopping_criteria: Sequence[Callable[..., Any]]
    has_limit: bool  # Whether anyone chose `max_new_tokens`.
    min_new_tokens: int = 0
    num_return_sequences: int = 1
    return_dict_in_generate: bool = False
    output_scores: bool = False
    output_logits: bool = False

    @classmethod
    def parse(cls, stored: Any, keywords: Mapping[str, Any], shape: Sequence[int]) -> Self:
        """`keywords` come before their `generation_config`, and that before `stored`. `shape` is that of the ids."""
        given = dict(keywords)
        given = _settings(given.pop("generation_config", None)) | given
        values = _settings(stored)
        if given.get("max_length") is not None:
            values.pop("max_new_tokens", None)
        if given.get("do_sample") and values.get("temperature") == 0:  # The model's own default is greedy search.
            values["temperature"] = _METAS["temperature"]
        values |= given

        sampling = {name: off if (own := values.pop(name, None)) is None else own for name, off in _FILTERS.items()}
        if not values.pop("do_sample", False):
            sampling["temperature"] = 0
        sampling |= {"stop": values.pop("stop_strings", None), "logits_processor": values.pop("logits_processor", None)}
        total, new = values.pop("max_length", None), values.pop("max_new_tokens", None)
        if new is None and total is not None:
            check_count("max_length", total)
            if (new := total - shape[1]) < 1:
                raise InputError(f"max_length={total} leaves no room after {shape[1]} tokens. Use max_new_tokens.")
        params = SamplingParams.parse({} if new is None else {"max_new_tokens": new}, sampling)
        params = replace(params, penalty_window=values.pop("penalty_window", None))

        if isinstance(least := values.get("min_length"), Integral | None) and values.pop("min_length", None):
            values["min_new_tokens"] = values.get("min_new_tokens") or max(int(least or 0) - shape[1], 0)
        stops = _token_ids("eos_token_id", values.pop("eos_token_id", None))
        pad = [*_token_ids("pad_token_id", values.pop("pad_token_id", None)), *stops, -1][0]
        criteria = values.pop("stopping_criteria", None) or []
        if not isinstance(criteria, list | tuple) or not all(map(callable, criteria)):
            raise InputError(f"stopping_criteria must be a list of callables, got {criteria!r:.200}.")
        rest = {each.name: values.pop(each.name, None) for each in fields(cls) if each.default is not MISSING}
        for name, value in values.items():
            _refuse(name, value)
        rest = {name: value for name, value in rest.items() if value is not None}
        options = cls(params, frozenset(stops), pad, criteria, has_limit=new is not None, **rest)
        options._check(shape[0])
        return options

    def _check(self, prompts: int) -> None:
        check_count("num_return_sequences", self.num_return_sequences)
        if not isinstance(self.min_new_tokens, Integral) or self.min_new_tokens < 0:
            raise InputError(f"min_new_tokens must be a whole number, 0 or more, got {self.min_new_tokens!r:.80}.")
        if self.num_return_sequences > 1 and self.params.temperature == 0:
            raise InputError("num_return_sequences above 1 needs do_sample=True, or all would be the same.")
        if (rows := prompts * self.num_return_sequences) > MAX_BATCH:
            raise InputError(f"A batch has at most {MAX_BATCH} sequences, got {rows}.")


def _settings(config: Any) -> dict[str, Any]:
    """What is set in transformers' `GenerationConfig`, or in ours."""
    if config is not None and not hasattr(config, "do_sample"):
        raise TypeError(f"generation_config must be a GenerationConfig, got {type(config).__name__}.")
    values = {} if config is None else config.to_diff_dict() if hasattr(config, "to_diff_dict") else vars(config)
    return {name: value for name, value in values.items() if value is not None}


def _token_ids(name: str, given: Any) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    ids = list(ids) if isinstance(ids, list | tuple | set) else [] if ids is None else [ids]
    if not all(isinstance(token, Integral) for token in ids):
        raise InputError(f"{name} must be token ids, got {given!r:.200}.")
    return list(map(int, ids))


def _refuse(name: str, value: Any) -> None:
    is_neutral = value is None or (isinstance(value, int | float) and value == _NEUTRAL.get(name))
    if name not in _WITHOUT_EFFECT and not is_neutral:
        shown = f"{name}={value}" if isinstance(value, int | float) else name
        raise InputError(
            " ".join(filter(None, [f"generate() does not support {shown}.", _ADVICE.get(name), USE_LOAD_MODEL]))
        )
