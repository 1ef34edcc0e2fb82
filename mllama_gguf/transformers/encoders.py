"""transformers' text models, as they are with packed weights and no output matrix."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    CLIPTextModel,
    CLIPTextModelWithProjection,
    Gemma2Model,
    Gemma3TextModel,
    Qwen2_5_VLForConditionalGeneration,
    Qwen3ForCausalLM,
    Qwen3VLForConditionalGeneration,
    T5EncoderModel,
    UMT5EncoderModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPast

from mllama_gguf.loaders import ModelFile, SourceLike, one_snapshot
from mllama_gguf.packing.float16 import widened
from mllama_gguf.packing.options import LoadOptions, refuse_options
from mllama_gguf.transformers import keyless
from mllama_gguf.transformers.architectures import ARCHITECTURES, CLIP, T5
from mllama_gguf.transformers.checkpoint import Checkpoint
from mllama_gguf.transformers.encoder import PackedEncoder, as_encoder, checked_encoder, filled, open_encoder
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
    file_architectures, family = ("t5encoder", "t5"), {None: T5}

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


class CLIPTextEncoder(PackedEncoder, CLIPTextModel):
    """For Flux, and SDXL's first."""

    file_architectures, family = (keyless.CLIP,), {None: CLIP}


class ProjectedCLIPTextEncoder(PackedEncoder, CLIPTextModelWithProjection):
    """For SD3 and HiDream, and SDXL's second."""

    file_architectures, family = (keyless.CLIP,), {None: CLIP}


class Qwen3TextEncoder(PackedEncoder, Qwen3ForCausalLM):
    """For Z-Image and Flux 2 Klein, which checks for this base class. It returns what its `model` does."""

    file_architectures, family = ("qwen3",), ARCHITECTURES["qwen3"]

    def trim(self, checkpoint: Checkpoint) -> None:
        del self.lm_head

    def forward(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> BaseModelOutputWithPast:
        return self.model(input_ids, *args, **kwargs)


class _QwenVL(PackedEncoder):
    """It returns what its `model` does."""

    why_no_images = ""

    def trim(self: Any, checkpoint: Checkpoint) -> None:
        del self.lm_head
        if not checkpoint.projector:
            del self.model.visual
            self.why_no_images = checkpoint.why_no_images or f"{checkpoint.keys.path} has no projector (mmproj)."

    @property
    def language_model(self: Any) -> nn.Module:
        """Ideogram's pipelines take the class without an output matrix, which has this."""
        return self.model.language_model

    def forward(self: Any, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> BaseModelOutputWithPast:
        if kwargs.get("pixel_values") is None and kwargs.get("pixel_values_videos") is None:
            return self.language_model(input_ids, *args, **kwargs)
        if self.why_no_images:
            raise ValueError(f"This encoder has no vision tower. {self.why_no_images}")
        return self.model(input_ids, *args, **kwargs)


class Qwen2VLTextEncoder(_QwenVL, Qwen2_5_VLForConditionalGeneration):
    """For QwenImage and its editing, which check for this base class."""

    file_architectures, family = ("qwen2vl",), ARCHITECTURES["qwen2vl"]


class Qwen3VLTextEncoder(_QwenVL, Qwen3VLForConditionalGeneration):
    """For Qwen-Image 2.1, Krea 2, JoyImage and others."""

    file_architectures, family = ("qwen3vl",), ARCHITECTURES["qwen3vl"]


class Gemma2TextEncoder(PackedEncoder, Gemma2Model):
    """For Lumina2 and Sana."""

    file_architectures, family = ("gemma2",), ARCHITECTURES["gemma2"]


class Gemma3TextEncoder(PackedEncoder, Gemma3TextModel):
    """Gemma 3's text model."""

    file_architectures, family = ("gemma3",), {None: ARCHITECTURES["gemma3"][None]}


def encoder_class(file: ModelFile) -> type[PackedEncoder]:
    if file.metadata.architecture in _T5.file_architectures:
        # The two share an architecture's name. UMT5 has a position bias in every block, and T5 only in the first.
        biases = sum(name.startswith("enc") and name.endswith(_T5_BIASES) for name in file.tensors)
        return UMT5TextEncoder if biases > 1 else T5TextEncoder
    if file.metadata.architecture == keyless.CLIP:
        return ProjectedCLIPTextEncoder if "text_projection.weight" in file.tensors else CLIPTextEncoder
    kinds = Qwen3TextEncoder, Qwen2VLTextEncoder, Qwen3VLTextEncoder, Gemma2TextEncoder, Gemma3TextEncoder
    return next(kind for kind in kinds if file.metadata.architecture in kind.file_architectures)


@one_snapshot()
def load(source: SourceLike, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """`load_text_encoder`."""
    chosen = LoadOptions.of_component(**options)
    file = open_encoder(source, chosen.files)
    if (architecture := file.metadata.architecture) != "llama":
        refuse_options(options, f"{architecture!r} text encoder", takes_projector=len(encoder_class(file).family) > 1)
    return load_part(file, chosen)


def load_part(file: ModelFile, options: LoadOptions) -> tuple[Any, Any]:
    """The encoder in a file or in one of `parts_of` it, and its tokenizer if there is a vocabulary.

    Every check comes before the weights are read.
    """
    keys = (file := as_encoder(file)).metadata
    if keys.architecture == "llama":
        tokenizer = make_tokenizer(keys)
        return LlamaTextEncoder.from_file(file, options), tokenizer
    model, checkpoint = checked_encoder(encoder_class(file), file)
    if "tokenizer.ggml.tokens" not in keys.values:
        return filled(model, checkpoint, options), None
    tokenizer = make_tokenizer(keys, is_umt5=model.config.model_type == "umt5")
    return filled(model, checkpoint, options), tokenizer
