"""Matmuls and attention for many tokens, in 8 bits on the CPU kernels. `csrc/int8_kernels.h` gives the method.

Each entry of a batch is rounded by its own statistics, so its result does not depend on the others. The kernels check
themselves, and the tokens or heads that they reject are computed again here in full precision. None of them has a
gradient. Native code trusts its arguments, so every one is checked here.
"""

import inspect
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mllama_gguf.errors import warn_once
from mllama_gguf.quant import library, native, structs
from mllama_gguf.quant.attention import attention as float_attention
from mllama_gguf.quant.attention import with_scale
from mllama_gguf.quant.native import expect, matrix_structs
from mllama_gguf.quant.plain import add_bias

MAX_LENGTH = 1 << 16  # So many products of bytes add up in 32 bits.

# The relative errors that are allowed in one token of a matmul, and in one query of a head. Most have 0.01 to 0.02.
# A query's is relative to the layer's usual result, where that is larger than its own.
LINEAR_TOLERANCE = 0.05
ATTENTION_TOLERANCE = 0.04

_WIDENED_TOKENS = 2048  # At a time, for 16-bit activations. The weights are rounded again for each part.
TOO_INEXACT = (
    "mllama_gguf found int8 too inexact for some layers' inputs, and runs those layers in full precision, which is "
    "slower. Nothing needs to be done."
)


def is_available() -> bool:
    """The portable kernels lack these operators, since their integers are no quicker than torch's floats."""
    return not library.why_unavailable() and library.instruction_set() != "portable"


def _check_available() -> None:
    if not is_available():
        reason = library.why_unavailable() or "this CPU has neither AVX2 nor NEON dot products"
        raise RuntimeError(f"The int8 kernels cannot run: {reason}.")


def _floats(name: str, tensor: Tensor, *shape: int) -> Tensor:
    """In float32 and contiguous."""
    expect(name, [tensor := tensor.float() if tensor.is_floating_point() else tensor], shape)
    return tensor.contiguous()


def _optional(name: str, tensor: Tensor | None, *shape: int) -> Tensor | None:
    return None if tensor is None else _floats(name, tensor, *shape)


