"""Qwen's processors for where torchvision is not installed. transformers' own cannot be made without it."""

from typing import Any

import transformers


class _NoVideos:
    """A processor has the parts that its `__init__` names."""

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: Any = None) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)  # type: ignore[call-arg]

    def validate_inputs(self, *args: Any, videos: Any = None, **kwargs: Any) -> None:
        if videos is not None:
            raise ImportError("Videos need torchvision. Install it, and load the processor again.")
        super().validate_inputs(*args, **kwargs)  # type: ignore[misc]


# Each has the name of its base, under which it is saved.


class Qwen2_5_VLProcessor(_NoVideos, transformers.Qwen2_5_VLProcessor):
    __module__ = "mllama_gguf"  # A saved pipeline records it: see `saved_names.py`.


class Qwen3VLProcessor(_NoVideos, transformers.Qwen3VLProcessor):
    __module__ = "mllama_gguf"
