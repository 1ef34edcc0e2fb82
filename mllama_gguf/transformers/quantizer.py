"""Tells transformers that a model's weights are packed."""

from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from mllama_gguf.errors import warn_once


class PackedQuantizer(HfQuantizer):
    """With it, `save_pretrained` writes an adapter, and refuses to write the packed bytes as if they were weights."""

    def __init__(self) -> None:
        config: Any = SimpleNamespace(quant_method="gguf")
        super().__init__(config)

    def is_serializable(self) -> bool:
        # transformers' own error refers to a warning for its reason.
        warn_once("A model from load_model keeps its weights in the GGUF files. save_pretrained saves only an adapter.")
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def mark_as_packed(model: PreTrainedModel) -> None:
    """Its parts too: a tower or a decoder has a `save_pretrained` of its own."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["hf_quantizer"] = PackedQuantizer()
