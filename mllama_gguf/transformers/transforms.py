"""Undoes what llama.cpp's converter did to a model's tensors."""

from typing import Any

from torch import Tensor, nn

from mllama_gguf.loaders.decoder import deinterleaved, rope_frequencies
from mllama_gguf.quant.layers import QuantLinear, use_kernels
from mllama_gguf.transformers.checkpoint import Checkpoint


def take_rope_freqs(model: Any, checkpoint: Checkpoint) -> None:
    """Llama 3's scaling is stored only as its result, a divisor for each frequency, which no configuration holds."""
    decoder = model.get_decoder()
    head_size, base = decoder.config.head_dim, decoder.config.rope_parameters["rope_theta"]
    frequencies = rope_frequencies(checkpoint.text.metadata, checkpoint.tensors, head_size, base)
    decoder.rotary_emb.inv_freq, decoder.rotary_emb.original_inv_freq = frequencies, frequencies.clone()
    checkpoint.tensors.pop("rope_freqs.weight", None)


def unswap_vision_ffn(model: Any, checkpoint: Checkpoint) -> None:
    """Older converters called a tower's first matrix `ffn_down` and its second `ffn_up`."""
    config, tensors = model.config.vision_config, checkpoint.tensors
    first = tensors.get("v.blk.0.ffn_down.weight")
    if first and config.hidden_size == first.shape[-1] != config.intermediate_size:
        old = {name: tensors.pop(name) for name in list(tensors) if name.startswith("v.")}
        for name, tensor in old.items():
            words = (".ffn_up.", ".ffn_down.") if ".ffn_up." in name else (".ffn_down.", ".ffn_up.")
            tensors[name.replace(*words)] = tensor


class InterleavedLinear(QuantLinear):
    """A packed q or k, whose rows stay in the file's order while its result has transformers'.

    So the KV cache, an adapter laid over the layer and whatever else sees the result need not know.
    """

    def __init__(self, layer: QuantLinear, head_size: int) -> None:
        super().__init__(layer.weight.data, layer.qtype, layer.bias, "torch")
        use_kernels(self, layer.kernels)
        self.head_size = head_size
        self.train(layer.training)

    def forward(self, x: Tensor) -> Tensor:
        pairs = super().forward(x).unflatten(-1, (-1, self.head_size // 2, 2))
        return pairs.transpose(-1, -2).flatten(-3)


def deinterleave_qk(model: Any) -> None:
    """A `llama` file pairs the neighbouring rows of a head for the rotation, and transformers pairs its halves."""
    for block in model.get_decoder().layers:
        attention = block.self_attn
        for name in "q_proj", "k_proj":
            if isinstance(layer := getattr(attention, name), QuantLinear):
                setattr(attention, name, InterleavedLinear(layer, attention.head_dim))
            else:  # peft can merge into a dense weight, so its rows must be where transformers has them.
                layer.weight = nn.Parameter(deinterleaved(layer.weight, attention.head_dim), requires_grad=False)
