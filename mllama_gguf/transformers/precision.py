"""`precision=` for a model of transformers: which of its layers use int8, and its attention on the CPU kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import GELUActivation, GELUTanh

from mllama_gguf.internals import attention_implementation
from mllama_gguf.packing import int8_layers
from mllama_gguf.packing.attention import is_plain_attention, use_attention
from mllama_gguf.packing.hooks import InstanceMethod, is_plain, needs_gradients
from mllama_gguf.quant import attention, sdpa
from mllama_gguf.quant.layers import Kernels, Precision, use_precision, uses_int8

# The names of their two norms, and of their attention's last matrix.
_SIGLIP = "layer_norm1", "layer_norm2", "out_proj"
_FUSED_LAYERS = {
    "Idefics3EncoderLayer": _SIGLIP,
    "SiglipEncoderLayer": _SIGLIP,
    "MllamaVisionEncoderLayer": ("input_layernorm", "post_attention_layernorm", "o_proj"),
}


def set_precision(model: Any, kernels: Kernels, precision: Precision) -> None:
    """A vision tower gets int8 from "auto" whatever its types, and the output layer never does."""
    use_precision(model, precision)
    if (head := model.get_output_embeddings()) is not None:
        use_precision(head, "full")
    vision = getattr(model.config, "vision_config", None)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.config is vision and precision == "auto":
            use_precision(part, "int8")
    for module in model.modules():
        name = type(module).__name__
        if name.endswith("Attention") and not name.startswith(("T5", "UMT5")):  # Their heads each have a bias.
            use_attention(module, kernels, precision, least_tokens=1 if "Cross" in name else 2)
        elif name in _FUSED_LAYERS and uses_int8(module):
            module.forward = InstanceMethod(_tower_layer, module)


def _tower_layer(layer: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
    """Its parts are called one by one only if something would miss that. They then use int8 each by itself."""
    *norms, last = _FUSED_LAYERS[type(layer).__name__]
    own, mlp, (first_norm, second_norm) = layer.self_attn, layer.mlp, [getattr(layer, name) for name in norms]
    matrices = [own.q_proj, own.k_proj, own.v_proj, getattr(own, last), mlp.fc1, mlp.fc2]
    if not (
        attention.takes(hidden_states)
        and attention_implementation(own.config) == "sdpa"
        and type(mlp.activation_fn) in (GELUActivation, GELUTanh)
        and is_plain_attention(own)
        and all(is_plain(part, type(part)) for part in (mlp, mlp.activation_fn))
        and all(is_plain(norm, nn.LayerNorm) for norm in (first_norm, second_norm))
        and int8_layers.takes(matrices)
        and not needs_gradients([layer])
    ):
        return type(layer).forward(layer, hidden_states, attention_mask, **kwargs)

    if len(hidden_states) > 1 and not torch.compiler.is_compiling():  # One tile's work stays in the cache.
        masks = (
            [None] * len(hidden_states)
            if attention_mask is None
            else attention_mask.expand(len(hidden_states), -1, -1, -1)[:, None]
        )
        return torch.cat([_tower_layer(layer, x[None], mask) for x, mask in zip(hidden_states, masks, strict=True)])

    def attend(*qkv: Tensor) -> Tensor:
        return sdpa.attend(*(each.transpose(1, 2) for each in qkv), attention_mask, False, None, True)

    gates = (layer.gate_attn.tanh(), layer.gate_ffn.tanh()) if getattr(layer, "is_gated", False) else (None, None)
    first = int8_layers.Branch(first_norm, matrices[:3], matrices[3], gates[0])
    second = int8_layers.Branch(second_norm, [mlp.fc1], mlp.fc2, gates[1])
    is_tanh = type(mlp.activation_fn) is GELUTanh
    return int8_layers.encoder_layer(hidden_states, first, attend, own.num_heads, second, tanh_gelu=is_tanh)
