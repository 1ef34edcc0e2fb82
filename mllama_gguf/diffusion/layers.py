"""Our layers in place of diffusers' GGUF ones, over the same bytes."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from diffusers.quantizers.gguf import GGUFQuantizer
from torch import Tensor, nn

from mllama_gguf.internals import as_subclass, copy_hooks, own_parameters
from mllama_gguf.quant.formats import dequantize, row_length
from mllama_gguf.quant.ggml_types import QuantType
from mllama_gguf.quant.layers import Kernels, QuantEmbedding, QuantLinear, use_kernels


class _Marker(nn.Parameter):
    """Tells Flux's LoRA loader that a weight is packed. It has no `__torch_function__`, so it traces like any other.

    The loader goes by the class's name, and uses only what is here. Each format has a subclass, since copying and
    offloading rebuild a parameter from its class and drop its attributes.
    """

    quant_type: ClassVar[QuantType]

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "_Marker":
        return as_subclass(cls, data, requires_grad)  # Parameter's own refuses a marker as `data`.

    @property
    def quant_shape(self) -> tuple[int, int]:
        return len(self), row_length(self, self.quant_type)

    def as_tensor(self) -> Tensor:
        return self.data

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        moved = super().to(*args, **kwargs)
        return moved if moved is self or moved.dtype != self.dtype else _marked(moved, self.quant_type)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _marked, (self.data, self.quant_type)


@functools.cache
def _marker_class(qtype: QuantType) -> type[_Marker]:
    return type("GGUFParameter", (_Marker,), {"quant_type": qtype})


def _marked(packed: Tensor, qtype: QuantType) -> _Marker:
    return _marker_class(qtype)(packed)


class AdoptedLinear(QuantLinear):
    """A `QuantLinear` with what the LoRA loaders of diffusers and peft look for."""

    def __init__(
        self, packed: Tensor, qtype: QuantType, bias: Tensor | None, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        super().__init__(packed, qtype, bias, "torch")
        use_kernels(self, kernels)
        self.weight = _marked(packed, qtype)
        self.compute_dtype = dtype  # peft gives it to an adapter.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `.to(dtype)`, but not into the 8-bit types that layerwise casting only stores in."""
        if (dtype := fn(torch.empty(0, dtype=self.compute_dtype, device="cpu")).dtype).itemsize > 1:
            self.compute_dtype = dtype
        return super()._apply(fn, recurse)


def is_diffusers_parameter(tensor: Tensor | None) -> bool:
    """Whether it is diffusers' own packed tensor."""
    return type(tensor).__name__ == "GGUFParameter" and not isinstance(tensor, _Marker)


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
            _replace(model, path, AdoptedLinear(_bytes(weight), weight.quant_type, module.bias, kernels, dtype))
        elif is_diffusers_parameter(weight):
            _replace(model, path, QuantEmbedding(_bytes(weight), weight.quant_type).to(dtype))


def _replace(model: nn.Module, path: str, layer: nn.Module) -> None:
    old = model.get_submodule(path)
    copy_hooks(old, layer)
    model.set_submodule(path, layer.train(old.training))


class Quantizer(GGUFQuantizer):
    """Keeps `model.dequantize()` working: diffusers' own would pass over our layers."""

    def _dequantize(self, model: nn.Module) -> nn.Module:
        for path, module in list(model.named_modules()):
            dense: nn.Module
            if isinstance(module, AdoptedLinear):
                dense = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
                dense.bias, dtype = module.bias, module.compute_dtype
            elif isinstance(module, QuantEmbedding):
                dense = nn.Embedding(module.num_embeddings, module.embedding_dim, device="meta")
                dtype = module.dtype_marker.dtype
            else:
                continue
            dense.weight = nn.Parameter(dequantize(module.weight, module.qtype, dtype), False)
            _replace(model, path, dense)
        return model
