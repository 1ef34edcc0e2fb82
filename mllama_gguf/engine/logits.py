"""From a model's logits to the weights that a token is drawn by. Every way of generating goes through these two steps.

1. `processed`: the penalties, `logit_bias`, `logits_processor`, and the grammar.
2. `filtered`, after the temperature and as in transformers: top-k, top-p and min-p.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from mllama_gguf.engine.inputs import upload
from mllama_gguf.engine.params import LogitsProcessor, SamplingParams
from mllama_gguf.errors import InputError

# Sorting all 128,256 tokens takes about 10 ms on a CPU, and the nucleus is nearly always among the first few.
_LIKELY_NUCLEUS = 256
_TINY = 1e-30

History = tuple[list[int], list[int]]  # A prompt, and its answer so far.


def processed(
    logits: Tensor,
    params: SamplingParams,
    histories: Sequence[History],
    input_ids: Tensor | None = None,
    ruled_out: Tensor | None = None,
) -> Tensor:
    """Scores for `logits` `[rows, vocabulary]`, which are left as they are, and returned if nothing applies.

    The processors get `input_ids`, by default the histories. `ruled_out` is the grammar's mask.
    """
    if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
        logits = torch.stack([penalized(row, params, *own) for row, own in zip(logits, histories, strict=True)])
    if params.logit_bias:
        tokens, amounts = _scattered(params.logit_bias, logits)
        logits = logits.index_add(1, tokens, amounts.expand(len(logits), -1))
    if params.logits_processor:
        if input_ids is None:
            input_ids = upload(
                torch.tensor([[*prompt, *answer] for prompt, answer in histories], device="cpu"), logits.device
            )
        logits = _with_processors(params.logits_processor, input_ids, logits.clone())
    return logits if ruled_out is None else logits.masked_fill(upload(ruled_out, logits.device), -torch.inf)


def penalized(logits: Tensor, params: SamplingParams, prompt: list[int], answer: list[int]) -> Tensor:
    """The repetition penalty counts the prompt too, as in transformers. The others count the answer, as at OpenAI."""

    def counted(tokens: list[int]) -> Counter[int]:
        if params.penalty_window is None:
            return Counter(tokens)
        return Counter((prompt + answer)[-params.penalty_window :] if params.penalty_window else ())

    if (penalty := params.repetition_penalty) != 1:
        seen, _ = _scattered(counted(prompt + answer), logits)
        scores = logits[seen]
        logits = logits.index_put((seen,), torch.where(scores > 0, scores / penalty, scores * penalty))
    if params.presence_penalty or params.frequency_penalty:
        seen, counts = _scattered(counted(answer), logits)
        logits = logits.index_put((seen,), logits[seen] - params.presence_penalty - params.frequency_penalty * counts)
    return logits


def _with_processors(processors: Sequence[LogitsProcessor], input_ids: Tensor, logits: Tensor) -> Tensor:
    """The scores `[rows, vocabulary]` after transformers' callables, which may overwrite `logits`."""
    # The image token has no score, and processors index the scores by these ids. So the first token stands in.
    scored, scores = input_ids < logits.shape[1], logits
    input_ids = input_ids.where(scored, (input_ids * scored)[:, :1])
    for processor in processors:
        scores = processor(input_ids, scores)
        if not isinstance(scores, Tensor) or scores.shape != logits.shape:
            got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise InputError(f"A logits_processor must return scores of shape {tuple(logits.shape)}, got {got}.")
    return scores.to(logits).clamp(max=torch.finfo(logits.dtype).max)  # Infinity forces a token.


def _scattered(values: Mapping[int, float], logits: Tensor) -> tuple[Tensor, Tensor]:
    tokens = [token for token in values if token < logits.shape[-1]]  # The image token has no logit.
    amounts = torch.tensor([values[token] for token in tokens], dtype=torch.float32, device="cpu")
    return upload(torch.tensor(tokens, dtype=torch.long, device="cpu"), logits.device), upload(amounts, logits.device)


class Filters(NamedTuple):
    """A row's settings as numbers that float32 holds, and at which a filter that is off keeps everything."""

    temperature: float
    top_k: float
    top_p: float
    min_p: float

    @classmethod
    def of(cls, params: SamplingParams) -> Self:
        top_k = min(params.top_k or math.inf, 1 << 24)
        top_p = max(params.top_p, _TINY) if params.top_p < 1 else math.inf
        return cls(min(max(params.temperature, _TINY), 1 / _TINY), top_k, top_p, params.min_p)


def filtered(
    weights: Tensor, top_k: Tensor | float, top_p: Tensor | float, min_p: Tensor | float, total: float | None = None
) -> Tensor:
    """`weights` `[..., tokens]`, with 0 for each that is filtered out. Top-k and top-p need the heaviest first.

    `total` is the weight of all tokens, if these are only the first of them.
    """
    weights = weights * (torch.arange(weights.shape[-1], device=weights.device) < top_k)
    mass = weights.cumsum(-1)
    in_nucleus = mass - weights < top_p * (total or mass[..., -1:])
    return weights * (in_nucleus & (weights >= min_p * weights.amax(-1, keepdim=True)))


def candidates(scores: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """For one row: the `filtered` weights of some tokens, and their ids. It sorts no more than the filters need."""
    temperature, top_k, top_p, min_p = Filters.of(params)
    weights, total = ((scores - scores.max()) / temperature).softmax(-1), None
    if params.top_k:
        weights, tokens = weights.topk(min(params.top_k, len(weights)))
    elif params.top_p < 1:
        (weights, tokens), total = _nucleus_first(weights, params.top_p), 1.0
    else:
        tokens = torch.arange(len(weights), device=weights.device)
    return filtered(weights, top_k, top_p, min_p, total), tokens


def _nucleus_first(weights: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    if weights.is_cpu:  # A GPU sorts them all sooner than the host can look.
        likely = weights.topk(min(_LIKELY_NUCLEUS, len(weights)))
        if likely.values.sum() >= top_p:
            return likely
    return weights.sort(descending=True)