def _linear(
    x: Tensor,
    matrices: list[Tensor],
    qtypes: list[int],
    loras: list[Tensor],
    targets: list[int],
    scales: list[float],
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    epsilon: float = 0.0,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    side_by_side: int = 1,
    tanh_gelu: bool = False,
    scale_tensor: Tensor | None = None,
) -> Tensor:
    """`residual + gate * down(gelu(up(layer_norm(x))))` for `x` `[B, S, D]`, less each part that is not given.

    The first `side_by_side` of `matrices` share the rounding of their input, and their rows together are up. Down may
    follow, and GELU goes with it. LoRAs, given as for `native.matrix_structs`, are merged into the weights before
    those are rounded. `scale_tensor` stands in for `scales` in a graph that serves any.
    """
    _check_available()
    loras, targets, scales = loras or [], targets or [], scales or []  # AOTInductor passes None for an empty list.
    scales = scales if scale_tensor is None else _floats("The scales", scale_tensor, len(targets)).tolist()
    has_down = len(matrices) - side_by_side
    if x.ndim != 3 or side_by_side < 1 or has_down not in (0, 1) or (norm_weight is None) != (norm_bias is None):
        raise ValueError(
            "The layer takes x [batch, tokens, length], its first matrices and at most one more, and a norm's weight "
            f"and bias or neither. It got x {tuple(x.shape)} and {len(matrices)} matrices."
        )
    (batch, tokens, length), dense = x.shape, [each.contiguous() for each in (*matrices, *loras)]
    packed, shapes = matrix_structs(dense[: len(matrices)], qtypes, dense[len(matrices) :], targets, scales)
    up, inner = _projection(packed[:side_by_side], shapes[:side_by_side], length)
    down, width = _projection(packed[side_by_side:], shapes[side_by_side:], inner)
    norm_weight = _optional("The norm's weight", norm_weight, length)
    norm_bias = _optional("The norm's bias", norm_bias, length)
    up_bias, down_bias = _optional("A bias", up_bias, inner), _optional("A bias", down_bias, width)
    gate = _optional("The gate", gate, 1)
    if residual is not None:
        expect("The residual", [residual], (batch, tokens, width), residual.dtype)

    @torch.autocast("cpu", enabled=False)
    def product(h: Tensor, indices: range, bias: Tensor | None) -> Tensor:
        parts = {index: native.linear(h, matrices[index], qtypes[index]) for index in indices}
        for first, second, target, scale in zip(loras[::2], loras[1::2], targets, scales, strict=True):
            if target in parts:
                parts[target].addmm_(h @ first.T, second.T, alpha=scale)
        joined = torch.cat([*parts.values()], dim=1) if len(parts) > 1 else parts[indices[0]]
        return add_bias(joined, bias)

    def in_full_precision(h: Tensor, added: Tensor | None) -> Tensor:
        h = h if norm_weight is None else F.layer_norm(h, [length], norm_weight, norm_bias, epsilon)
        h = product(h, range(side_by_side), up_bias)
        if has_down:
            h = F.gelu(h, approximate="tanh" if tanh_gelu else "none")
            h = product(h, range(side_by_side, len(matrices)), down_bias)
        h = h if gate is None else h.mul_(gate)
        return h if added is None else h.add_(added)

    def run(h: Tensor, added: Tensor | None, out: Tensor) -> Tensor:
        h, added = _floats("x", h, *h.shape), _optional("The residual", added, *out.shape)
        inexact, norm = torch.zeros(len(h), dtype=torch.bool, device="cpu"), structs.Norm(norm_weight, epsilon)
        fields = h, out, inexact, len(h), length, LINEAR_TOLERANCE, norm, norm_bias, up, down, up_bias, down_bias
        library.run("mllama_int8_linear", structs.Int8Linear(torch.get_num_threads(), *fields, gate, added, tanh_gelu))
        for rows in _rejected(inexact, _WIDENED_TOKENS):
            out[rows] = in_full_precision(h[rows], None if added is None else added[rows])
        return out

    out = x.new_empty(batch, tokens, width)
    step = tokens if x.dtype == torch.float32 else math.ceil(tokens / max(math.ceil(tokens / _WIDENED_TOKENS), 1))
    for entry in range(batch if tokens else 0):
        for part in (slice(first, first + step) for first in range(0, tokens, step)):
            given, own = (x[entry, part], None if residual is None else residual[entry, part]), out[entry, part]
            if own.dtype == torch.float32:
                run(*given, own)
            else:
                own.copy_(run(*given, torch.empty_like(own, dtype=torch.float32)))
    return out


def _projection(
    matrices: list[structs.Matrix], shapes: list[tuple[int, int]], length: int
) -> tuple[structs.Projection, int]:
    """Some matrices as one, and the width of its result. With none, the input passes."""
    joined = None
    for matrix, (rows, columns) in reversed(list(zip(matrices, shapes, strict=True))):
        if columns != length or columns > MAX_LENGTH:
            raise ValueError(f"A matrix must have rows of {length}, and at most {MAX_LENGTH}, got rows of {columns}.")
        joined = structs.Projection(matrix, rows, joined and structs.Pointer(joined))
    if joined is None:
        return structs.Projection(structs.Matrix(0, None, None), 0, None), length
    return joined, sum(rows for rows, _ in shapes)


def _rejected(inexact: Tensor, most: int) -> Sequence[Tensor]:
    """The indices that a kernel marked, so many at a time. A few cost too little to speak of."""
    if not len(indices := inexact.nonzero()[:, 0]):
        return ()
    if len(indices) > len(inexact) / 2:
        warn_once(TOO_INEXACT)
    return indices.split(most)


linear = torch.library.custom_op("mllama_gguf::int8_linear", _linear, mutates_args=(), device_types="cpu")


