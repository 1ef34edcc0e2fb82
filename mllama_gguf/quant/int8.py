"""The vision tower's operators in 8 and 16 bits, on the CPU kernels. `csrc/int8_kernels.h` gives the method.

Each entry of a batch is rounded by its own statistics, so its result does not depend on the others. None of them has
a gradient. Native code trusts its arguments, so every one is checked here.
"""

import torch
from torch import Tensor

from mllama_gguf.quant import library, structs
from mllama_gguf.quant.native import expect, matrix_structs

MAX_LENGTH = 1 << 16  # So many products of bytes add up in 32 bits.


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


@torch.library.custom_op("mllama_gguf::int8_linear", mutates_args=(), device_types="cpu")
def linear(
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
) -> Tensor:
    """`residual + gate * down(gelu(up(layer_norm(x))))` for `x` `[B, S, D]`, less each part that is not given.

    `matrices` are up alone, or up and down, and GELU goes with down. LoRAs, given as for `native.matrix_structs`, are
    merged into the weights before those are rounded.
    """
    _check_available()
    loras, targets, scales = loras or [], targets or [], scales or []  # AOTInductor passes None for an empty list.
    if x.ndim != 3 or len(matrices) not in (1, 2) or (norm_weight is None) != (norm_bias is None):
        raise ValueError(
            "The layer takes x [batch, tokens, length], one or two matrices, and a norm's weight and bias or neither. "
            f"It got x {tuple(x.shape)} and {len(matrices)} matrices."
        )
    (batch, tokens, length), dense = x.shape, [each.contiguous() for each in (*matrices, *loras)]
    packed, shapes = matrix_structs(dense[: len(matrices)], qtypes, dense[len(matrices) :], targets, scales)
    projections, width = [structs.Projection(structs.Matrix(0, None, None), None, 0)] * 2, length
    for index, (rows, columns) in enumerate(shapes):
        if columns != width or columns > MAX_LENGTH:
            raise ValueError(f"A matrix must have rows of {width}, and at most {MAX_LENGTH}, got rows of {columns}.")
        bias, width = _optional("A bias", (up_bias, down_bias)[index], rows), rows
        projections[index] = structs.Projection(packed[index], bias, rows)
    norm = structs.Norm(_optional("The norm's weight", norm_weight, length), epsilon)
    up, down = projections
    weights = norm, _optional("The norm's bias", norm_bias, length), up, down, _optional("The gate", gate, 1)
    inputs, added = _floats("x", x, *x.shape), _optional("The residual", residual, batch, tokens, width)

    out = inputs.new_empty(batch, tokens, width)
    for entry in range(batch if tokens else 0):
        fields = inputs[entry], out[entry], tokens, length, *weights, None if added is None else added[entry]
        library.run("mllama_int8_linear", structs.Int8Linear(torch.get_num_threads(), *fields))
    return out.to(x.dtype)


@linear.register_fake
def _(x: Tensor, matrices: list[Tensor], *rest: object) -> Tensor:
    if any(isinstance(each, Tensor) and each.device != x.device for each in (*matrices, *rest)):
        raise ValueError(f"The input is on {x.device}, and so must all the weights be.")
    return x.new_empty(*x.shape[:-1], matrices[-1].shape[0])


@torch.library.custom_op("mllama_gguf::int8_attention", mutates_args=(), device_types="cpu")
def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, group_of: Tensor) -> Tensor:
    """`q` is `[B, S, H, E]`, and `k` and `v` `[B, M, H, E]`. Query s adds `bias[:, group_of[s]]` to its scores."""
    _check_available()
    if not (q.ndim == k.ndim == 4 and bias.ndim == 3 and k.shape[1] and q.shape[3] <= MAX_LENGTH):
        shapes = ", ".join(str(tuple(each.shape)) for each in (q, k, bias))
        raise ValueError(f"Attention takes queries [B, S, H, E], keys [B, M, H, E] and a bias [B, G, M], got {shapes}.")
    (batch, queries, heads, size), keys, groups = q.shape, k.shape[1], bias.shape[1]
    k, v = _floats("The keys", k, batch, keys, heads, size), _floats("The values", v, batch, keys, heads, size)
    wide, bias = _floats("The queries", q, *q.shape), _floats("The bias", bias, batch, groups, keys)
    if group_of.shape != (queries,) or group_of.dtype != torch.int64 or ((group_of < 0) | (group_of >= groups)).any():
        raise ValueError(f"group_of must be int64, with one of the bias's {groups} rows for each of {queries} queries.")

    out = torch.empty_like(wide)
    for entry in range(batch if out.numel() else 0):
        tensors = wide[entry], k[entry], v[entry], bias[entry], group_of.contiguous(), out[entry]
        fields = *tensors, queries, keys, heads, size, groups
        library.run("mllama_int8_attention", structs.Int8Attention(torch.get_num_threads(), *fields))
    return out.to(q.dtype)


@attention.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)
