"""Launches the matmuls for a few tokens, which unpack each block and multiply it at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.quant.gpu import exact, expansion, matmul, support, trial
from mllama_gguf.quant.gpu.runtime import Launch, Matmul, aligned, cdiv, registers

Plainly = Callable[[exact.Multiply], None]  # What a kernel does, in plain operators around a way to multiply.
Results = Callable[[], list[Tensor]]  # What both of them write.

PAIRS = 8  # Of rows in a program, and tokens on the tensor cores: the shape of their instruction.
_REGISTERS = registers(80)  # So few let 24 warps share a multiprocessor, and hide each other's loads.


def tiles_of(rows: int) -> int:
    return cdiv(rows, 2 * PAIRS)


class Fused:
    """One of `matmul`'s kernels, with its trial. `variant` is what else it is compiled for.

    Without tensor cores, each token is a pass over the weights, which the next finds in the L2 cache.
    """

    def __init__(
        self, kernel: Any, sizes: Matmul, tiles: int, numbers: Sequence[int], variant: Any, *more_types: int
    ) -> None:
        _, tokens, length, qtype, dtype, device = sizes
        each = PAIRS if tokens > 1 and support.has_tensor_cores(dtype, device) else 1
        # More warps shorten a program, which pays until there are enough programs to fill the GPU a few times.
        warps, qtypes = 8 if tiles < 12 * support.multiprocessors(device) else 4, (qtype, *more_types)
        numbers = *numbers, tokens, length, *qtypes, each, PAIRS, warps
        self._launch = Launch(
            kernel, (cdiv(tokens, each), tiles), *numbers, num_warps=warps, num_stages=1, **_REGISTERS
        )
        self._case = trial.Case(kernel.__name__, device, dtype, qtypes, (length, each, warps, variant))
        self._weights = sizes.rows * length

    def passes(self, tensors: Sequence[Tensor], plainly: Plainly, results: Results) -> bool:
        kernel, wanted = partial(self._launch, *tensors), partial(plainly, exact.in_float64)
        return tensors[0].numel() > 0 and trial.passes(self._case, kernel, wanted, results, self._weights)

    def __call__(self, tensors: Sequence[Tensor], plainly: Plainly, results: Results) -> None:
        if self.passes(tensors, plainly, results):
            self._launch(*tensors)
        else:
            plainly(_in_float32)


def _in_float32(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    """Which no product overflows."""
    x = x.float()
    return expansion.ByExpansion(Matmul.of(x, packed, qtype))(x, aligned(packed), None)


class Product:
    """`added + gate * (x @ weights.T)`. What is left out costs no compiling of its own.

    `added` is a bias if its `stride` between tokens is 0, and is left out if that is None.
    """

    def __init__(self, sizes: Matmul, dtype: torch.dtype, stride: int | None, *, gated: bool = False) -> None:
        def fused(step: int, is_gated: bool) -> Fused:
            numbers, variant = (step, int(is_gated), sizes.rows), (dtype, step < 0, is_gated)
            return Fused(matmul.product, sizes, tiles_of(sizes.rows), numbers, variant)

        self._sizes, self._dtype, self._fused = sizes, dtype, fused(-1 if stride is None else stride, gated)
        # A large residual or a small gate would hide a wrong product, so the same kernel is first tried without them.
        self._alone = fused(-1, False)

    def __call__(
        self, x: Tensor, packed: Tensor, added: Tensor | None, gate: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        out = x.new_empty(self._sizes.shape, dtype=self._dtype)
        gating = (x, x) if gate is None or lengths is None else (gate.to(x.dtype), lengths.view(x.dtype))
        tensors, results = (x, packed, out, out if added is None else added, *gating), lambda: [out]
        project = partial(exact.project, out, x, packed, self._sizes.qtype)
        if self._alone.passes(tensors, partial(project, None, None, None), results):
            self._fused(tensors, partial(project, added, gate, lengths), results)
        else:
            project(added, gate, lengths, _in_float32)
        return out
