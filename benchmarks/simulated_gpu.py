"""Sends a model on the CPU down the GPU's path, for `gpu_budget.py` and for the tests. A release runs this too."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from mllama_gguf.engine import graphs
from mllama_gguf.quant.gpu import support

# Each would wait for the GPU, or copy from the host.
_FORBIDDEN = "_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"
_ALLOCATORS = "empty", "new_empty", "empty_like", "_unsafe_view"


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it replays the operators on the very tensors that they first had, and runs no other Python."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple] = []
        self.replays = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in _FORBIDDEN:
            raise RuntimeError(f"{operator} is not permitted when a stream is capturing.")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self) -> None:
        self.replays += 1
        for operator, args, kwargs, first in self.calls:
            for target, source in zip(tree_leaves(first), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(target, Tensor):
                    target.copy_(source)


@contextmanager
def cpu_as_gpu(make_graph: Callable[[], Graph] = Graph) -> Iterator[list[Graph]]:
    """Gives the graphs that are captured. Load models with `kernels="torch"`, and then perhaps `use_triton`."""
    captured = []

    def capture(work: Callable[[], Tensor], *_: object) -> tuple[Graph, Tensor]:
        with make_graph() as graph:
            result = work()
        captured.append(graph)
        return graph, result

    with mock.patch.object(support, "DEVICE_TYPES", ("cpu",)), mock.patch.object(graphs, "capture", capture):
        yield captured


def use_triton(model: nn.Module) -> None:
    """As `kernels="auto"` leaves a model, but without the CPU kernels."""
    for module in model.modules():
        if hasattr(module, "kernels"):
            module.kernels = "auto"


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    code: Any = None  # Its `MachineCode`, if it was compiled.


@contextmanager
def held_launches() -> Iterator[list[Launch]]:
    """Triton's launches are listed, neither compiled nor run, and give zeros."""
    launches = []

    def hold(kernel: Any, grid: tuple[int, ...], *arguments: Any, **keywords: Any) -> None:
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        launches.append(Launch(kernel, grid, given))
        if "out" in given:
            with _disable_current_modes():  # Or it would be counted.
                given["out"].zero_()

    with mock.patch("triton.runtime.KernelInterface.__getitem__", lambda *chosen: functools.partial(hold, *chosen)):
        yield launches


class Call(NamedTuple):
    operator: Any
    tensors: list[Tensor]  # Its operands, and then its results.

    @property
    def is_kernel(self) -> bool:
        return not self.operator.is_view and self.operator._opname not in _ALLOCATORS


class Operators(TorchDispatchMode):
    """Lists what the host dispatches, and what the package's operators dispatch in turn, even on `meta`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mllama_gguf":
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result = operator(*args, **kwargs or {})
        self.calls.append(Call(operator, [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]))
        return result
