"""Sorts tokens by the expert that they chose, as one operator that compiles with no graph break."""

import torch
from torch import Tensor

from mllama_gguf.internals import new_unbacked_size


@torch.library.custom_op("mllama_gguf::route", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def route(choices: Tensor, experts: int) -> list[Tensor]:
    """For each expert, the places in the flat `choices` that name it. On a GPU it waits once for the counts."""
    counts = (choices[:, None] == torch.arange(experts, device=choices.device)).sum(0)
    return [places.clone() for places in choices.argsort(stable=True).split(counts.tolist())]


@route.register_fake
def _(choices: Tensor, experts: int) -> list[Tensor]:
    return [choices.new_empty(new_unbacked_size()) for _ in range(experts)]
