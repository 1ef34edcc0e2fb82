"""The backward pass of a packed matmul. Autograd keeps only the packed bytes, which are expanded again in slices."""

from typing import Any

import torch
from torch import Tensor

from mllama_gguf.quant import gpu, native, plain
from mllama_gguf.quant.formats import dequantize, row_length
from mllama_gguf.quant.ggml_types import QuantType, quant_type

# Weights expanded at a time.
_CPU_SLICE = 1 << 22
_ACCELERATOR_SLICE = 1 << 26


def linear(x: Tensor, packed: Tensor, qtype: QuantType, *, by_triton: bool) -> Tensor:
    """`x @ dequantize(packed).T`, off the CPU kernels."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Linear.apply(x, packed, qtype.value, "triton" if by_triton else "torch")
    return (gpu.linear if by_triton else plain.linear)(x, packed, qtype)


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, packed: Tensor, qtype: int, kernels: str) -> Tensor:
        return linear(x.detach(), packed, quant_type(qtype), by_triton=kernels == "triton")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, packed, ctx.qtype, ctx.kernels = inputs
        ctx.save_for_backward(packed)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        # A compiler that saw the expansion would share it with the forward pass, and keep it in between.
        gradient = _opaque_gradient if torch.compiler.is_compiling() else _gradient
        return gradient(grads[0], ctx.saved_tensors[0], ctx.qtype, ctx.kernels), None, None, None


def _gradient(grad: Tensor, packed: Tensor, qtype: int, kernels: str) -> Tensor:
    """`grad @ dequantize(packed)`."""
    kind = quant_type(qtype)
    # Any 8 rows keep the next slice aligned.
    step = max((_CPU_SLICE if grad.is_cpu else _ACCELERATOR_SLICE) // row_length(packed, kind) // 8, 1) * 8

    def part(own: Tensor, rows: Tensor) -> Tensor:
        if kernels == "native":
            return native.input_gradient(own, rows, kind)
        return own @ (gpu.expanded if kernels == "triton" else dequantize)(rows, kind, own.dtype)

    parts = map(part, grad.split(step, dim=-1), packed.split(step))
    total = next(parts)
    for each in parts:
        total = total.float().add_(each)
    return total.to(grad.dtype)


_opaque_gradient = torch.library.custom_op("mllama_gguf::linear_backward", _gradient, mutates_args=())


@_opaque_gradient.register_fake
def _(grad: Tensor, packed: Tensor, qtype: int, kernels: str) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], row_length(packed, quant_type(qtype)))


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.qtype = inputs[2]
    ctx.save_for_backward(inputs[1])


def _native_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _opaque_gradient(grad, ctx.saved_tensors[0], ctx.qtype, "native"), None, None


def _second_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return linear(grad, ctx.saved_tensors[0], quant_type(ctx.qtype), by_triton=False), None, None, None


native.linear.register_autograd(_native_backward, setup_context=_keep_weights)
_opaque_gradient.register_autograd(_second_backward, setup_context=_keep_weights)
