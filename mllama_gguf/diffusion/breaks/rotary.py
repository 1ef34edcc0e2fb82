"""Rotary embeddings, made on the device. diffusers' tables start on the CPU, and a graph would copy them each time."""

from collections.abc import Iterable

import torch
from torch import Tensor


def rotations(positions: Iterable[Tensor], sizes: Iterable[int], theta: float, dtype: torch.dtype) -> Tensor:
    """Complex `[tokens, sum(sizes) / 2]`, from each axis's `[tokens]` positions and its share of a head."""
    angles = [
        torch.outer(at.to(dtype), 1 / theta ** (torch.arange(0, size, 2, dtype=dtype, device=at.device) / size))
        for at, size in zip(positions, sizes, strict=True)
    ]
    return torch.polar(torch.ones_like(joined := torch.cat(angles, dim=1)), joined)
