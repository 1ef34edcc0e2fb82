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
from mllama_gguf.quant.gpu import exact, fused, matmul, trial
from mllama_gguf.quant.gpu.fused import Fused, Product, tiles_of
from mllama_gguf.quant.gpu.linear_operators import described, rows_of
from mllama_gguf.quant.gpu.runtime import Launch, Matmul, aligned, cdiv, operator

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
    gated = (
        gate is not None
        and lengths is not None
        and (gate.numel(), lengths.shape, lengths.dtype) == (1, shape[:-1], torch.int64)
    )
    holds = (residual is None or residual.shape == shape) and (gated or (gate is None and lengths is None))
    wanted = "A projection takes a residual like its result, and one gate with an int64 length for each token"
    _expect(holds, wanted, x, packed, residual, gate, lengths)
    return x.new_empty(shape, dtype=torch.float32 if residual is None else residual.dtype)


@operator(_new_projection)
def project(
    x: Tensor, packed: Tensor, qtype: int, residual: Tensor | None, gate: Tensor | None, lengths: Tensor | None
) -> Tensor:
    """The product in float32, or added to a `residual`. A `gate` scales it, or where `lengths` is 0, drops it."""
    dtype = _new_projection(x, packed, qtype, residual, gate, lengths).dtype
    product = Product(
        Matmul.of(x, packed, qtype), dtype, None if residual is None else len(packed), gated=gate is not None
    )
    return product(
        aligned(x), aligned(packed), *(None if each is None else aligned(each) for each in (residual, gate, lengths))
    )


def _new_swiglu(x: Tensor, gate: Tensor, up: Tensor, qtype: int) -> Tensor:
    _expect(rows_of(x, gate, qtype) == rows_of(x, up, qtype), "SwiGLU takes two matrices of one shape", gate, up)
    return x.new_empty(*x.shape[:-1], len(gate), dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)


@operator(_new_swiglu)
def swiglu(x: Tensor, gate: Tensor, up: Tensor, qtype: int) -> Tensor:
    """`silu(x @ gate.T) * (x @ up.T)`. For float16, which it could overflow, the result is float32."""
    out, rows = _new_swiglu(x, gate, up, qtype), len(gate)
    kernel = Fused(matmul.swiglu, Matmul.of(x, gate, qtype), cdiv(rows, fused.PAIRS), [rows], None)
    kernel((*map(aligned, (x, gate, up)), out), functools.partial(exact.swiglu, out, x, gate, up, qtype), lambda: [out])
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
    tensors = *map(aligned, (x, *matrices, rotation, positions, slots)), queries, keys, values

    def own_slots() -> Tensor:
        return slots.gather(1, positions)[:, 0]

    def plainly(multiply: exact.Multiply) -> None:
        exact.qkv(queries, x, matrices, (qtype, qtype, v_type), rotation, own_slots(), (keys, values), multiply)

    def results() -> list[Tensor]:
        return [queries, keys[:, :, own_slots()], values[:, :, own_slots()]]

    numbers, tiles = (slots.shape[1], keys.shape[2], *shape), tiles_of(shape[0]) + 2 * tiles_of(shape[1])
    Fused(matmul.qkv, Matmul.of(x, matrices[0], qtype), tiles, numbers, shape, v_type)(tensors, plainly, results)
    return queries


def _new_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _expect(x.ndim > 0 and weight.shape == x.shape[-1:], "A norm takes a weight for each feature", x, weight)
    return x.new_empty(x.shape, dtype=weight.dtype)


@operator(_new_norm)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """It is computed in float32, and has the type of `weight`."""
    out, width = _new_norm(x, weight, eps), len(weight)
    kernel = Launch(kernels.rms_norm, (x.numel() // width,), eps, width, triton.next_power_of_2(width), num_warps=8)
    launch = functools.partial(kernel, aligned(x), aligned(weight), out)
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
    members, columns = (max(triton.next_power_of_2(n), 16) for n in (heads // key_heads, size))  # `tl.dot`'s least.
    numbers = eps, int(norm is not None), window, capacity, heads // key_heads, size, members, columns
    attend = Launch(
        kernels.attend_to_split, (SPLITS, key_heads, rows), *numbers, KEY_BYTES // keys.itemsize, num_stages=2
    )
    merge = Launch(kernels.merge_splits, (rows * heads,), size, columns, SPLITS)

    def launch() -> None:
        partial = q.new_empty(rows, heads, SPLITS, size, dtype=torch.float32)
        log_sums = partial.new_empty(rows, heads, SPLITS)
        attend(
            *map(aligned, (q, keys, values, lengths, slots, q if norm is None else norm.to(q.dtype))), partial, log_sums
        )
        merge(partial, log_sums, out)

    case = trial.Case("attention", q.device, q.dtype, (), (keys.dtype, heads, key_heads, size))
    return _run(case, launch, functools.partial(exact.attention, out, q, keys, values, lengths, slots, norm, eps), out)
