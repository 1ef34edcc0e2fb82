"""Registers the operators, and launches and times their kernels."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Tensor])

_TIMED_SECONDS, _MOST_CALLS = 2e-3, 16  # Of one timing.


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


def launch(kernel: Any, grid: Any, first: Tensor, *arguments: Any, **options: Any) -> None:
    """On the GPU that holds `first`. Triton would take the current one."""
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[grid](first, *arguments, **options)
    else:
        kernel[grid](first, *arguments, **options)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, from a multiple of 16 bytes. Only a slice may need the copy."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """For one of several calls in a row, so the host's time counts where it is the longer."""

    def timed(calls: int) -> float:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / calls

    call()  # It may compile.
    once = timed(1)
    calls = min(int(_TIMED_SECONDS / once), _MOST_CALLS)
    return min(timed(calls) for _ in range(3)) if calls else once
