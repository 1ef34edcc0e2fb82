"""A packed Llama as a diffusion pipeline's text encoder. Nothing else in the package needs transformers."""

from typing import TYPE_CHECKING, Any

from mllama_gguf.loaders import SourceLike, load_checkpoint
from mllama_gguf.weights.options import LoadOptions

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast


def load_text_encoder(source: SourceLike, **options: Any) -> "tuple[PreTrainedModel, PreTrainedTokenizerFast]":
    """A `llama` GGUF file as HiDream's `text_encoder_4` and `tokenizer_4`. The weights stay packed.

    `source` and the keywords are those of `MllamaPipeline.from_single_file`, less `max_length`.

    Raises:
        GGUFError: The file is damaged, or is not a Llama with a byte-level BPE tokenizer.
    """
    chosen = LoadOptions.parse(**options)
    try:
        from mllama_gguf.text_encoder.llama import LlamaTextEncoder, encoder_from
        from mllama_gguf.text_encoder.tokenizer import make_tokenizer
    except ImportError as error:
        raise ImportError("load_text_encoder needs transformers: pip install 'mllama-gguf[diffusion]'") from error
    checkpoint = load_checkpoint(source, chosen.files, encoder=True)
    tokenizer = make_tokenizer(checkpoint.metadata)  # Every check comes before the weights are read.
    return encoder_from(LlamaTextEncoder, checkpoint, chosen), tokenizer
