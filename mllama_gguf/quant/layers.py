"""Layers whose weight stays packed: a frozen uint8 parameter, with its type as a Python value."""

from typing import Literal, get_args

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType
from torch import Tensor, nn

from mllama_gguf.errors import warn_once
from mllama_gguf.quant import backward, gpu, int8, library, native, plain
from mllama_gguf.quant.formats import dequantize, matrix_shape
from mllama_gguf.quant.ggml_types import BLOCK_SIZES, QuantType, quant_type

Kernels = Literal["auto", "torch"]
Precision = Literal["auto", "full", "int8"]

_INT8_BITS = 6.6  # Up to so many bits a weight, int8 adds little to the file's own error.
_INT8_WIDTH = 128  # A narrower matrix gains nothing.
# Rounding the weights costs the same for any number of tokens. From so many on, it beats the block and the float GEMM.
_INT8_TOKENS, _INT8_TOKENS_OF_FLOATS = 384, 64


def check_kernels(kernels: str) -> None:
    if kernels not in get_args(Kernels):
        raise ValueError(f"kernels must be 'auto' or 'torch', got {kernels!r}.")


def check_precision(precision: str) -> None:
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be 'auto', 'full' or 'int8', got {precision!r}.")


def use_native(kernels: Kernels, qtype: QuantType = GGMLQuantizationType.F16) -> bool:
    """Whether the CPU kernels are wanted and can run."""
    return kernels == "auto" and not library.why_unavailable(qtype)


@torch.compiler.assume_constant_result
def _warn_if_slow_on_cpu(qtype: int) -> bool:
    """Dynamo runs this while it traces, and keeps it out of the graph. Returns whether it is slow."""
    if reason := library.why_unavailable(quant_type(qtype)):
        warn_once(f"mllama_gguf is using plain PyTorch operators, far slower than its CPU kernels: {reason}.")
    elif library.instruction_set() == "portable":
        warn_once("mllama_gguf is using its slower, portable kernels: this CPU has neither AVX2 nor NEON dot products.")
    else:
        return False
    return True


def warn_of_slow_layers(model: nn.Module, device: torch.device) -> None:
    """Say now what its first call on `device` would. The kernels of other devices are no concern of this one."""
    qtypes = {layer.qtype for layer in model.modules() if isinstance(layer, QuantLinear)}
    for qtype in sorted(qtypes) or [GGMLQuantizationType.F16]:  # Attention needs the library too.
        if device.type == "cpu":
            _warn_if_slow_on_cpu(qtype.value)
        elif qtypes:
            gpu.warn_if_unavailable(qtype, device)


class QuantLinear(nn.Linear):
    """A linear layer over packed weights. Its result has the type of its input.

    Args:
        packed: uint8 `[out_features, bytes per row]`, in the file's layout. It is not copied.
        qtype: The format of `packed`.
        bias: `[out_features]`, or None.
        kernels: "auto" uses the native kernels on a CPU, which may round activations to 8 bits, and Triton
            kernels on a CUDA GPU. "torch" uses only plain operators.
    """

    kernels: Kernels
    native: bool
    int8_tokens = 0  # From so many tokens on it multiplies in int8, unless this is 0. See `use_precision`.
    int8_on_cpu = False  # Whether that holds on a CPU too.
    _slow_on_cpu = False

    def __init__(self, packed: Tensor, qtype: QuantType, bias: Tensor | None = None, kernels: Kernels = "auto") -> None:
        nn.Module.__init__(self)  # nn.Linear's own would allocate a dense weight.
        check_kernels(kernels)
        self.qtype = quant_type(qtype)
        self.out_features, self.in_features = matrix_shape(packed, self.qtype)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"The bias must have the shape ({self.out_features},), got {tuple(bias.shape)}.")
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        use_kernels(self, kernels)
        if self._slow_on_cpu and packed.is_cpu:
            _warn_if_slow_on_cpu(self.qtype.value)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"Expected {self.in_features} input features, got the shape {tuple(x.shape)}.")
        return self.multiply(x, self.bias)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._slow_on_cpu and x.is_cpu:
            _warn_if_slow_on_cpu(self.qtype.value)
        is_trained = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
        if self.native and x.is_cpu:
            if self.int8_on_cpu and not is_trained and self._may_have_int8_tokens(x):
                return int8.layer_linear(x, self.weight, self.qtype.value, bias, self.int8_tokens)
            return plain.add_bias(native.layer_linear(x, self.weight, self.qtype.value), bias)
        # The GPU's path warns on a device for which it has no kernels.
        by_triton = self.kernels == "auto" and (not x.is_cpu or gpu.is_gpu(x.device))
        if by_triton and not is_trained:
            return gpu.linear(x, self.weight, self.qtype, bias, self.int8_tokens)
        return plain.add_bias(backward.linear(x, self.weight, self.qtype, by_triton=by_triton), bias)

    def _may_have_int8_tokens(self, x: Tensor) -> bool:
        """In a graph the operator counts them, so that their number needs no guard."""
        return torch.compiler.is_compiling() or int8.entry_tokens(x) >= self.int8_tokens

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, qtype={self.qtype.name}, native={self.native}"


