"""Draws the next token of every request in a step.

Each row has its own settings and random numbers, so no other row can change its token.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mllama_gguf.engine.inputs import upload
from mllama_gguf.engine.logits import Filters, candidates, filtered, processed
from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.engine.request import Request
from mllama_gguf.engine.results import TokenLogprob
from mllama_gguf.errors import InputError
from mllama_gguf.quant import gpu

Setting = tuple[SamplingParams, torch.Generator | None]

_SORTED_ROWS = 16  # At a time, since sorting takes about ten times the memory of the logits.
_GREEDY = Filters(temperature=1, top_k=1, top_p=1, min_p=0)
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
    for index, (row, request) in enumerate(zip(logits.split(1), requests, strict=True)):
        try:
            if request and (own := scores_of(row, request)) is not row:
                rows[index] = own[0]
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
        tokens = draw_batch(logits, [(each.params, each.generator) if each else None for each in requests])
    else:
        rows = zip(logits, requests, strict=True)
        tokens = torch.stack([draw(row, each.params, each.generator) if each else row.argmax() for row, each in rows])
    return tokens.where(logits.amax(-1).isfinite(), _ALL_RULED_OUT) if changed else tokens


def scores_of(logits: Tensor, request: Request) -> Tensor:
    """For its one row of `logits`."""
    answer = request.answer.tokens
    ruled_out = request.guide.ruled_out(answer, logits.shape[1]) if request.guide else None
    return processed(logits, request.params, [(request.prompt.ids, answer)], ruled_out=ruled_out)


def draw(scores: Tensor, params: SamplingParams, generator: torch.Generator | None) -> Tensor:
    """One row's token, on a CPU."""
    if params.temperature == 0:
        return scores.argmax()
    weights, tokens = candidates(scores, params)
    return tokens.gather(0, gumbel_max_scores(weights, generator).argmax(0, keepdim=True))[0]


def gumbel_max_scores(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """Their highest is a sample. This is `torch.multinomial`, whose checks would wait for a device or halt it."""
    noise = torch.empty_like(weights, device=generator.device if generator else None)
    return weights / upload(noise.exponential_(generator=generator), weights.device).clamp_(min=1e-30)


def draw_batch(scores: Tensor, settings: Sequence[Setting | None]) -> Tensor:
    """A token for each row on a GPU, by operators whose number does not grow with the batch. None is greedy.

    A row takes one uniform number, which picks a token from the cumulative distribution. So a seeded generator on the
    CPU costs no more than one on the GPU.
    """
    sampled = {row: each for row, each in enumerate(settings) if each and each[0].temperature}
    if not sampled:
        return scores.argmax(-1)
    table, rows_of = [[*_GREEDY, 0] for _ in settings], defaultdict[torch.Generator | None, list[int]](list)
    for row, (params, generator) in sampled.items():
        table[row] = [*Filters.of(params), 0]
        rows_of[generator].append(row)

    on_device: list[tuple[int, Tensor]] = []
    for generator, rows in rows_of.items():
        numbers = uniform(len(rows), generator)
        if numbers.is_cpu:
            for row, number in zip(rows, numbers.tolist(), strict=True):
                table[row][-1] = number
        else:
            on_device += zip(rows, numbers.to(scores.device), strict=True)
    columns = upload(torch.tensor(table, dtype=torch.float32, device="cpu"), scores.device)
    for row, number in on_device:
        columns[row, -1] = number
    if len(scores) <= _SORTED_ROWS:
        return _inverse_cdf(scores, columns)
    return torch.cat(list(map(_inverse_cdf, scores.split(_SORTED_ROWS), columns.split(_SORTED_ROWS))))


def uniform(count: int, generator: torch.Generator | None) -> Tensor:
    """All that so many rows take from their generator. None is the CPU's global one."""
    return torch.rand(count, generator=generator, dtype=torch.float32, device=generator.device if generator else "cpu")


def _inverse_cdf(scores: Tensor, columns: Tensor) -> Tensor:
    temperature, top_k, top_p, min_p, number = columns.split(1, dim=1)
    scores, tokens = scores.sort(descending=True, stable=True)
    weights = filtered(((scores - scores[:, :1]) / temperature).exp_(), top_k, top_p, min_p)
    mass, last = weights.cumsum(1), (weights[:, 1:] > 0).sum(1, keepdim=True)
    return tokens.gather(1, last.minimum(torch.searchsorted(mass, number * mass[:, -1:], right=True)))[:, 0]


def foresee(
    scores: Tensor, params: SamplingParams, generator: torch.Generator | None, ahead: int
) -> tuple[Tensor, Tensor]:
    """The token that a row would draw after so many others, and how sure that is. The generator is left as it is."""
    on_gpu = gpu.is_gpu(scores.device)
    if not params.temperature or not (generator or scores.is_cpu or on_gpu):
        confidence, token = scores.softmax(0).max(0)
        return token, confidence
    copy = (generator or torch.default_generator).clone_state()
    if on_gpu:
        for _ in range(ahead):
            uniform(1, copy)
        token = draw_batch(scores[None], [(params, copy)])[0]
        return token, scores.softmax(0)[token]
    weights, tokens = candidates(scores, params)
    noisy = [gumbel_max_scores(weights, copy) for _ in range(ahead + 1)][-1]
    confidence, best = (noisy / noisy.sum()).max(0)
    return tokens[best], confidence


def _logprob_figures(logits: Tensor, token: Tensor, count: int) -> Tensor:
    """The token's log probability, those of the likeliest, and their ids, which float32 holds exactly."""
    logprobs = logits.log_softmax(0)
    values, ids = logprobs.topk(min(count, len(logprobs)))
    return torch.cat([logprobs.gather(0, token.clamp(min=0)[None]), values, ids.float()])


def _logprobs(figures: list[float], token: int, request: Request) -> TokenLogprob:
    count = len(figures) // 2
    top = list(zip(map(int, figures[1 + count :]), figures[1 : 1 + count], strict=True))
    return TokenLogprob(token, request.answer.tokenizer.spelling(token).decode(errors="replace"), figures[0], top)
