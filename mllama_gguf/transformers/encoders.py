"""transformers' text models, as they are with packed weights and no output matrix."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    Gemma2Model,
    Gemma3TextModel,
    Qwen2_5_VLForConditionalGeneration,
    Qwen3ForCausalLM,
    T5EncoderModel,
    UMT5EncoderModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPast

from mllama_gguf.loaders import ModelFile, SourceLike, StoredTensor
from mllama_gguf.mllama.float16 import widened
from mllama_gguf.packing.options import LoadOptions, refuse_options
from mllama_gguf.transformers import configs, names
from mllama_gguf.transformers.encoder import PackedEncoder, checked_encoder, filled, open_encoder
from mllama_gguf.transformers.llama_encoder import LlamaTextEncoder
from mllama_gguf.transformers.tokenizer import make_tokenizer

_T5_BIASES = ".attn_rel_b.weight", ".relative_attention_bias.weight"  # As converted, and as saved.


class T5FeedForward(nn.Module):
    """transformers' own casts its activations to the type of `wo.weight`, which for a packed weight is uint8."""

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.wi_0, self.wi_1, self.wo = theirs.wi_0, theirs.wi_1, theirs.wo
        self.act, self.dropout = theirs.act, theirs.dropout

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(widened(self.act(self.wi_0(x))) * self.wi_1(x))  # `wo` overflows float16.
        return self.wo(x.to(self.wo.weight.dtype) if self.wo.weight.is_floating_point() else x)


class _T5(PackedEncoder):
    file_architectures, names, settings = ("t5encoder", "t5"), names.T5, configs.t5

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == torch.float16 and name.endswith(".wo.weight") else dtype

    def finish(self: Any) -> None:
        # As two modules with one weight, they would be two groups, and offloading to the disk would lose the weight.
        self.encoder.embed_tokens = self.shared
        for block in self.encoder.block:
            block.layer[-1].DenseReluDense = T5FeedForward(block.layer[-1].DenseReluDense)


class T5TextEncoder(_T5, T5EncoderModel):
    """T5 1.1 and Flan-T5, for Flux, Chroma, SD3 and HiDream."""


class UMT5TextEncoder(_T5, UMT5EncoderModel):
    """For Wan."""


class Qwen3TextEncoder(PackedEncoder, Qwen3ForCausalLM):
    """For Z-Image and Flux 2 Klein, which checks for this base class. It returns what its `model` does."""

    file_architectures, names, settings = ("qwen3",), names.QWEN3, configs.qwen3

    def trim(self) -> None:
        del self.lm_head

    def forward(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> BaseModelOutputWithPast:
        return self.model(input_ids, *args, **kwargs)


class Qwen2VLTextEncoder(PackedEncoder, Qwen2_5_VLForConditionalGeneration):
    """For QwenImage, which checks for this base class. It returns what its text model does."""

    file_architectures, names, settings = ("qwen2vl",), names.QWEN2_VL, configs.qwen2_vl

    def trim(self) -> None:
        del self.lm_head, self.model.visual

    def forward(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> BaseModelOutputWithPast:
        if kwargs.get("pixel_values") is not None or kwargs.get("pixel_values_videos") is not None:
            raise ValueError("This encoder has no vision tower, so it takes no images. Load transformers' own.")
        return self.model.language_model(input_ids, *args, **kwargs)


class _Gemma(PackedEncoder):
    names = names.GEMMA

    def trim(self: Any) -> None:
        """Gemma's own multiplies by a scale in the weight's type, so it could not stay packed."""
        self.embed_tokens = nn.Embedding(self.config.vocab_size, self.config.hidden_size)

    def converted(self, name: str, tensor: StoredTensor) -> StoredTensor:
        """A file holds a norm's whole factor, and transformers adds 1 itself."""
        return tensor.map(lambda factor: factor - 1) if name.endswith("norm.weight") else tensor

    def finish(self: Any) -> None:
        self.embed_tokens.embed_scale = self.config.hidden_size**0.5  # peft scales an adapter by it too.
        self.embed_tokens.register_forward_hook(_scaled)
        super().finish()


class Gemma2TextEncoder(_Gemma, Gemma2Model):
    """For Lumina2 and Sana."""

    file_architectures, settings = ("gemma2",), configs.gemma2


class Gemma3TextEncoder(_Gemma, Gemma3TextModel):
    """Gemma 3's text model."""

    file_architectures, settings = ("gemma3",), configs.gemma3


def _scaled(embedding: Any, ids: object, rows: Tensor) -> Tensor:
    return rows * rows.new_full((), embedding.embed_scale)  # Rounded to the compute type, as in training.


def encoder_class(file: ModelFile) -> type[PackedEncoder]:
    if file.metadata.architecture in _T5.file_architectures:
        # The two share an architecture's name. UMT5 has a position bias in every block, and T5 only in the first.
        biases = sum(name.startswith("enc") and name.endswith(_T5_BIASES) for name in file.tensors)
        return UMT5TextEncoder if biases > 1 else T5TextEncoder
    kinds = Qwen3TextEncoder, Qwen2VLTextEncoder, Gemma2TextEncoder, Gemma3TextEncoder
    return next(kind for kind in kinds if file.metadata.architecture in kind.file_architectures)


def load(source: SourceLike, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """`load_text_encoder`. Every check comes before the weights are read."""
    chosen = LoadOptions.parse(**options)
    file = open_encoder(source, chosen.files)
    if file.metadata.architecture == "llama":
        tokenizer = make_tokenizer(file.metadata)
        return LlamaTextEncoder.from_file(file, chosen), tokenizer
    refuse_options(options, f"{file.metadata.architecture!r} text encoder")
    model, tensors, rename = checked_encoder(encoder_class(file), file)
    tokenizer = make_tokenizer(file.metadata, is_umt5=model.config.model_type == "umt5")
    return filled(model, tensors, rename, chosen), tokenizer
