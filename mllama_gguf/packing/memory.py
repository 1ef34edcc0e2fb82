"""What a GPU must have free beside the weights, and advice when memory runs out."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_SIGNS = "can't allocate memory", "not enough memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
SPREAD = "load with device_map='auto' (--device-map auto), which keeps what does not fit off the GPU"
# For the tensors of a step, the largest being an image's encoding in 16 bits, and for graphs and loaded kernels.
WORKING_BYTES = 700_000_000
# The room that is kept for the KV cache. A larger `max_length` is a limit that few requests reach.
MOST_RESERVED_TOKENS = 8192
LEAST_RESERVED_TOKENS = 2048  # Where more would push layers of the decoder off the GPU.


def free_bytes(device: torch.device) -> int:
    """Of a CUDA GPU, with what torch's allocator holds and does not use."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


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
