"""The engine gives each step's logits, and the tokens are chosen here, for the whole batch as in transformers."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers.utils import BaseOutput
from torch import Tensor

from mllama_gguf.engine.answer import Answer
from mllama_gguf.engine.client import EngineClient
from mllama_gguf.engine.engine import MAX_LENGTH, Engine
from mllama_gguf.engine.logits import candidates, processed
from mllama_gguf.engine.request import Call, Request, TokenEvent
from mllama_gguf.errors import USE_LOAD_MODEL, InputError, warn_of_loss
from mllama_gguf.internals import forward_hook_tables
from mllama_gguf.mllama.generation.config import GenerateOptions
from mllama_gguf.mllama.generation.prompts import INPUTS, check_ids, prompts_of
from mllama_gguf.processing.tokenizer import Tokenizer


@dataclass
class GenerateOutput(BaseOutput):
    sequences: Tensor
    scores: tuple[Tensor, ...] | None = None  # For each step, after the processors, the temperature and the filters.
    logits: tuple[Tensor, ...] | None = None  # For each step, the model's own.


@torch.no_grad()
def generate(
    model: Any, engine: Engine | None, tokenizer: Tokenizer, ids: Any, streamer: Any, keywords: dict[str, Any]
) -> Tensor | GenerateOutput:
    """Without an `engine` the model gets one for this call, and so keeps no cache."""
    if keywords.get("inputs_embeds") is not None:
        raise InputError(f"generate() does not support inputs_embeds. {USE_LOAD_MODEL}")
    check_ids(ids, model)
    inputs = {name: keywords.pop(name, None) for name in INPUTS}
    options = GenerateOptions.parse(model.generation_config, keywords, ids.shape)
    if inputs["attention_mask"] is None and options.pad_token_id not in options.eos_token_id:
        inputs["attention_mask"] = ids != options.pad_token_id  # As transformers infers it.
    _refuse_mixed_adapters(model)
    prompts, params = prompts_of(model, tokenizer.image_id, ids, **inputs), options.params

    engine = engine or Engine(model, tokenizer, max(MAX_LENGTH, ids.shape[1] + params.max_new_tokens))
    client, call, requests = EngineClient(engine, {}), Call(caller_samples=True), []
    for prompt in prompts:
        for _ in range(options.num_return_sequences):
            answer = Answer(
                tokenizer, min(params.max_new_tokens, client.room_after(prompt)), params.stop, ignore_eos=True
            )
            answer.stop_ids |= options.eos_token_id
            requests.append(Request(call, prompt, params, answer))

    with closing(client.events(requests, raising=True)) as events:
        sequences = ids.long().repeat_interleave(options.num_return_sequences, dim=0)
        output = _decode(sequences, requests, events, options, streamer)
    limits = [each.answer.limit for each in requests if each.answer.finish_reason == "length"]
    if any(limit < params.max_new_tokens for limit in limits):
        warn_of_loss(f"An answer ended at the pipeline's max_length={client.max_length}. Load it with a larger one.")
    elif limits and not options.has_limit:
        warn_of_loss(f"An answer ended at the default of {params.max_new_tokens} tokens. Pass max_new_tokens.")
    return output if options.return_dict_in_generate else output.sequences


def _refuse_mixed_adapters(model: Any) -> None:
    """peft takes `adapter_names` out of the keywords, and hands it to its layers in hooks that count on fixed rows."""
    tables = forward_hook_tables(model.modules())
    found = [
        (own, key) for own in tables for key, hook in own.items() if "adapter_names" in getattr(hook, "keywords", ())
    ]
    for table, key in found:  # peft would leave them behind after the error.
        del table[key]
    if found:
        raise InputError("generate() does not support adapter_names. Use peft's set_adapter or disable_adapter.")


def _decode(
    sequences: Tensor, requests: list[Request], events: Iterator[TokenEvent], options: GenerateOptions, streamer: Any
) -> GenerateOutput:
    all_scores: tuple[Tensor, ...] | None = () if options.return_dict_in_generate and options.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if options.return_dict_in_generate and options.output_logits else None
    if streamer is not None:
        streamer.put(sequences.cpu())
    while running := [request for request in requests if not request.answer.finish_reason]:
        for _ in running:
            next(events)
        logits = _stacked(requests).to(sequences.device)
        ended = torch.tensor([request not in running for request in requests], device=sequences.device)
        scores = _scores(logits, sequences, requests, options)
        tokens = _choose(scores, ended, options)
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        if streamer is not None:
            streamer.put(tokens.cpu())
        for criterion in options.stopping_criteria:
            ended = ended | torch.as_tensor(criterion(sequences, all_scores), device=ended.device).bool()
        for request, token, is_last in zip(requests, tokens.tolist(), ended.tolist(), strict=True):
            if request in running:
                request.resume(token, is_last=is_last)
    return GenerateOutput(sequences, all_scores, all_logits)


def _stacked(requests: Sequence[Request]) -> Tensor:
    """A row that has ended is no longer run, and gets zeros."""
    rows = [request.logits for request in requests]
    zeros = torch.zeros_like(next(row for row in rows if row is not None))
    return torch.stack([zeros if row is None else row for row in rows])


def _scores(logits: Tensor, sequences: Tensor, requests: Sequence[Request], options: GenerateOptions) -> Tensor:
    params = options.params
    if max(len(request.answer.tokens) for request in requests) < options.min_new_tokens:
        params = replace(params, logit_bias={token: -torch.inf for token in options.eos_token_id if token >= 0})
    scores = processed(logits, params, [(each.prompt.ids, each.answer.tokens) for each in requests], sequences)
    if params.temperature == 0:
        return scores.clone() if scores is logits else scores
    kept = torch.ones_like(scores, dtype=torch.bool)
    if params.top_k or params.top_p < 1 or params.min_p:
        for own, (weights, tokens) in zip(kept, (candidates(row, params) for row in scores), strict=True):
            own.zero_().scatter_(0, tokens, weights > 0)
    return (scores / params.temperature).clamp(max=torch.finfo(scores.dtype).max).where(kept, -torch.inf)


def _choose(scores: Tensor, ended: Tensor, options: GenerateOptions) -> Tensor:
    scores = scores.masked_fill(ended[:, None], 0)
    if not scores.amax(-1).isfinite().all():
        raise InputError("logits_processor leaves no token with a finite score.")
    # transformers' own draw, so that one seed gives both the same tokens.
    tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if options.params.temperature else scores.argmax(-1)
    return tokens.masked_fill(ended, max(options.pad_token_id, 0))
