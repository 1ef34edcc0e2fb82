"""Tries each kernel against the plain operators in float64, before it is first used."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from mllama_gguf.errors import cause_of, warn_once
from mllama_gguf.internals import outside_tracing
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import quant_type
from mllama_gguf.quant.gpu.support import warn_if_unavailable

_ROWS, _LENGTH = 18, 1280  # No tile divides either.
_TOKENS = 1, 3  # Each has a variant of its own.

Results = Iterator[tuple[Tensor, Tensor]]  # What a kernel gave, and what it should have.
_ops = torch.ops.mllama_gguf


@torch.compiler.assume_constant_result
def works(operator: str, dtype: torch.dtype, device: torch.device, *qtypes: int) -> bool:
    """Whether to use the operator, with one warning if not. Dynamo runs this while it traces, on real tensors."""
    return _verdict(operator, dtype, device, *qtypes)


@functools.cache
def _verdict(operator: str, dtype: torch.dtype, device: torch.device, *qtypes: int) -> bool:
    types = list(map(quant_type, qtypes))
    if any(warn_if_unavailable(qtype, device) for qtype in types or [GGMLQuantizationType.F16]):
        return False
    try:
        with outside_tracing(), torch.no_grad(), torch.device("cpu"):
            importlib.import_module(f"{__package__}.operators")
            for got, want in _TRIALS[operator](_Samples(dtype, device), *types):
                error = float((got.cpu().double() - want).norm() / want.norm())
                if not error < max(2 * torch.finfo(dtype).eps, 1e-5):
                    raise ArithmeticError(f"it differs from the plain operators by {error:.1e}.")
    except torch.OutOfMemoryError:
        raise  # It says nothing about the kernel.
    except Exception as error:  # A compiler can fail in any way.
        case = f" for {' and '.join(dict.fromkeys(each.name for each in types))}" if types else ""
        warn_once(f"mllama_gguf's Triton {operator}{case} in {dtype} fails, so a slower way is used: {cause_of(error)}")
        return False
    return True


class _Samples:
    """Random tensors on the device, each with its values in float64 on the CPU."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self._generator = dtype, device, torch.Generator().manual_seed(0)

    def floats(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        values = (scale * torch.randn(shape, generator=self._generator, dtype=torch.float32)).to(dtype or self.dtype)
        return values.to(self.device), values.double()

    def tokens(self, count: int) -> tuple[Tensor, Tensor]:
        """Small enough that their products with a `matrix` are near 1."""
        return self.floats(count, 1, _LENGTH, scale=1 / 256)

    def matrix(self, qtype: GGMLQuantizationType) -> tuple[Tensor, Tensor]:
        """Of random blocks, those whose weights have a usual size."""
        weights, size = GGML_QUANT_SIZES[qtype]
        count = _ROWS * _LENGTH // weights
        blocks = torch.randint(256, (128 * count, size), generator=self._generator, dtype=torch.uint8)
        peaks = dequantize(blocks, qtype).abs().amax(-1)
        packed = blocks[(peaks > 1) & (peaks < 64)][:count].view(_ROWS, -1)
        return packed.to(self.device), dequantize(packed, qtype).double()

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)


def _expand(samples: _Samples, qtype: GGMLQuantizationType) -> Results:
    packed, weights = samples.matrix(qtype)
    yield _ops.triton_expand(packed, qtype.value, samples.dtype), weights


def _product(samples: _Samples, qtype: GGMLQuantizationType) -> Results:
    packed, weights = samples.matrix(qtype)
    for x, wide in map(samples.tokens, _TOKENS):
        yield _ops.triton_product(x, packed, qtype.value), wide @ weights.T


def _project(samples: _Samples, qtype: GGMLQuantizationType) -> Results:
    (packed, weights), (gate, factor) = samples.matrix(qtype), samples.floats(1)
    for x, wide in map(samples.tokens, _TOKENS):
        (residual, before), lengths = samples.floats(len(x), 1, _ROWS), samples.integers([[5], [0], [1]][: len(x)])
        got = _ops.triton_project(x, packed, qtype.value, residual, gate, lengths)
        yield got, before + factor * (lengths.cpu() > 0)[..., None] * (wide @ weights.T)


def _swiglu(samples: _Samples, qtype: GGMLQuantizationType) -> Results:
    (gate, gate_weights), (up, up_weights) = samples.matrix(qtype), samples.matrix(qtype)
    for x, wide in map(samples.tokens, _TOKENS):
        yield _ops.triton_swiglu(x, gate, up, qtype.value), F.silu(wide @ gate_weights.T) * (wide @ up_weights.T)


def _qkv(samples: _Samples, qtype: GGMLQuantizationType, v_type: GGMLQuantizationType) -> Results:
    matrices, weights = zip(*map(samples.matrix, (qtype, qtype, v_type)), strict=True)
    for x, wide in map(samples.tokens, _TOKENS):
        rows, angles = len(x), samples.floats(len(x), 1, 3)[1]
        cos, sin = angles.cos(), angles.sin()
        rotation = torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)], 2).float()
        positions, slots = samples.integers([[1], [0], [1]][:rows]), samples.integers([[4, 2], [0, 4], [4, 3]][:rows])
        (keys, want_keys), (values, want_values) = samples.floats(1, 3, 5, 6), samples.floats(1, 3, 5, 6)
        cache = rotation.to(x.device), positions, slots, keys, values
        queries = _ops.triton_qkv(x, list(matrices), qtype.value, v_type.value, *cache)

        q, k, v = ((wide @ each.T).view(rows, 1, 3, 3, 2) for each in weights)
        turn = torch.complex(cos, sin)[:, :, None]
        q, k = (torch.view_as_real(torch.view_as_complex(each) * turn) for each in (q, k))
        for want, new in (want_keys, k), (want_values, v):
            want[0, :, [2, 0, 3][:rows]] = new[:, 0].flatten(2).transpose(0, 1)
        yield from [(queries, q.flatten(3)), (keys, want_keys), (values, want_values)]


def _rms_norm(samples: _Samples) -> Results:
    (x, wide), (weight, factors) = samples.floats(3, _LENGTH), samples.floats(_LENGTH)
    yield _ops.triton_rms_norm(x, weight, 0.1), F.rms_norm(wide, [_LENGTH], factors, 0.1)


def _attention(samples: _Samples) -> Results:
    size, order = 48, [7 * index % 1100 for index in range(1100)]
    (keys, wide_keys), (values, wide_values) = samples.floats(1, 2, 1100, size), samples.floats(1, 2, 1100, size)
    (q, wide), (norm, factors) = samples.floats(1, 1, 6, size), samples.floats(size, scale=0.5)
    for length, weight, queries in (1090, None, wide), (37, norm, F.rms_norm(wide, [size], factors, 0.1)):
        lengths, slots = samples.integers([[length]]), samples.integers([order])
        seen = wide_keys[:, :, order[:length]], wide_values[:, :, order[:length]]
        want = F.scaled_dot_product_attention(queries.view(1, 2, 3, size), *seen).view(q.shape)
        yield _ops.triton_attention(q, keys, values, lengths, slots, weight, 0.1), want


_TRIALS: dict[str, Callable[..., Results]] = {
    "expand": _expand,
    "product": _product,
    "project": _project,
    "swiglu": _swiglu,
    "qkv": _qkv,
    "rms_norm": _rms_norm,
    "attention": _attention,
}
