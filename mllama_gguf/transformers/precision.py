"""`precision=` for a model of transformers: which of its layers use int8, and its attention on the CPU kernels."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from mllama_gguf.quant.layers import Kernels, Precision, use_native, use_precision, uses_int8
from mllama_gguf.quant.sdpa import NativeAttention

ATTENTION = "sdpa_mllama_gguf"  # transformers takes a name that has "sdpa" in it for a variant of its own.


def set_precision(model: Any, kernels: Kernels, precision: Precision) -> None:
    """A vision tower gets int8 from "auto" whatever its types, and the output layer never does."""
    use_precision(model, precision)
    if (head := model.get_output_embeddings()) is not None:
        use_precision(head, "full")
    vision = getattr(model.config, "vision_config", None)
    tower = next(
        (part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config is vision), None
    )
    if tower is None or precision == "full" or not use_native(kernels):
        return
    use_precision(tower, "int8")
    for module in tower.modules():
        vars(module)["attends_in_int8"] = uses_int8(module)
    # The kernels gain little on causal attention, so a decoder gets them only if it attends to the image's keys.
    parts = ["vision_config", *["text_config"] * hasattr(model.config.text_config, "cross_attention_layers")]
    model.set_attn_implementation(dict.fromkeys(parts, ATTENTION))


def _attend(module: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not query.is_cpu:
        return _SDPA(module, query, *args, **kwargs)
    with NativeAttention(getattr(module, "attends_in_int8", False)):
        return _SDPA(module, query, *args, **kwargs)


_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
