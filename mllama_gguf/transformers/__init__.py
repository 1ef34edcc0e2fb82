"""Packed text encoders for diffusion pipelines. Nothing else in the package needs transformers."""

from typing import TYPE_CHECKING, Any

from mllama_gguf.loaders import SourceLike, in_repository
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.packing.options import LoadOptions

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast


def load_text_encoder(source: SourceLike, **options: Any) -> "tuple[PreTrainedModel, PreTrainedTokenizerFast]":
    """A GGUF file as a diffusion pipeline's text encoder and tokenizer. The weights stay packed.

    The file holds a T5, UMT5, Llama, Mistral, Qwen3, Qwen2.5-VL, Gemma 2 or Gemma 3. `source` and the keywords are
    those of `MllamaPipeline.from_single_file`, less `max_length`. It also takes a folder that `save_pretrained` wrote.
    Only a Llama or Mistral spreads over devices.

    Raises:
        GGUFError: The file is damaged, has another architecture, or has tensors that do not fit its keys.
        ValueError: A keyword does not apply to the file's architecture.
    """
    chosen = LoadOptions.parse(**options)
    try:
        from mllama_gguf.diffusion.packed import check_options
        from mllama_gguf.transformers.encoder import filled, fitting_encoder
        from mllama_gguf.transformers.encoders import encoder_class
        from mllama_gguf.transformers.llama_encoder import LlamaTextEncoder, encoder_from
        from mllama_gguf.transformers.tokenizer import make_tokenizer
    except ImportError as error:
        raise ImportError("load_text_encoder needs transformers: pip install 'mllama-gguf[diffusion]'") from error
    checkpoint = load_checkpoint(in_repository(source, None, None), chosen.files, encoder=True)
    # Every check comes before the weights are read.
    if checkpoint.architecture == "llama":
        tokenizer = make_tokenizer(checkpoint.metadata)
        return encoder_from(LlamaTextEncoder, checkpoint, chosen), tokenizer
    check_options(options, f"{checkpoint.architecture!r} text encoder")
    model, tensors = fitting_encoder(encoder_class(checkpoint), checkpoint)
    tokenizer = make_tokenizer(checkpoint.metadata, is_umt5=model.config.model_type == "umt5")
    return filled(model, tensors, chosen), tokenizer
