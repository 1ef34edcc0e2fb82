"""Undoes what llama.cpp's converter did to a model's tensors, and fits transformers' modules to packed weights."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.decoder import DecoderSizes, rope_frequencies
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.quant.layers import QuantLinear, use_kernels
from mllama_gguf.transformers.checkpoint import Checkpoint
from mllama_gguf.transformers.vision_configs import deepstack_layers

# The tensors. Nothing here reads one until the model is filled.


def unswap_vision_ffn(checkpoint: Checkpoint) -> None:
    """Older converters called a tower's first matrix `ffn_down` and its second `ffn_up`."""
    if first := checkpoint.tensors.get("v.blk.0.ffn_down.weight"):
        width = checkpoint.vision_keys.size("clip.vision.embedding_length")
        if first.shape[-1] == width != first.shape[0]:
            checkpoint.respell({".ffn_up.": ".ffn_down.", ".ffn_down.": ".ffn_up."})


def subtract_one_from_norms(checkpoint: Checkpoint) -> None:
    """A file holds the whole factor of one of Gemma's norms, and transformers adds 1 itself."""
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("norm.weight") and not name.startswith("v."):
            checkpoint.tensors[name] = tensor.map(lambda factor: factor - 1)


def join_patch_frames(checkpoint: Checkpoint) -> None:
    """Qwen's patches span two frames, and a file has a 2-D convolution for each."""
    if checkpoint.projector:
        frames = _taken(checkpoint, "v.patch_embd.weight", "v.patch_embd.weight.1")
        shape = *frames[0].shape[:2], 2, *frames[0].shape[2:]
        joined = StoredTensor.computed(lambda: torch.stack([frame.floats() for frame in frames], dim=2), shape)
        checkpoint.tensors["v.patch_embd.weight"] = joined


def join_vision_qkv(checkpoint: Checkpoint) -> None:
    """transformers has one matrix for the three. Their rows are copied, still packed if they have one type."""
    for name in [name for name in checkpoint.tensors if is_vision(name) and re.search(r"\.attn_[qkv]\.", name)]:
        if name in checkpoint.tensors:
            *names, joined = (re.sub(r"\.attn_[qkv]\.", f".attn_{part}.", name) for part in (*"qkv", "qkv"))
            checkpoint.tensors[joined] = _stacked(_taken(checkpoint, *names))


def number_deepstack(checkpoint: Checkpoint) -> None:
    """A file numbers each of these mergers by the block that it follows, and transformers from 0."""
    if checkpoint.projector:
        layers = enumerate(deepstack_layers(checkpoint.vision_keys))
        checkpoint.respell({f".deepstack.{index}.": f".deepstack.{layer}." for index, layer in layers})


def _taken(checkpoint: Checkpoint, *names: str) -> list[StoredTensor]:
    """Removes these, which must have one shape."""
    first = checkpoint.tensor(names[0])
    for name in names:
        if (shape := checkpoint.tensor(name).shape) != first.shape:
            raise checkpoint.tensor_error(name, f"has the shape {shape}, and {names[0]} has {first.shape}")
    return [checkpoint.tensors.pop(name) for name in names]


def _stacked(parts: list[StoredTensor]) -> StoredTensor:
    shape = len(parts) * parts[0].shape[0], *parts[0].shape[1:]
    if len({part.qtype for part in parts}) > 1:
        return StoredTensor.computed(lambda: torch.cat([part.floats() for part in parts]), shape)
    return StoredTensor(lambda: torch.cat([part.read() for part in parts]), parts[0].qtype, shape)


# The empty model.


def take_rope_freqs(model: Any, checkpoint: Checkpoint) -> None:
    """Llama 3's scaling is stored only as its result, a divisor for each frequency."""
    decoder, keys = model.get_decoder(), checkpoint.keys
    head_size, base = DecoderSizes.read(keys).head_size, decoder.config.rope_parameters["rope_theta"]
    frequencies = rope_frequencies(keys, checkpoint.tensors, head_size, base)
    decoder.rotary_emb.inv_freq, decoder.rotary_emb.original_inv_freq = frequencies, frequencies.clone()


def plain_embedding(model: Any, _: Checkpoint) -> None:
    """Gemma's own multiplies by a scale in the weight's type, so it could not stay packed."""
    scaled = model.get_input_embeddings()
    plain = nn.Embedding(scaled.num_embeddings, scaled.embedding_dim, device="meta")
    plain.weight = scaled.weight  # It may be tied.
    model.set_input_embeddings(plain)


# The filled model.


def scale_embedding(model: Any) -> None:
    embedding = model.get_input_embeddings()
    embedding.embed_scale = math.sqrt(embedding.embedding_dim)  # peft scales an adapter by it too.
    embedding.register_forward_hook(_scaled)


def _scaled(embedding: Any, ids: object, rows: Tensor) -> Tensor:
    return rows * rows.new_full((), embedding.embed_scale)  # Rounded to the compute type, as in training.


# The order of rows.


def interleaved_qk(checkpoint: Checkpoint, name: str) -> int:
    """A `llama` file pairs the neighbouring rows of a head for the rotation, and transformers pairs its halves."""
    return DecoderSizes.read(checkpoint.keys).head_size if re.fullmatch(r"blk\.\d+\.attn_[qk]\.weight", name) else 0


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
