"""What a GPU must have free beside the weights, and advice when memory runs out."""

from collections.abc import Callable
from typing import TypeVar

import torch

from mllama_gguf.errors import is_out_of_memory, warn_once

T = TypeVar("T")

SPREAD = "load with device_map='auto' (--device-map auto), which keeps what does not fit off the GPU"
_MIB = 1 << 20
# For graphs, loaded kernels, and the 11B's tensors in a step, which peak at 390, 540 and 770 MB.
_STEP_BYTES = {torch.bfloat16: 700_000_000, torch.float16: 850_000_000, torch.float32: 1_400_000_000}
_TRIAL_BYTES = 64 * _MIB  # What a kernel's trial needs beside its operands.
# The room that is kept for the KV cache. A larger `max_length` is a limit that few requests reach.
MOST_RESERVED_TOKENS = 8192
LEAST_RESERVED_TOKENS = 2048  # Where more would push layers of the decoder off the GPU.


def working_bytes(dtype: torch.dtype) -> int:
    """What a GPU needs beside the weights and the caches."""
    return _STEP_BYTES[dtype] + _TRIAL_BYTES


def reserved_bytes(size: int) -> int:
    """What a tensor of `size` bytes takes from a GPU: its share of a segment that torch fills with its like."""
    block = _rounded_up(max(size, 1), 512)
    segment = 20 * _MIB if _MIB < block < 10 * _MIB else _rounded_up(block, 2 * _MIB)
    return segment // (segment // block)


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def free_bytes(device: torch.device) -> int:
    """Of a CUDA GPU, with the segments that torch's allocator could give back, but not the gaps in its others."""
    stats = torch.cuda.memory_stats(device)
    reserved, used, gaps = (
        stats.get(f"{kind}_bytes.all.current", 0) for kind in ("reserved", "allocated", "inactive_split")
    )
    return torch.cuda.mem_get_info(device)[0] + reserved - used - gaps


def warn_if_spilled(device: torch.device) -> None:
    """On Windows and in WSL, a full GPU raises no error, and so torch never gives back what it has cached."""
    if device.type != "cuda" or not torch.cuda.is_initialized() or torch.cuda.mem_get_info(device)[0]:
        return
    torch.cuda.empty_cache()
    if not torch.cuda.mem_get_info(device)[0]:
        warn_once(
            f"{device} is full, so its driver may be using system memory in its place, which is many times slower. "
            "Use a smaller quantization, or offload more of the model."
        )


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
