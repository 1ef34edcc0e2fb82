"""Tells transformers, and the libraries that build on it, that a model's weights are packed."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.decoder import deinterleaved
from mllama_gguf.packing.dense import dequantize_layers
from mllama_gguf.packing.lora import differs, is_packed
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
        packed = {path: layer for path, layer in model.named_modules() if is_packed(layer)}
        dequantize_layers(model, lambda _: model.dtype)
        for path, layer in packed.items():
            dense = model.get_submodule(path)
            if isinstance(layer, InterleavedLinear):
                dense.weight.data = deinterleaved(dense.weight.data, layer.head_size)
            elif hasattr(layer, "embed_scale"):
                dense.embed_scale = layer.embed_scale
        for part in _parts(model):
            del part.save_pretrained
        del model.resize_token_embeddings
        return model if dtype in (None, model.dtype) else model.to(dtype)


def mark_as_packed(model: Any, quantizer: PackedQuantizer, save_pretrained: Callable[..., None]) -> None:
    model.hf_quantizer, model.is_quantized, model.quantization_method = quantizer, True, "gguf"
    for part in _parts(model):
        part.save_pretrained = partial(_refuse_to_save, type(part).__name__)
    model.save_pretrained = partial(save_pretrained, model)
    model.resize_token_embeddings = partial(_refuse_to_resize, model)
    model.register_state_dict_post_hook(_leave_out_of_adapter)
    model.register_load_state_dict_pre_hook(_keep_under_adapter)
    if isinstance(head := model.get_output_embeddings(), QuantLinear):
        tied = [layer for layer in (model.get_input_embeddings(), head) if layer.weight is head.weight]
        weight = packed_parameter(head.weight.data, head.qtype)
        for layer in tied:
            layer.weight = weight


def _adapted_embeddings(model: Any) -> dict[str, Any]:
    """The packed input and output layers that have an adapter, by their weights' names."""
    bases = [
        getattr(each, "base_layer", None) for each in (model.get_input_embeddings(), model.get_output_embeddings())
    ]
    return {f"{path}.weight": layer for path, layer in model.named_modules() if is_packed(layer) and layer in bases}


def _leave_out_of_adapter(model: Any, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """peft saves those layers' weights beside an adapter on either, and their bytes would ruin any other model."""
    for name in _adapted_embeddings(model):
        del state[prefix + name]


def _keep_under_adapter(model: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """An adapter of the dense model brings such a copy too, which a packed layer cannot take."""
    for name, layer in _adapted_embeddings(model).items():
        copy = state.get(prefix + name, layer.weight)
        if copy.is_floating_point() and differs(StoredTensor.computed(copy.cpu().float, tuple(copy.shape)), layer):
            raise ValueError(f"The adapter also changes {name}, which is packed. Call model.dequantize() first.")
        state[prefix + name] = layer.weight


def _parts(model: Any) -> list[Any]:
    """A tower or a decoder has a `save_pretrained` of its own."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _refuse_to_save(part: str, *_: object, **__: object) -> NoReturn:
    raise ValueError(f"This {part} is part of a packed model, which can only be saved whole.")


def _refuse_to_resize(model: Any, new_num_tokens: int | None = None, *args: Any, **options: Any) -> Any:
    if new_num_tokens is not None or any(args) or options.get("pad_to_multiple_of"):
        raise ValueError("Cannot resize an embedding that is packed. Call model.dequantize() first.")
    return model.get_input_embeddings()
