"""Draws the tokens of a whole batch on a GPU, with operators whose number does not grow with the batch.

A row takes one uniform number, which picks a token from the cumulative distribution. So a seeded generator on the CPU
costs no more than one on the GPU.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.engine.runner import upload

_ROWS = 16  # At a time, since sorting takes about ten times the memory of the logits.
_LEAST_WEIGHT = 1e-30

Setting = tuple[SamplingParams, torch.Generator | None]


def draw(logits: Tensor, settings: Sequence[Setting | None]) -> Tensor:
    """A token for each row of `logits`. A row with no setting gets its likeliest."""
    sampled = {row: each for row, each in enumerate(settings) if each and each[0].temperature}
    if not sampled:
        return logits.argmax(-1)
    vocabulary, table = logits.shape[1], [[1.0, 0, 1, _LEAST_WEIGHT, 0] for _ in settings]
    rows_of = defaultdict[torch.Generator | None, list[int]](list)
    for row, (params, generator) in sampled.items():
        last = min(params.top_k or vocabulary, vocabulary) - 1
        temperature = min(max(params.temperature, 1e-30), 1e30)
        table[row] = [temperature, last, params.top_p, max(params.min_p, _LEAST_WEIGHT), 0]
        rows_of[generator].append(row)

    on_device: list[tuple[int, Tensor]] = []
    for generator, rows in rows_of.items():
        numbers = uniform(len(rows), generator)
        if numbers.is_cpu:
            for row, number in zip(rows, numbers.tolist(), strict=True):
                table[row][-1] = number
        else:
            on_device += zip(rows, numbers.to(logits.device), strict=True)
    columns = upload(torch.tensor(table, dtype=torch.float32, device="cpu"), logits.device)
    for row, number in on_device:
        columns[row, -1] = number
    if len(logits) <= _ROWS:
        return _pick(logits, columns)
    return torch.cat(list(map(_pick, logits.split(_ROWS), columns.split(_ROWS))))


def uniform(count: int, generator: torch.Generator | None) -> Tensor:
    """All that so many rows take from their generator. None is the CPU's global one."""
    return torch.rand(count, generator=generator, dtype=torch.float32, device=generator.device if generator else "cpu")


def _pick(logits: Tensor, columns: Tensor) -> Tensor:
    """In sorted order, each filter keeps the tokens up to some `last` one."""
    temperature, last, top_p, min_p, number = columns.split(1, dim=1)
    scores, tokens = logits.sort(descending=True, stable=True)
    weights = ((scores - scores[:, :1]) / temperature).exp_()  # The first is 1.
    mass, last = weights.cumsum(1), last.long()
    last = last.minimum(torch.searchsorted(mass, top_p * mass.gather(1, last)))
    last = last.minimum((weights[:, 1:] >= min_p).sum(1, keepdim=True))
    return tokens.gather(1, last.minimum(torch.searchsorted(mass, number * mass.gather(1, last), right=True)))[:, 0]
