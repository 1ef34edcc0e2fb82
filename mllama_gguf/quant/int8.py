"""The vision tower's operators in 8 and 16 bits, on the CPU kernels. `csrc/int8_kernels.h` gives the method.

Each entry of a batch is rounded by its own statistics, so its result does not depend on the others. None of them has
a gradient. Native code trusts its arguments, so every one is checked here.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mllama_gguf.quant import library, native, structs

MAX_LENGTH = 1 << 16  # So many products of bytes add up in 32 bits.


class _Projection(NamedTuple):
    packed: Tensor
    qtype: int
    bias: Tensor | None


class _Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float


def is_available() -> bool:
    """The portable kernels lack these operators, since their integers are no quicker than torch's floats."""
    return not library.why_unavailable() and library.instruction_set() != "portable"


def _expect(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and (tensor.shape != shape or not tensor.is_floating_point() or not tensor.is_cpu):
        raise ValueError(
            f"{name} must be floats of shape {shape} on the CPU, got {tensor.dtype} {tuple(tensor.shape)} on "
            f"{tensor.device}."
        )


def _check_available() -> None:
    if not is_available():
        reason = library.why_unavailable() or "this CPU has neither AVX2 nor NEON dot products"
        raise RuntimeError(f"The int8 kernels cannot run: {reason}.")


def _result_shape(
    x: Tensor, norm: _Norm, projections: list[_Projection], gate: Tensor | None, residual: Tensor | None
) -> tuple[int, int, int]:
    _check_available()
    if x.ndim != 3:
        raise ValueError(f"x must have the shape [batch, tokens, length], got {tuple(x.shape)}.")
    batch, tokens, width = x.shape
    _expect("x", x, batch, tokens, width)
    _expect("The norm's weight", norm.weight, width)
    _expect("The norm's bias", norm.bias, width)
    if (norm.weight is None) != (norm.bias is None):
        raise ValueError("A norm needs both a weight and a bias.")
    for packed, qtype, bias in projections:
        rows, length = native.matrix_shape(packed, qtype)
        if length != width or length > MAX_LENGTH or not packed.is_cpu:
            raise ValueError(
                f"The weights must be on the CPU, with rows of {width} and at most {MAX_LENGTH}. They have rows of "
                f"{length}, on {packed.device}."
            )
        _expect("A bias", bias, width := rows)
    _expect("The gate", gate, 1)
    _expect("The residual", residual, batch, tokens, width)
    return batch, tokens, width


def _floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def _project(
    x: Tensor, norm: _Norm, projections: list[_Projection], gate: Tensor | None, residual: Tensor | None
) -> Tensor:
    out = x.new_empty(_result_shape(x, norm, projections, gate, residual), dtype=torch.float32)
    up, down, *_ = [
        *(
            structs.Projection(structs.Matrix(qtype, packed.contiguous()), _floats(bias), len(packed))
            for packed, qtype, bias in projections
        ),
        structs.Projection(structs.Matrix(0, None), None, 0),
    ]
    weights = structs.Norm(_floats(norm.weight), norm.epsilon), _floats(norm.bias), up, down, _floats(gate)
    for entry in range(len(x) if out.numel() else 0):
        tokens, added = x[entry].float().contiguous(), None if residual is None else _floats(residual[entry])
        call = structs.Int8Linear(torch.get_num_threads(), tokens, out[entry], x.shape[1], x.shape[2], *weights, added)
        library.run("mllama_int8_linear", call)
    return out.to(x.dtype)


@torch.library.custom_op("mllama_gguf::int8_linear", mutates_args=(), device_types="cpu")
def linear(
    x: Tensor,
    packed: Tensor,
    qtype: int,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    epsilon: float,
    gate: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """`residual + gate * linear(layer_norm(x))` for `x` `[batch, tokens, length]`, less each part that is None."""
    return _project(x, _Norm(norm_weight, norm_bias, epsilon), [_Projection(packed, qtype, bias)], gate, residual)


@linear.register_fake
def _(x: Tensor, packed: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], packed.shape[0])


@torch.library.custom_op("mllama_gguf::int8_feed_forward", mutates_args=(), device_types="cpu")
def feed_forward(
    x: Tensor,
    up: Tensor,
    up_qtype: int,
    up_bias: Tensor | None,
    down: Tensor,
    down_qtype: int,
    down_bias: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    epsilon: float,
    gate: Tensor,
) -> Tensor:
    """`x + gate * down(gelu(up(layer_norm(x))))`. A few tokens at a time go through all of it."""
    projections = [_Projection(up, up_qtype, up_bias), _Projection(down, down_qtype, down_bias)]
    return _project(x, _Norm(norm_weight, norm_bias, epsilon), projections, gate, x)


@feed_forward.register_fake
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("mllama_gguf::int8_attention", mutates_args=(), device_types="cpu")
def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, group_of: Tensor) -> Tensor:
    """`q` is `[B, S, H, E]`, and `k` and `v` `[B, M, H, E]`. Query s adds `bias[:, group_of[s]]` to its scores."""
    _check_available()
    if not (q.ndim == k.ndim == 4 and bias.ndim == 3 and k.shape[1] and q.shape[3] <= MAX_LENGTH):
        shapes = ", ".join(str(tuple(each.shape)) for each in (q, k, bias))
        raise ValueError(f"Attention takes queries [B, S, H, E], keys [B, M, H, E] and a bias [B, G, M], got {shapes}.")
    (batch, queries, heads, size), keys, groups = q.shape, k.shape[1], bias.shape[1]
    _expect("The queries", q, batch, queries, heads, size)
    _expect("The keys", k, batch, keys, heads, size)
    _expect("The values", v, batch, keys, heads, size)
    _expect("The bias", bias, batch, groups, keys)
    if group_of.shape != (queries,) or group_of.dtype != torch.int64 or ((group_of < 0) | (group_of >= groups)).any():
        raise ValueError(f"group_of must be int64, with one of the bias's {groups} rows for each of {queries} queries.")

    out = q.new_empty(q.shape, dtype=torch.float32)
    for entry in range(batch if out.numel() else 0):
        inputs = (each[entry].float().contiguous() for each in (q, k, v, bias))
        fields = *inputs, group_of.contiguous(), out[entry], queries, keys, heads, size, groups
        library.run("mllama_int8_attention", structs.Int8Attention(torch.get_num_threads(), *fields))
    return out.to(q.dtype)


@attention.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)
