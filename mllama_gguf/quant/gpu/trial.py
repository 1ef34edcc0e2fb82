"""Tries each compiled kernel on its first real inputs, against plain operators in float64."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from mllama_gguf.errors import cause_of, is_out_of_memory, warn_once
from mllama_gguf.quant.ggml_types import quant_type

_COMPILING_SECONDS = 1  # A trial that takes longer did not find its kernel in Triton's cache.
_LARGE = 1 << 20  # Weights. A toy model compiles few kernels.


class Case(NamedTuple):
    """All that decides which compiled kernel answers."""

    name: str
    device: torch.device
    dtype: torch.dtype
    qtypes: tuple[int, ...]
    rest: Hashable


verdicts: dict[Case, bool] = {}


def int8_answers(packed: Tensor) -> dict[str, int]:
    """How often a matrix has answered in each case, or -1 once it has failed. On the tensor, it outlasts offloading."""
    return vars(packed).setdefault("int8_answers", {})


def has_used_int8(packed: Tensor) -> bool:
    return any(count > 0 for count in getattr(packed, "int8_answers", {}).values())


def is_capturing(device: torch.device) -> bool:
    """A trial waits for the GPU, which the capture of a CUDA graph forbids."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def trying(case: Case) -> Iterator[None]:
    """A failure within ends as the verdict, with a warning."""
    try:
        with torch.autocast(case.device.type, enabled=False):
            yield
    except Exception as error:  # A compiler can fail in any way.
        if is_out_of_memory(error):
            raise  # It says nothing about the kernel.
        verdicts[case] = False
        types = " and ".join(quant_type(each).name for each in dict.fromkeys(case.qtypes))
        kernel = f"{case.name} for {types}" if types else case.name
        warn_once(f"mllama_gguf's Triton {kernel} in {case.dtype} fails, so a slower way is used: {cause_of(error)}")


@contextmanager
def compiling(weights: int) -> Iterator[None]:
    """Explains the wait, if a first launch on so many weights takes long."""
    start = time.perf_counter()
    yield
    if weights >= _LARGE and time.perf_counter() - start > _COMPILING_SECONDS:
        warn_once("mllama_gguf is compiling its kernels for this GPU. Later runs find them in Triton's cache.")


def passes(
    case: Case,
    kernel: Callable[[], object],
    exact: Callable[[], object],
    results: Callable[[], Sequence[Tensor]],
    weights: int = 0,
) -> bool:
    """Whether to use the `kernel`. It and `exact` both write the `results`.

    Zeros and NaNs settle nothing, so after those the next call tries again.
    """
    if (verdict := verdicts.get(case)) is not None:
        return verdict
    if not is_capturing(case.device):
        with trying(case):
            with compiling(weights):
                kernel()
            kernel()  # A `Launch` takes another way from its second call on.
            given = [each.to(torch.float64, copy=True) for each in results()]
            exact()
            sizes = [float(each.double().norm()) for each in results()]
            if all(0 < size < torch.inf for size in sizes):
                for got, want, size in zip(given, results(), sizes, strict=True):
                    if not float((got - want).norm()) < size * max(2 * torch.finfo(case.dtype).eps, 1e-4):
                        raise ArithmeticError("it differs from the plain operators.")
                verdicts[case] = True
    return verdicts.get(case, False)
