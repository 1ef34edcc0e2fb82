"""Registers the operators, and launches and times their kernels."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mllama_gguf.quant.ggml_types import quant_type
from mllama_gguf.quant.quantizing import FLOATS

Function = TypeVar("Function", bound=Callable[..., Tensor])
# A way to multiply. It takes `x`, the packed weights and a bias, all `aligned`.
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_TIMED_SECONDS, _MOST_CALLS = 2e-3, 16  # Of one timing.


class Matmul(NamedTuple):
    """The sizes and types of `x @ weights.T`, for which kernels are chosen once."""

    shape: tuple[int, ...]  # The result's.
    tokens: int
    length: int
    qtype: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor, packed: Tensor, qtype: int) -> "Matmul":
        *entries, length = x.shape
        return cls((*entries, len(packed)), math.prod(entries), length, qtype, x.dtype, x.device)

    @property
    def rows(self) -> int:
        return self.shape[-1]

    @property
    def is_dense(self) -> bool:
        """Whether the weights are stored in the tokens' own type."""
        return FLOATS.get(quant_type(self.qtype)) == self.dtype


def operator(fake: Callable[..., Tensor], mutates: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Makes a function `mllama_gguf::triton_NAME`. The wrappers of `custom_op` take as long as two launches."""

    def register(function: Function) -> Function:
        name = f"mllama_gguf::triton_{function.__name__}"
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.register_kernel(name, None, function)
        torch.library.register_fake(name, fake)
        return function

    return register


class Launch:
    """A kernel, its grid, and the numbers that follow its tensors. Every call has `aligned` tensors of the same types.

    So only the first needs Triton to find the compiled kernel, which takes twice as long as launching it.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *numbers: Any, **options: Any) -> None:
        self.kernel, self.grid, self.numbers, self.options = kernel, (*grid, 1, 1)[:3], numbers, options
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *tensors: Tensor) -> None:
        if (index := tensors[0].get_device()) >= 0 and index != torch.cuda.current_device():
            with torch.cuda.device(index):  # Triton launches on the current GPU, whichever one holds the tensors.
                self(*tensors)
        elif self._compiled:
            self._compiled(*tensors, *self.numbers)
        elif compiled := self.kernel[self.grid](*tensors, *self.numbers, **self.options):  # The interpreter has none.
            self._compiled = compiled[self.grid]


def registers(most: int) -> dict[str, int]:
    """A launch's option. Only NVIDIA's compiler has such a limit."""
    return {} if torch.version.hip else {"maxnreg": most}


def cdiv(count: int, step: int) -> int:
    return -(-count // step)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, from a multiple of 16 bytes. Only a slice may need the copy."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """For one of several calls in a row, so the host's time counts where it is the longer."""

    def wait() -> None:
        if device.type == "cuda":  # To wait for the whole GPU would spoil another thread's capture of a graph.
            torch.cuda.current_stream(device).synchronize()

    def timed(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    once = timed(1)
    calls = min(int(_TIMED_SECONDS / once), _MOST_CALLS)
    return min(timed(calls) for _ in range(3)) if calls else once
