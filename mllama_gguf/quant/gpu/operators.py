"""The Triton kernels as operators, which compile with no graph break and which CUDA graphs capture.

None has a gradient. A kernel trusts its arguments, so they are checked here, but for the values of slots and positions:
reading those would wait for the GPU.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
from gguf import GGMLQuantizationType
from torch import Tensor
from torch.library import custom_op

from mllama_gguf.quant.formats import row_length
from mllama_gguf.quant.gpu import attention, formats, matmul
from mllama_gguf.quant.gpu.support import LENGTH_STEP, TYPES
from mllama_gguf.quant.gpu.tuning import Kernel
from mllama_gguf.quant.quantizing import FLOATS

PAIRS = 8  # Of rows in a program, and tokens on the tensor cores: the shape of their instruction.
SPLITS = 32  # Of one row's keys. With 8 key heads, that is two programs for each multiprocessor of an H100.
_EXPANDING_WARPS = 4
_TUNED_WEIGHTS = 1 << 20  # The time of a smaller matrix is that of its launch.
_TUNED_FEATURES = 256  # Of all key heads together.
_TUNING_KEYS = 4096

# So few registers let 24 warps share a multiprocessor, and hide each other's loads. Only NVIDIA's compiler has a limit.
_REGISTERS = {} if torch.version.hip else {"maxnreg": 80}
_MATMUL_TILES = [{"W": warps, "num_warps": warps, "num_stages": 1, **_REGISTERS} for warps in (4, 8)]
_MATMUL_KEY = "rows", "length", "qtype", "T"
_ATTENTION_TILES = [{"KEYS": keys, "num_warps": 4, "num_stages": stages} for keys, stages in [(32, 1), (64, 3)]]

KERNELS = {
    "product": Kernel(matmul.product, _MATMUL_TILES, _MATMUL_KEY),
    "swiglu": Kernel(matmul.swiglu, _MATMUL_TILES, _MATMUL_KEY),
    "qkv": Kernel(matmul.qkv, _MATMUL_TILES, (*_MATMUL_KEY, "kv_rows", "v_type")),
    "expand": Kernel(matmul.expand),
    "rms_norm": Kernel(attention.rms_norm, [{"num_warps": 8}]),
    "attend_to_split": Kernel(attention.attend_to_split, _ATTENTION_TILES, ("group", "size")),
    "merge_splits": Kernel(attention.merge_splits),
}


def _described(*tensors: Tensor | None) -> str:
    return ", ".join(f"{each.dtype} {tuple(each.shape)} on {each.device}" for each in tensors if each is not None)


def _expect(holds: bool, what: str, *tensors: Tensor | None) -> None:
    if not holds or len({each.device for each in tensors if each is not None}) > 1:
        raise ValueError(f"{what}, on one device. It got {_described(*tensors)}.")


def _shape(packed: Tensor, qtype: int) -> tuple[int, int]:
    """The matrix's rows, and the weights in each."""
    if qtype not in TYPES or packed.ndim != 2 or 0 in packed.shape:
        raise ValueError(f"No Triton kernel takes the type {qtype} with the shape {tuple(packed.shape)}.")
    return packed.shape[0], row_length(packed, GGMLQuantizationType(qtype))


def _rows(x: Tensor, packed: Tensor, qtype: int, step: int = LENGTH_STEP) -> int:
    rows, length = _shape(packed, qtype)
    if x.ndim == 0 or x.shape[-1] != length or length % step or not x.is_floating_point() or x.device != packed.device:
        raise ValueError(f"Cannot multiply {_described(x)} by rows of {length} weights on {packed.device}.")
    return rows


