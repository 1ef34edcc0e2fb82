"""Sends a model on the CPU down the GPU's path, for `gpu_budget.py` and for the tests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mllama_gguf.engine import graphs
from mllama_gguf.quant.gpu import support

# Each would wait for the GPU, or copy from the host.
_FORBIDDEN = "_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"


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
