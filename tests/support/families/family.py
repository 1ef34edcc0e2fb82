"""What describes a family, and the makings of its inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch

TOKENS = 5
HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}


class Family(NamedTuple):
    config: dict
    inputs: Callable[[], dict]
    original: Callable[[dict], dict] | None = None  # From diffusers' state_dict to the authors' checkpoint.


def seeded(make):
    """Turn `make(normal)` into a function of no arguments, which gives the same keywords every time."""

    def inputs():
        generator = torch.Generator().manual_seed(0)
        return make(lambda *shape: torch.randn(shape, generator=generator)) | {"return_dict": False}

    return inputs


def grid(*sizes):
    """`[places, axes]`: the coordinates of every place."""
    return torch.cartesian_prod(*(torch.arange(float(size)) for size in sizes))


def mask(*lengths):
    return torch.arange(TOKENS) < torch.tensor(lengths)[:, None]
