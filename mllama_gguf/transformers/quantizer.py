"""Tells transformers, and the libraries that build on it, that a model's weights are packed."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from mllama_gguf.loaders.decoder import deinterleaved
from mllama_gguf.packing.dense import dequantize_layers
from mllama_gguf.packing.offload import has_weights_away
from mllama_gguf.packing.save import Origin
from mllama_gguf.quant.layers import QuantLinear
from mllama_gguf.quant.parameter import packed_parameter
from mllama_gguf.transformers.checkpoint import Original
from mllama_gguf.transformers.transforms import InterleavedLinear


class PackedQuantizer(HfQuantizer):
    """It keeps what a saved file must say again."""

    def __init__(self, origin: Origin, original: Original) -> None:
        config: Any = SimpleNamespace(quant_method="gguf")
        super().__init__(config)
        self.origin, self.original = origin, original

    def is_serializable(self) -> bool:
        """transformers' own `save_pretrained` would write the packed bytes as if they were weights."""
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """`model.dequantize()`, after which peft can merge into it, and transformers saves it as any other."""
        if has_weights_away(model):
            raise ValueError("Cannot dequantize a model whose weights are offloaded. Load it with device='cpu'.")
        heads = {path: layer.head_size for path, layer in model.named_modules() if isinstance(layer, InterleavedLinear)}
        dequantize_layers(model, lambda _: model.dtype)
        for path, size in heads.items():
            weight = model.get_submodule(path).weight
            weight.data = deinterleaved(weight.data, size)
        for part in _parts(model):
            del part.save_pretrained
        return model if dtype in (None, model.dtype) else model.to(dtype)


def mark_as_packed(model: Any, quantizer: PackedQuantizer, save_pretrained: Callable[..., None]) -> None:
    model.hf_quantizer, model.is_quantized, model.quantization_method = quantizer, True, "gguf"
    for part in _parts(model):
        part.save_pretrained = partial(_refuse_to_save, type(part).__name__)
    model.save_pretrained = partial(save_pretrained, model)
    if isinstance(head := model.get_output_embeddings(), QuantLinear):
        tied = [layer for layer in (model.get_input_embeddings(), head) if layer.weight is head.weight]
        weight = packed_parameter(head.weight.data, head.qtype)
        for layer in tied:
            layer.weight = weight


def _parts(model: Any) -> list[Any]:
    """A tower or a decoder has a `save_pretrained` of its own."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _refuse_to_save(part: str, *_: object, **__: object) -> NoReturn:
    raise ValueError(f"This {part} is part of a packed model, which can only be saved whole.")
