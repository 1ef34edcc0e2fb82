"""The operators of a fused decoding step, which compile with no graph break and which CUDA graphs capture.

None has a gradient. A kernel trusts its arguments, so they are checked here, but for the values of slots and positions:
reading those would wait for the GPU.
"""

import functools
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from mllama_gguf.quant.gpu import attention as kernels
from mllama_gguf.quant.gpu import exact, linear_operators, matmul, runtime, trial
from mllama_gguf.quant.gpu.linear_operators import described, fused, product, rows_of, tiles_of
from mllama_gguf.quant.gpu.runtime import aligned, operator

SPLITS = 32  # Of one row's keys. With 8 key heads, that is two programs for each multiprocessor of an H100.
KEY_BYTES = 128  # Of each feature, that attention takes at a time. Two stages of them fit any GPU's shared memory.


def _expect(holds: bool, what: str, *tensors: Tensor | None) -> None:
    if not holds or len({each.device for each in tensors if each is not None}) > 1:
        raise ValueError(f"{what}, on one device. It got {described(*tensors)}.")


def _run(case: trial.Case, kernel: Callable[[], None], plainly: Callable[[], None], out: Tensor) -> Tensor:
    if out.numel():
        (kernel if trial.passes(case, kernel, plainly, lambda: [out]) else plainly)()
    return out


def _new_projection(
    x: Tensor, packed: Tensor, qtype: int, residual: Tensor | None, gate: Tensor | None, lengths: Tensor | None
) -> Tensor:
    shape = *x.shape[:-1], rows_of(x, packed, qtype)
    gated = gate is not None and lengths is not None and gate.numel() == 1 and lengths.shape == shape[:-1]
    holds = (residual is None or residual.shape == shape) and (gated or (gate is None and lengths is None))
    wanted = "A projection takes a residual like its result, and one gate with a length for each token"
    _expect(holds, wanted, x, packed, residual, gate, lengths)
    return x.new_empty(shape, dtype=torch.float32 if residual is None else residual.dtype)


@operator(_new_projection)
def project(
    x: Tensor, packed: Tensor, qtype: int, residual: Tensor | None, gate: Tensor | None, lengths: Tensor | None
) -> Tensor:
    """The product in float32, or added to a `residual`. A `gate` scales it, or where `lengths` is 0, drops it."""
    out = _new_projection(x, packed, qtype, residual, gate, lengths)
    product(out, x, packed, qtype, residual, gate, lengths)
    return out


def _new_swiglu(x: Tensor, gate: Tensor, up: Tensor, qtype: int) -> Tensor:
    _expect(rows_of(x, gate, qtype) == rows_of(x, up, qtype), "SwiGLU takes two matrices of one shape", gate, up)
    return x.new_empty(*x.shape[:-1], len(gate), dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)


