"""transformers' models from GGUF files. Nothing else in the package needs transformers."""

import importlib.util
from typing import TYPE_CHECKING, Any, Literal

from mllama_gguf.loaders import SourceLike, single_file

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast


def load_model(
    source: SourceLike,
    *,
    projector: SourceLike | Literal[False] | None = None,
    config: SourceLike | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """GGUF files as transformers' own model and processor. The weights stay packed on the files' maps.

    MLlama, Qwen2.5-VL, Qwen3-VL, Gemma 3 and SmolVLM give the class that ends in `ForConditionalGeneration`, and a
    processor. Without a projector they give a causal model and a tokenizer, as Llama, Mistral, Qwen and Gemma 2 do.

    Args:
        source: The text file, as for `MllamaPipeline.from_single_file`, or a folder that `save_pretrained` wrote.
        projector: Its mmproj file, which is otherwise looked for beside it. False loads only the text model.
        config: The original model's folder or repository, for the settings that the files do not record.
        options: Those of `load_text_encoder`, such as `dtype`, `device`, `device_map`, `kernels` and `precision`;
            `layout` for MLlama; and transformers' `attn_implementation`, `gguf_file` and `subfolder`.

    Raises:
        GGUFError: A file is damaged, is of an unknown kind, is another model's, or has tensors that do not fit.
        ValueError: A keyword does not apply.
    """
    require_transformers("load_model", extra="transformers")
    from mllama_gguf.transformers.model import load

    return load(source, config=config, projector=projector, **options)


def load_text_encoder(
    source: SourceLike, *, subfolder: str | None = None, **options: Any
) -> "tuple[PreTrainedModel, PreTrainedTokenizerFast | None]":
    """A GGUF file as a diffusion pipeline's text encoder and tokenizer. The weights stay packed.

    The file holds a T5, UMT5, Llama, Mistral, Qwen3, Qwen2.5-VL, Qwen3-VL, Gemma 2 or Gemma 3. `source` and the
    keywords are those of `MllamaPipeline.from_single_file`, less `max_length`. It also takes a folder that
    `save_pretrained` wrote. A Qwen-VL takes images if its `projector` is named or lies beside it. Only a Llama or
    Mistral spreads over devices. `precision` says which weight types multiply long prompts in int8: "auto" those of up
    to 6.6 bits, "int8" all, and "full" none.

    A T5, UMT5, Qwen or CLIP may also have no model keys, and lie in a whole checkpoint, of whose encoders this takes
    the one that is not CLIP. The tokenizer is None if the file has no vocabulary.

    Raises:
        GGUFError: The file is damaged, has another architecture, or has tensors that do not fit its keys.
        ValueError: A keyword does not apply to the file's architecture.
    """
    require_transformers("load_text_encoder", extra="diffusion")
    from mllama_gguf.transformers.encoders import load

    return load(single_file(source, subfolder), options)


def require_transformers(function: str, extra: str) -> None:
    """It is imported only by a call, so that `from mllama_gguf import *` works without it."""
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{function} needs transformers: pip install 'mllama-gguf[{extra}]'")
