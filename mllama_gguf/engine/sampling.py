"""Chooses the next token of every request in a step.

The order is: the penalties, `logit_bias`, `logits_processor`, the grammar; then, as in transformers, temperature,
top-k, top-p and min-p. Each row has its own settings and random numbers, so no other row can change its token.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mllama_gguf.engine import gpu_sampling
from mllama_gguf.engine.params import LogitsProcessor, SamplingParams
from mllama_gguf.engine.request import Request
from mllama_gguf.engine.results import TokenLogprob
from mllama_gguf.engine.runner import upload
from mllama_gguf.errors import InputError
from mllama_gguf.quant import gpu

# Sorting all 128,256 tokens takes about 10 ms on a CPU, and the nucleus is nearly always among the first few.
_LIKELY_NUCLEUS = 256
_NOT_FINITE, _ALL_RULED_OUT = -1, -2  # In place of a token, so that the host need not wait to check.


class Sample(NamedTuple):
    token: int
    logprobs: TokenLogprob | None


def seeded(seed: int) -> torch.Generator:
    """From any whole number, where torch takes only 64 bits."""
    return torch.Generator().manual_seed(seed % 2**64)


def sample(logits: Tensor, requests: Sequence[Request | None]) -> list[Sample | Exception | None]:
    """For each row of `logits`, its request's token or what went wrong. A row without one is only checked for NaN.

    The host waits for the device once.
    """
    rows, errors = dict[int, Tensor](), dict[int, Exception]()
    for index, (row, request) in enumerate(zip(logits, requests, strict=True)):
        try:
            if request and (own := processed(row, request)) is not row:
                rows[index] = own
        except Exception as error:  # A grammar's, or anything that a caller's processor raises.
            errors[index] = error
    drawing = [None if index in errors else request for index, request in enumerate(requests)]
    tokens = _draw_all(logits, rows, drawing).where(logits.amax(-1).isfinite(), _NOT_FINITE)

    wanted = {
        index: each.params.logprobs for index, each in enumerate(drawing) if each and each.params.logprobs is not None
    }
    figures = [_logprob_figures(logits[index], tokens[index], count) for index, count in wanted.items()]
    numbers = iter((torch.cat([tokens.float(), *figures]) if figures else tokens).tolist())
    chosen = [int(next(numbers)) for _ in requests]
    logprobs = {index: list(itertools.islice(numbers, len(own))) for index, own in zip(wanted, figures, strict=True)}

    results: list[Sample | Exception | None] = []
    for index, (token, request) in enumerate(zip(chosen, drawing, strict=True)):
        if token == _NOT_FINITE:
            cause = "the weights are damaged, or float16 overflowed and another dtype is needed"
            results.append(FloatingPointError(f"The logits are not finite: {cause}."))
        elif not request:
            results.append(errors.get(index))
        elif token == _ALL_RULED_OUT:
            results.append(
                InputError("logit_bias, logits_processor and json_schema leave no token with a finite score.")
            )
        else:
            results.append(Sample(token, _logprobs(logprobs[index], token, request) if index in logprobs else None))
    return results


def _draw_all(logits: Tensor, changed: Mapping[int, Tensor], requests: Sequence[Request | None]) -> Tensor:
    """`changed` has the scores of the rows whose logits were processed."""
    if changed:
        logits = torch.stack([changed.get(index, row) for index, row in enumerate(logits)])
    if gpu.is_gpu(logits.device):
        tokens = gpu_sampling.draw(logits, [(each.params, each.generator) if each else None for each in requests])
    else:
        rows = zip(logits, requests, strict=True)
        tokens = torch.stack([draw(row, each.params, each.generator) if each else row.argmax() for row, each in rows])
    return tokens.where(logits.amax(-1).isfinite(), _ALL_RULED_OUT) if changed else tokens


def processed(logits: Tensor, request: Request) -> Tensor:
    """`[vocabulary]`. The model's own are left as they are."""
    params, prompt, answer = request.params, request.prompt.ids, request.answer.tokens
    logits = biased(penalized(logits, params, prompt, answer), params)
    if params.logits_processor:
        input_ids = upload(torch.tensor([prompt + answer], device="cpu"), logits.device)
        logits = with_processors(params.logits_processor, input_ids, logits[None].clone())[0]
    if request.guide:
        logits = logits.masked_fill(upload(request.guide.ruled_out(answer, len(logits)), logits.device), -torch.inf)
    return logits


def with_processors(processors: Sequence[LogitsProcessor], input_ids: Tensor, logits: Tensor) -> Tensor:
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


def biased(logits: Tensor, params: SamplingParams) -> Tensor:
    return logits.index_add(0, *_scattered(params.logit_bias, logits)) if params.logit_bias else logits


def draw(logits: Tensor, params: SamplingParams, generator: torch.Generator | None) -> Tensor:
    """A token, on the device."""
    if params.temperature == 0:
        return logits.argmax()
    weights, tokens = candidates(logits, params)
    return tokens.gather(0, race(weights, generator).argmax(0, keepdim=True))[0]


def race(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """Scores whose highest is a sample. This is `torch.multinomial`, whose checks would wait for a GPU or halt it."""
    noise = torch.empty_like(weights, device=generator.device if generator else None)
    return weights / upload(noise.exponential_(generator=generator), weights.device).clamp_(min=1e-30)


def candidates(logits: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """The tokens' relative weights, zero where filtered out, and their ids."""
    weights = ((logits - logits.max()) / max(params.temperature, 1e-30)).softmax(-1)
    if params.top_k:
        weights, tokens = weights.topk(min(params.top_k, len(weights)))
        weights = weights / weights.sum()
    elif params.top_p < 1:
        weights, tokens = _nucleus_first(weights, params.top_p)
    else:
        tokens = torch.arange(len(weights), device=weights.device)
    if params.top_p < 1:
        weights[1:] *= weights.cumsum(0)[:-1] < params.top_p
    return weights * (weights >= params.min_p * weights.max()), tokens


def _nucleus_first(weights: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    if weights.is_cpu:  # A GPU sorts them all sooner than the host can look.
        likely = weights.topk(min(_LIKELY_NUCLEUS, len(weights)))
        if likely.values.sum() >= top_p:
            return likely
    return weights.sort(descending=True)


def _scattered(values: Mapping[int, float], logits: Tensor) -> tuple[Tensor, Tensor]:
    tokens = [token for token in values if token < len(logits)]  # The image token has no logit.
    amounts = torch.tensor([values[token] for token in tokens], dtype=torch.float32, device="cpu")
    return upload(torch.tensor(tokens, dtype=torch.long, device="cpu"), logits.device), upload(amounts, logits.device)


def _logprob_figures(logits: Tensor, token: Tensor, count: int) -> Tensor:
    """The token's log probability, those of the likeliest, and their ids, which float32 holds exactly."""
    logprobs = logits.log_softmax(0)
    values, ids = logprobs.topk(min(count, len(logprobs)))
    return torch.cat([logprobs.gather(0, token.clamp(min=0)[None]), values, ids.float()])


def _logprobs(figures: list[float], token: int, request: Request) -> TokenLogprob:
    count = len(figures) // 2
    top = list(zip(map(int, figures[1 + count :]), figures[1 : 1 + count], strict=True))
    return TokenLogprob(token, request.answer.tokenizer.spelling(token).decode(errors="replace"), figures[0], top)