def use_kernels(layer: QuantLinear, kernels: Kernels) -> None:
    """It gives no warning, so a layer that may be bound for a GPU is made with "torch" and then given this."""
    layer.kernels, layer.native = kernels, use_native(kernels, layer.qtype)
    slow = kernels == "auto" and (not layer.native or library.instruction_set() == "portable")
    layer._slow_on_cpu = slow  # noqa: SLF001


def use_precision(model: nn.Module, precision: Precision, *, on_cpu: bool = True) -> None:
    """Decide which of a model's packed layers multiply many tokens in int8."""
    for layer in model.modules():
        if isinstance(layer, QuantLinear):
            weights, size = BLOCK_SIZES[layer.qtype]
            is_wanted = precision == "int8" or (precision == "auto" and 8 * size / weights <= _INT8_BITS)
            rows, length = matrix_shape(layer.weight, layer.qtype)
            fits = length == layer.in_features <= int8.MAX_LENGTH and min(rows, length) >= _INT8_WIDTH
            tokens = _INT8_TOKENS_OF_FLOATS if weights == 1 else _INT8_TOKENS
            layer.int8_tokens = tokens if is_wanted and fits and layer.kernels == "auto" else 0
            layer.int8_on_cpu = on_cpu and layer.int8_tokens > 0 and layer.native and int8.is_available()


def uses_int8(module: nn.Module) -> bool:
    """On a CPU."""
    return any(isinstance(layer, QuantLinear) and layer.int8_on_cpu for layer in module.modules())


def expand_rows(rows: Tensor, qtype: QuantType, dtype: torch.dtype, kernels: Kernels) -> Tensor:
    if kernels == "auto" and gpu.is_gpu(rows.device) and qtype in gpu.TYPES:
        return gpu.expanded(rows, qtype, dtype)
    if kernels == "auto" and rows.is_cpu and _is_native(qtype.value):
        return native.expand(rows, qtype.value).to(dtype)
    return dequantize(rows, qtype, dtype)


@torch.compiler.assume_constant_result
def _is_native(qtype: int) -> bool:
    return use_native("auto", quant_type(qtype))


class QuantEmbedding(nn.Embedding):
    """An embedding that expands only the rows asked for, to float32 or the type last given to `.to()`.

    Args:
        packed: uint8 `[num_embeddings, bytes per row]`, in the file's layout. It is not copied.
        qtype: The format of `packed`.
    """

    dtype_marker: Tensor
    kernels: Kernels = "torch"  # The loader sets it.

    def __init__(self, packed: Tensor, qtype: QuantType) -> None:
        self.qtype = quant_type(qtype)
        super().__init__(*matrix_shape(packed, self.qtype), device="meta")
        self.weight = nn.Parameter(packed, requires_grad=False)
        # `.to(dtype)` leaves uint8 alone, so an empty tensor carries the compute type.
        marker = torch.empty(0, dtype=torch.float32, device=packed.device)
        self.register_buffer("dtype_marker", marker, persistent=False)

    def reset_parameters(self) -> None:
        """Packed weights are never initialised."""

    def forward(self, ids: Tensor) -> Tensor:
        return expand_rows(F.embedding(ids, self.weight), self.qtype, self.dtype_marker.dtype, self.kernels)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, qtype={self.qtype.name}"
