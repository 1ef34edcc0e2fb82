"""Our layers in place of diffusers' GGUF ones, over the same bytes."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from diffusers.quantizers.gguf import GGUFQuantizer
from torch import Tensor, nn

from mllama_gguf.internals import own_parameters
from mllama_gguf.packing.dense import dequantize_layers, replace_layer
from mllama_gguf.packing.float16 import token_scale
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import QuantType
from mllama_gguf.quant.layers import Kernels, QuantEmbedding, QuantLinear, expand_rows, use_kernels
from mllama_gguf.quant.parameter import PackedParameter, packed_parameter, traceable
from mllama_gguf.quant.plain import add_bias

_PEAK = 16  # A matmul in float16 then overflows only if a row's weights sum to over 4,000 in magnitude.


class AdoptedLinear(QuantLinear):
    """A `QuantLinear` with what the LoRA loaders of diffusers and peft look for."""

    in_float16 = False  # Whether it multiplies its float32 input in that type: see `float16.py`.

    def __init__(
        self, packed: Tensor, qtype: QuantType, bias: Tensor | None, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        super().__init__(packed, qtype, bias, "torch")
        use_kernels(self, kernels)
        self.weight = packed_parameter(packed, qtype)
        self.compute_dtype = dtype  # peft gives it to an adapter.

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not self.in_float16 or (self.native and x.is_cpu):  # The CPU kernels take float32 in any case.
            return super().multiply(x, bias)
        scale = token_scale(x, _PEAK)
        return add_bias(super().multiply((x / scale).half(), None) * scale, bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `.to(dtype)`, but not into the 8-bit types that layerwise casting only stores in."""
        if (probe := fn(torch.empty(0, dtype=self.compute_dtype, device="cpu"))).dtype.itemsize > 1:
            self.compute_dtype = probe.dtype
        if probe.is_meta and not self.weight.is_meta:  # torch would make a new parameter, which fails for a subclass.
            self.weight = packed_parameter(self.weight.data.to("meta"), self.qtype)
        return super()._apply(fn, recurse)


class UnalignedLinear(AdoptedLinear):
    """For a matrix whose blocks cross its rows, as ComfyUI-GGUF stores SDXL's. A row of `packed` holds several.

    No kernel reads that layout, so each call expands the matrix, which costs little beside an image's many tokens.
    """

    def __init__(
        self,
        packed: Tensor,
        qtype: QuantType,
        bias: Tensor | None,
        kernels: Kernels,
        dtype: torch.dtype,
        in_features: int,
    ) -> None:
        super().__init__(packed, qtype, None, kernels, dtype)
        self.out_features, self.in_features = self.out_features * self.in_features // in_features, in_features
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weights = expand_rows(traceable(self.weight), self.qtype, x.dtype, self.kernels).view(-1, self.in_features)
        return F.linear(x, weights, None if bias is None else bias.to(x.dtype))


def is_diffusers_parameter(tensor: Tensor | None) -> bool:
    """Whether it is diffusers' own packed tensor."""
    return type(tensor).__name__ == "GGUFParameter" and not isinstance(tensor, PackedParameter)


def _bytes(tensor: Any) -> Tensor:
    return tensor.as_tensor().detach()


def adopt(model: nn.Module, kernels: Kernels, dtype: torch.dtype) -> None:
    """Packed matrices get our layers. Other packed tensors, such as BF16 norms and routers, are small and expand."""
    for module in list(model.modules()):
        has_layer = isinstance(module, nn.Linear) or type(module) is nn.Embedding
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if is_diffusers_parameter(tensor) and not (has_layer and name == "weight"):
                values = dequantize(_bytes(tensor), tensor.quant_type, dtype)  # type: ignore[attr-defined]
                setattr(module, name, nn.Parameter(values, False) if name in own_parameters(module) else values)
        # diffusers leaves some of Wan's parameters as plain tensors, which offloading refuses.
        for name, tensor in own_parameters(module).items():
            if tensor is not None and not isinstance(tensor, nn.Parameter):
                own_parameters(module)[name] = nn.Parameter(tensor, False)

    for path, module in list(model.named_modules()):
        weight: Any = own_parameters(module).get("weight")
        if is_diffusers_parameter(weight) and isinstance(module, nn.Linear):
            replace_layer(model, path, AdoptedLinear(_bytes(weight), weight.quant_type, module.bias, kernels, dtype))
        elif is_diffusers_parameter(weight):
            replace_layer(model, path, QuantEmbedding(_bytes(weight), weight.quant_type).to(dtype))


class Quantizer(GGUFQuantizer):
    """Keeps `model.dequantize()` working: diffusers' own would pass over our layers."""

    def _dequantize(self, model: nn.Module) -> nn.Module:
        dequantize_layers(model, lambda layer: layer.compute_dtype)
        return model
