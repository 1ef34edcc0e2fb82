"""transformers' models from GGUF files. Nothing else in the package needs transformers."""

import importlib.util
from typing import TYPE_CHECKING, Any

from mllama_gguf.loaders import SourceLike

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
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("load_text_encoder needs transformers: pip install 'mllama-gguf[diffusion]'")
    from mllama_gguf.transformers.encoders import load  # `from mllama_gguf import *` works without transformers.

    return load(source, options)
