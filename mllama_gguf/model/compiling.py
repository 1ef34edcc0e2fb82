"""Keeps the number of compiled variants small.

Left alone, dynamo compiles once for the first size it sees, again when that changes, and again for a size of
1. Marking sizes before a compiled call leaves five variants of the whole model: one to encode an image, and
prefill and decode, each with and without images.
"""

from collections.abc import Iterator
from contextlib import contextmanager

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
    with torch._dynamo.config.patch(recompile_limit=max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)):
        yield


def varying(tensor: Tensor, *dims: int) -> Tensor:
    """Mark sizes that change from call to call. A size of 1 still gets a variant of its own."""
    if not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(tensor, dims)
    return tensor


def batched(tensor: Tensor, *dims: int, decoding: bool) -> Tensor:
    """Mark `dims` as varying and, when decoding, the batch as free to be any size, 1 included."""
    if decoding and not torch.compiler.is_compiling():
        torch._dynamo.decorators.mark_unbacked(tensor, 0, hint_override=1, shape_id="batch")
    return varying(tensor, *dims)