@operator(_new_swiglu)
def swiglu(x: Tensor, gate: Tensor, up: Tensor, qtype: int) -> Tensor:
    """`silu(x @ gate.T) * (x @ up.T)`. For float16, which it could overflow, the result is float32."""
    out, rows = _new_swiglu(x, gate, up, qtype), len(gate)
    arguments, tiles = (aligned(gate), aligned(up), out, rows), -(-rows // linear_operators.PAIRS)
    plainly = functools.partial(exact.swiglu, out, x, gate, up, qtype)
    fused(matmul.swiglu, tiles, x, arguments, (qtype,), None, plainly, lambda: [out])
    return out


def _is_cache(keys: Tensor, values: Tensor, places: Tensor, slots: Tensor, rows: int) -> bool:
    """`places` are a position or a length for each row."""
    return (
        keys.ndim == 4
        and (len(keys), keys.shape, keys.dtype) == (1, values.shape, values.dtype)
        and keys.is_contiguous()
        and values.is_contiguous()
        and (places.shape, slots.shape[:-1]) == ((rows, 1), (rows,))
        and places.dtype == slots.dtype == torch.int64
    )


def _new_queries(
    x: Tensor,
    matrices: list[Tensor],
    qtype: int,
    v_type: int,
    rotation: Tensor,
    positions: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    q, k, v = (rows_of(x, packed, kind) for packed, kind in zip(matrices, (qtype, qtype, v_type), strict=True))
    rows, size = x.shape[0], keys.shape[-1]
    holds = (
        x.shape[1:-1] == (1,)
        and _is_cache(keys, values, positions, slots, rows)
        and (k, v, q % size, keys.dtype) == (keys.shape[1] * size, k, 0, x.dtype)
        and (rotation.shape, rotation.dtype) == ((rows, 1, 2, size / 2, 2), torch.float32)
    )
    wanted = "The projections take x [B, 1, D], its rotation, positions [B, 1], slots [B, W] and pools [1, K, M, E]"
    _expect(holds, wanted, x, rotation, positions, slots, keys, values)
    return x.new_empty(rows, 1, q // size, size)


@operator(_new_queries, mutates=("keys", "values"))
def qkv(
    x: Tensor,
    matrices: list[Tensor],
    qtype: int,
    v_type: int,
    rotation: Tensor,
    positions: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """The rotated queries `[B, 1, H, E]`. Each row's rotated key and its value go to the slot of its position."""
    queries = _new_queries(x, matrices, qtype, v_type, rotation, positions, slots, keys, values)
    shape = len(matrices[0]), len(matrices[1]), keys.shape[3]
    tensors = *map(aligned, (*matrices, rotation, positions, slots)), queries, keys, values

    def own_slots() -> Tensor:
        return slots.gather(1, positions)[:, 0]

    def plainly(multiply: exact.Multiply) -> None:
        exact.qkv(queries, x, matrices, (qtype, qtype, v_type), rotation, own_slots(), (keys, values), multiply)

    def results() -> list[Tensor]:
        return [queries, keys[:, :, own_slots()], values[:, :, own_slots()]]

    arguments, tiles = (*tensors, slots.shape[1], keys.shape[2], *shape), tiles_of(shape[0]) + 2 * tiles_of(shape[1])
    fused(matmul.qkv, tiles, x, arguments, (qtype, v_type), shape, plainly, results)
    return queries


def _new_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _expect(x.ndim > 0 and weight.shape == x.shape[-1:], "A norm takes a weight for each feature", x, weight)
    return x.new_empty(x.shape, dtype=weight.dtype)


@operator(_new_norm)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """It is computed in float32, and has the type of `weight`."""
    out, width = _new_norm(x, weight, eps), len(weight)

    def launch() -> None:
        arguments = aligned(x), aligned(weight), out, eps, width, triton.next_power_of_2(width)
        runtime.launch(kernels.rms_norm, (x.numel() // width,), *arguments, num_warps=8)

    case = trial.Case("rms_norm", x.device, out.dtype, (), (x.dtype, width))
    return _run(case, launch, functools.partial(exact.rms_norm, out, x, weight, eps), out)


def _new_attended(
    q: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, slots: Tensor, norm: Tensor | None, eps: float
) -> Tensor:
    holds = (
        q.ndim == 4
        and _is_cache(keys, values, lengths, slots, q.shape[0])
        and (q.shape[1], q.shape[2] % keys.shape[1], q.shape[3]) == (1, 0, keys.shape[3])
        and (norm is None or norm.shape == q.shape[3:])
    )
    wanted = "Attention takes queries [B, 1, H, E], pools [1, K, M, E], lengths [B, 1] and slots [B, W]"
    _expect(holds, wanted, q, keys, values, lengths, slots, norm)
    return q.new_empty(q.shape)


@operator(_new_attended)
def attention(
    q: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, slots: Tensor, norm: Tensor | None, eps: float
) -> Tensor:
    """Each row attends to the first `lengths` of its `slots`. With a `norm`, its queries first pass that RMS norm."""
    out = _new_attended(q, keys, values, lengths, slots, norm, eps)
    (rows, _, heads, size), (_, key_heads, capacity, _), window = q.shape, keys.shape, slots.shape[1]

    def launch() -> None:
        partial = q.new_empty(rows, heads, SPLITS, size, dtype=torch.float32)
        log_sums, group = partial.new_empty(rows, heads, SPLITS), heads // key_heads
        members, columns = (max(triton.next_power_of_2(count), 16) for count in (group, size))  # `tl.dot`'s least.
        tensors = map(aligned, (q, keys, values, lengths, slots, q if norm is None else norm.to(q.dtype)))
        numbers = eps, int(norm is not None), window, capacity, group, size, members, columns
        grid, taken = (SPLITS, key_heads, rows), KEY_BYTES // keys.itemsize
        runtime.launch(kernels.attend_to_split, grid, *tensors, partial, log_sums, *numbers, taken, num_stages=2)
        runtime.launch(kernels.merge_splits, (rows * heads,), partial, log_sums, out, size, columns, SPLITS)

    case = trial.Case("attention", q.device, q.dtype, (), (keys.dtype, heads, key_heads, size))
    return _run(case, launch, functools.partial(exact.attention, out, q, keys, values, lengths, slots, norm, eps), out)
