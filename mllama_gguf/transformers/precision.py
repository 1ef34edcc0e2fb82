"""`precision=` for a model of transformers: which of its layers use int8, and its attention on the CPU kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import GELUActivation, GELUTanh

from mllama_gguf.internals import attention_implementation, only_captures_outputs
from mllama_gguf.packing.attention import OnKernels, use_attention
from mllama_gguf.packing.hooks import is_patched, is_plain, needs_gradients
from mllama_gguf.packing.int8_layers import Branch, encoder_layer, takes
from mllama_gguf.packing.mixin import Mixin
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
            use_attention(module, kernels, precision, in_decoding="Cross" in name)
        elif name in _FUSED_LAYERS and uses_int8(module):
            FusedLayer.mix_into(module)


class FusedLayer(Mixin):
    """A tower's layer. Its parts are called only if something would miss that, and then use int8 each by itself."""

    def forward(self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        first, second = _branches(self)
        if not (attention.takes(hidden_states) and _is_as_loaded(self, first, second)):
            return super().forward(hidden_states, attention_mask, **kwargs)  # type: ignore[misc]

        def run(x: Tensor, mask: Tensor | None) -> Tensor:
            def attend(*qkv: Tensor) -> Tensor:
                return sdpa.attend(*(each.transpose(1, 2) for each in qkv), mask, False, None, True)

            is_tanh = type(self.mlp.activation_fn) is GELUTanh
            return encoder_layer(x, first, attend, self.self_attn.num_heads, second, tanh_gelu=is_tanh)

        if torch.compiler.is_compiling() or (tiles := len(hidden_states)) < 2:
            return run(hidden_states, attention_mask)
        masks = [None] * tiles if attention_mask is None else attention_mask.expand(tiles, -1, -1, -1).split(1)
        return torch.cat(list(map(run, hidden_states.split(1), masks)))  # One tile's work stays in the cache.


def _branches(layer: Any) -> tuple[Branch, Branch]:
    own, (first_norm, second_norm, last) = layer.self_attn, _FUSED_LAYERS[layer.stock.__name__]
    gates = (layer.gate_attn.tanh(), layer.gate_ffn.tanh()) if getattr(layer, "is_gated", False) else (None, None)
    return (
        Branch(getattr(layer, first_norm), [own.q_proj, own.k_proj, own.v_proj], getattr(own, last), gates[0]),
        Branch(getattr(layer, second_norm), [layer.mlp.fc1], layer.mlp.fc2, gates[1]),
    )


def _is_as_loaded(layer: Any, *branches: Branch) -> bool:
    own, mlp = layer.self_attn, layer.mlp
    return (
        isinstance(own, OnKernels)
        and own.attends_natively
        and attention_implementation(layer.self_attn.config) == "sdpa"  # Which gives no weights to capture.
        and only_captures_outputs(layer.self_attn)
        and not ("forward" in vars(own) or is_patched(own.stock) or is_patched(layer.stock))
        and type(mlp.activation_fn) in (GELUActivation, GELUTanh)
        and all(is_plain(part, type(part)) for part in (mlp, mlp.activation_fn))
        and all(is_plain(each.norm, nn.LayerNorm) and takes([*each.first, each.last]) for each in branches)
        and not needs_gradients([layer])
    )
