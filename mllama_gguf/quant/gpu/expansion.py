"""Expands a packed matrix to floats, and multiplies many tokens by those with cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import quant_type
from mllama_gguf.quant.gpu import matmul, trial
from mllama_gguf.quant.gpu.runtime import Launch, Matmul, cdiv
from mllama_gguf.quant.quantizing import FLOATS

ROWS = 8  # Of a program. So many keep the next one's start aligned.
_WARPS = 4
_SLICE = 1 << 26  # Weights expanded at a time. All of the 11B's matrices but the output fit.
_TRIED_ROWS = 64  # The kernel is the same for any number.


class Expansion:
    """Of `aligned` matrices of one shape. Floats of the wanted type are not copied."""

    def __init__(self, rows: int, length: int, qtype: int, dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._qtype, self._stored = (rows, length), quant_type(qtype), FLOATS.get(quant_type(qtype))
        self._case = trial.Case("expand", device, dtype, (qtype,), length)
        self._launch, self._tried = (
            Launch(
                matmul.expand,
                (cdiv(count, ROWS), cdiv(length, 256 * _WARPS)),
                count,
                length,
                qtype,
                ROWS,
                _WARPS,
                num_warps=_WARPS,
            )
            for count in (rows, min(rows, _TRIED_ROWS))
        )

    def __call__(self, packed: Tensor) -> Tensor:
        dtype, few = self._case.dtype, slice(_TRIED_ROWS)
        if self._stored:
            return packed.view(self._stored).to(dtype)
        out = packed.new_empty(self._shape, dtype=dtype)

        def plainly(rows: slice = few) -> None:
            out[rows] = dequantize(packed[rows], self._qtype, dtype)

        if trial.passes(self._case, lambda: self._tried(packed, out), plainly, lambda: [out[few]]):
            self._launch(packed, out)
        else:
            plainly(slice(None))
        return out


class ByExpansion:
    """A `Linear`. cuBLAS adds the bias, and writes each slice's columns in place."""

    def __init__(self, sizes: Matmul) -> None:
        rows = sizes.rows
        self._sizes, self._step = sizes, rows if sizes.is_dense else max(_SLICE // sizes.length // 8, 1) * 8
        counts = (min(self._step, rows - first) for first in range(0, rows, self._step))
        self._slices = [Expansion(count, sizes.length, sizes.qtype, sizes.dtype, sizes.device) for count in counts]

    def __call__(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        if len(self._slices) == 1:
            return F.linear(x, self._slices[0](packed), bias)
        out = x.new_empty(self._sizes.shape)
        tokens, columns = (each.view(self._sizes.tokens, each.shape[-1]) for each in (x, out))
        for index, expansion in enumerate(self._slices):  # A slice has no name, so it is freed before the next.
            rows = slice(index * self._step, (index + 1) * self._step)
            if bias is None:
                torch.mm(tokens, expansion(packed[rows]).T, out=columns[:, rows])
            else:
                torch.addmm(bias[rows], tokens, expansion(packed[rows]).T, out=columns[:, rows])
        return out
