"""Keeps the number of compiled variants small.

Left alone, dynamo compiles for the first size that it sees and again when that changes. Marking sizes before a
compiled call leaves seven variants of the whole model. One encodes an image. The rest are prefill, decode and
batched decode, each with and without images.

An unbacked batch size would merge the two decodes, but attention's choice of kernel fails on one in torch 2.11.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Dynamo counts the variants of a function over all models in the process, and over all layers of one class
# whose weights differ in type. Its default of 8 is too few for two models, or for one mixed-type file.
RECOMPILE_LIMIT = 64


@contextmanager
def room_for_variants() -> Iterator[None]:
    """Raise dynamo's recompile limit for the calls made inside."""
    if torch.compiler.is_compiling():
        yield
        return
    # Not `config.patch`, which leaves a context variable behind each time: about a kilobyte for every token.
    before = torch._dynamo.config.recompile_limit
    torch._dynamo.config.recompile_limit = max(before, RECOMPILE_LIMIT)
    try:
        yield
    finally:
        torch._dynamo.config.recompile_limit = before


def mark_dynamic(tensor: Tensor, *dims: int) -> Tensor:
    """Mark sizes that change from call to call. A size of 1 still gets a variant of its own."""
    if not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(tensor, dims)
    return tensor


def without_cuda_graphs(options: dict[str, Any]) -> dict[str, Any]:
    """The same keywords of `torch.compile`, with CUDA graphs turned off."""
    modes = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
    if options.get("mode") in modes:
        return options | {"mode": modes[options["mode"]]}
    if (options.get("options") or {}).get("triton.cudagraphs"):
        return options | {"options": options["options"] | {"triton.cudagraphs": False}}
    return options