def _aligned(tensor: Tensor) -> Tensor:
    """Contiguous, from a multiple of 16 bytes. Only a slice may need the copy."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


@functools.cache
def _has_tensor_cores(dtype: torch.dtype, device: torch.device) -> bool:
    """Triton uses them for 16 bits, since Ampere."""
    return dtype.itemsize == 2 and (device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0))


def _multiply(kernel: str, tiles: int, x: Tensor, *tensors: Tensor | None, **constants: Any) -> None:
    """Without tensor cores, each token is a pass over the weights, which the next finds in the L2 cache."""
    length = x.shape[-1]
    tokens = x.numel() // length
    each = PAIRS if tokens > 1 and _has_tensor_cores(x.dtype, x.device) else 1
    constants |= {"tokens": tokens, "length": length, "T": each, "P": PAIRS}
    tune = constants["rows"] * length >= _TUNED_WEIGHTS
    KERNELS[kernel]((triton.cdiv(tokens, each), tiles), _aligned(x), *tensors, tune=tune, **constants)


def _tiles(rows: int) -> int:
    return triton.cdiv(rows, 2 * PAIRS)


def _new_product(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], _rows(x, packed, qtype, step=1))


@custom_op("mllama_gguf::triton_product", mutates_args=())
def product(x: Tensor, packed: Tensor, qtype: int) -> Tensor:
    """`x @ dequantize(packed).T` for a few tokens."""
    out, rows = _new_product(x, packed, qtype), len(packed)
    if x.shape[-1] % LENGTH_STEP:  # Only floats can have such rows.
        return F.linear(x, expand(packed, qtype, x.dtype)).to(x.dtype)
    _multiply("product", _tiles(rows), x, _aligned(packed), out, None, None, None, rows=rows, qtype=qtype)
    return out


def _new_projection(
    x: Tensor, packed: Tensor, qtype: int, residual: Tensor | None, gate: Tensor | None, lengths: Tensor | None
) -> Tensor:
    shape = *x.shape[:-1], _rows(x, packed, qtype)
    gated = gate is not None and lengths is not None and gate.numel() == 1 and lengths.shape == shape[:-1]
    holds = (residual is None or residual.shape == shape) and (gated or (gate is None and lengths is None))
    wanted = "A projection takes a residual like its result, and one gate with a length for each token"
    _expect(holds, wanted, x, packed, residual, gate, lengths)
    return x.new_empty(shape, dtype=torch.float32 if residual is None else residual.dtype)


@custom_op("mllama_gguf::triton_project", mutates_args=())
def project(
    x: Tensor, packed: Tensor, qtype: int, residual: Tensor | None, gate: Tensor | None, lengths: Tensor | None
) -> Tensor:
    """The product in float32, or added to a `residual`. A `gate` scales it, or where `lengths` is 0, drops it."""
    out, rows = _new_projection(x, packed, qtype, residual, gate, lengths), len(packed)
    epilogue = _contiguous(residual, gate, lengths)
    _multiply("product", _tiles(rows), x, _aligned(packed), out, *epilogue, rows=rows, qtype=qtype)
    return out


def _new_swiglu(x: Tensor, gate: Tensor, up: Tensor, qtype: int) -> Tensor:
    _expect(_rows(x, gate, qtype) == _rows(x, up, qtype), "SwiGLU takes two matrices of one shape", gate, up)
    return x.new_empty(*x.shape[:-1], len(gate), dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)


@custom_op("mllama_gguf::triton_swiglu", mutates_args=())
def swiglu(x: Tensor, gate: Tensor, up: Tensor, qtype: int) -> Tensor:
    """`silu(x @ gate.T) * (x @ up.T)`. For float16, which it could overflow, the result is float32."""
    out, rows = _new_swiglu(x, gate, up, qtype), len(gate)
    _multiply("swiglu", triton.cdiv(rows, PAIRS), x, _aligned(gate), _aligned(up), out, rows=rows, qtype=qtype)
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
    q, k, v = (_rows(x, packed, kind) for packed, kind in zip(matrices, (qtype, qtype, v_type), strict=True))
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


@custom_op("mllama_gguf::triton_qkv", mutates_args=("keys", "values"))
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
    rows, kv_rows = len(matrices[0]), len(matrices[1])
    tensors = *map(_aligned, matrices), *_contiguous(rotation, positions, slots), queries, keys, values
    sizes = {"window": slots.shape[1], "capacity": keys.shape[2], "rows": rows, "kv_rows": kv_rows, "E": keys.shape[3]}
    _multiply("qkv", _tiles(rows) + 2 * _tiles(kv_rows), x, *tensors, **sizes, qtype=qtype, v_type=v_type)
    return queries


def _new_expansion(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(_shape(packed, qtype), dtype=dtype)


@custom_op("mllama_gguf::triton_expand", mutates_args=())
def expand(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    """`dequantize(packed, qtype, dtype)`, in one pass."""
    out = _new_expansion(packed, qtype, dtype)
    if stored := FLOATS.get(GGMLQuantizationType(qtype)):
        return out.copy_(_aligned(packed).view(stored))
    (rows, length), warps = out.shape, _EXPANDING_WARPS
    grid = triton.cdiv(rows, PAIRS), triton.cdiv(formats.spans(length), warps)
    KERNELS["expand"](grid, _aligned(packed), out, rows, length, qtype, PAIRS, warps, num_warps=warps)
    return out


def _new_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _expect(x.ndim > 0 and weight.shape == x.shape[-1:], "A norm takes a weight for each feature", x, weight)
    return x.new_empty(x.shape, dtype=weight.dtype)


@custom_op("mllama_gguf::triton_rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """It is computed in float32, and has the type of `weight`."""
    out, width = _new_norm(x, weight, eps), len(weight)
    KERNELS["rms_norm"]((x.numel() // width,), *_contiguous(x, weight), out, eps, width, triton.next_power_of_2(width))
    return out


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


@custom_op("mllama_gguf::triton_attention", mutates_args=())
def attend(
    q: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, slots: Tensor, norm: Tensor | None, eps: float
) -> Tensor:
    """Each row attends to the first `lengths` of its `slots`. With a `norm`, its queries first pass that RMS norm."""
    out = _new_attended(q, keys, values, lengths, slots, norm, eps)
    if tune := keys.shape[1] * keys.shape[3] >= _TUNED_FEATURES:
        _tune_attention(q.shape[2], keys.shape[1], keys.shape[3], q.dtype, q.device, normed=norm is not None)
    _attend(q, keys, values, lengths, slots, norm, eps, out, tune=tune)
    return out


def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    slots: Tensor,
    norm: Tensor | None,
    eps: float,
    out: Tensor,
    *,
    tune: bool,
) -> None:
    (rows, _, heads, size), (_, key_heads, capacity, _), window = q.shape, keys.shape, slots.shape[1]
    partial = q.new_empty(rows, heads, SPLITS, size, dtype=torch.float32)
    log_sums = partial.new_empty(rows, heads, SPLITS)
    group = heads // key_heads
    members, columns = (max(triton.next_power_of_2(count), 16) for count in (group, size))  # `tl.dot` takes no fewer.
    tensors = *_contiguous(q, keys, values, lengths, slots, norm), partial, log_sums
    sizes = window, capacity, group, size, members, columns
    KERNELS["attend_to_split"]((SPLITS, key_heads, rows), *tensors, eps, *sizes, tune=tune)
    KERNELS["merge_splits"]((rows * heads,), partial, log_sums, out, size, columns, SPLITS)


@functools.cache
def _tune_attention(
    heads: int, key_heads: int, size: int, dtype: torch.dtype, device: torch.device, *, normed: bool
) -> None:
    """On a long row. The first real one may have too few keys to tell the tiles apart."""
    q = torch.zeros(1, 1, heads, size, dtype=dtype, device=device)
    keys, values = q.new_zeros(2, 1, key_heads, _TUNING_KEYS, size)
    slots = torch.arange(_TUNING_KEYS, device=device)[None]
    lengths, norm = slots.new_full((1, 1), _TUNING_KEYS), q.new_ones(size) if normed else None
    _attend(q, keys, values, lengths, slots, norm, 1.0, torch.empty_like(q), tune=True)


product.register_fake(_new_product)
project.register_fake(_new_projection)
swiglu.register_fake(_new_swiglu)
qkv.register_fake(_new_queries)
expand.register_fake(_new_expansion)
rms_norm.register_fake(_new_norm)
attend.register_fake(_new_attended)
