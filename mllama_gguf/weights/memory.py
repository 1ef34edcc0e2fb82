"""Turns running out of memory into advice."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_SIGNS = "can't allocate memory", "not enough memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
SPREAD = "load with device_map='auto' (--device-map auto), which keeps what does not fit off the GPU"


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator raises torch's own class for it."""
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return said or isinstance(error, torch.OutOfMemoryError)


def with_advice(work: Callable[[], T], advice: str, free: Callable[[], object]) -> T:
    """The first error is dropped with the tensors in its frames, so a handler can try again at once."""
    try:
        return work()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
    free()
    torch.cuda.empty_cache()
    raise torch.OutOfMemoryError(f"{advice} The cause: {cause:.300}")