@linear.register_fake
def _(x: Tensor, matrices: list[Tensor], *rest: object) -> Tensor:
    if any(isinstance(each, Tensor) and each.device != x.device for each in (*matrices, *rest)):
        raise ValueError(f"The input is on {x.device}, and so must all the weights be.")
    is_all_up = inspect.signature(_linear).bind(x, matrices, *rest).arguments.get("side_by_side") == len(matrices)
    return x.new_empty(*x.shape[:-1], sum(matrix.shape[0] for matrix in (matrices if is_all_up else matrices[-1:])))


def entry_tokens(x: Tensor) -> int:
    """Of one entry of a batch. An input `[tokens, length]` is one entry."""
    return math.prod(x.shape[x.ndim > 2 : -1])


@torch.library.custom_op("mllama_gguf::layer_linear", mutates_args=(), device_types="cpu")
def layer_linear(x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None, int8_tokens: int) -> Tensor:
    """A packed layer's result: in int8 if each entry of the batch has `int8_tokens`, and else by `native.linear`."""
    if (tokens := entry_tokens(x)) < int8_tokens:
        return add_bias(native.linear(x, packed, qtype), bias)
    out = linear(x.reshape(-1, tokens, x.shape[-1]), [packed], [qtype], [], [], [], bias)
    return out.view(*x.shape[:-1], len(packed))


@layer_linear.register_fake
def _(x: Tensor, packed: Tensor, qtype: int, *_: object) -> Tensor:
    return native.linear(x, packed, qtype)


@torch.library.custom_op("mllama_gguf::int8_attention", mutates_args=(), device_types="cpu")
def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, group_of: Tensor, scale: float | None = None) -> Tensor:
    """`q` is `[B, S, H, E]`, and `k` and `v` `[B, M, K, E]`. Query s adds `bias[:, group_of[s]]` to its scores."""
    _check_available()
    if not (q.ndim == k.ndim == 4 and bias.ndim == 3 and k.shape[1] and q.shape[3] <= MAX_LENGTH):
        shapes = ", ".join(str(tuple(each.shape)) for each in (q, k, bias))
        raise ValueError(f"Attention takes queries [B, S, H, E], keys [B, M, K, E] and a bias [B, G, M], got {shapes}.")
    (batch, queries, heads, size), (_, keys, key_heads, _), groups = q.shape, k.shape, bias.shape[1]
    if not key_heads or heads % key_heads:
        raise ValueError(f"The keys' {key_heads} heads must divide the queries' {heads}.")
    wide_q, wide_k, wide_v = (each.float() if each.is_floating_point() else each for each in (q, k, v))
    expect("The queries", [wide_q], q.shape)
    expect("The keys", [wide_k], (batch, keys, key_heads, size))
    expect("The values", [wide_v], k.shape)
    bias, scale = _floats("The bias", bias, batch, groups, keys), max(size, 1) ** -0.5 if scale is None else scale
    if group_of.shape != (queries,) or group_of.dtype != torch.int64 or ((group_of < 0) | (group_of >= groups)).any():
        raise ValueError(f"group_of must be int64, with one of the bias's {groups} rows for each of {queries} queries.")

    out = wide_q.new_empty(q.shape)
    for entry in range(batch if out.numel() else 0):
        own = [each[entry, None] for each in (wide_q, wide_k, wide_v)]
        inexact = torch.zeros(heads, dtype=torch.bool, device="cpu")
        tensors = *(structs.heads(each, 1) for each in own), bias[entry], group_of.contiguous(), out[entry], inexact
        fields = *tensors, queries, keys, heads, key_heads, size, groups, scale, ATTENTION_TOLERANCE
        library.run("mllama_int8_attention", structs.Int8Attention(torch.get_num_threads(), *fields))
        for rejected in _rejected(inexact, heads):
            own_k, own_v = (each.transpose(1, 2)[:, rejected // (heads // key_heads)] for each in own[1:])
            for group in group_of.unique():
                places = (group_of == group).nonzero(), rejected
                own_q = with_scale(own[0][0][places][None], scale)
                out[entry][places] = float_attention(own_q, own_k, own_v, None, bias[entry, group, None])[0]
    return out.to(q.dtype)


@attention.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)
