"""Qwen's processors for where torchvision is not installed. transformers' own cannot be made without it."""

from typing import Any

import transformers

from mllama_gguf.packing.remote_code import SavedWithModule


class _NoVideos:
    """A processor has the parts that its `__init__` names."""

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: Any = None) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)  # type: ignore[call-arg]

    def validate_inputs(self, *args: Any, videos: Any = None, **kwargs: Any) -> None:
        if videos is not None:
            raise ImportError("Videos need torchvision. Install it, and load the processor again.")
        super().validate_inputs(*args, **kwargs)  # type: ignore[misc]


class Qwen2_5_VLProcessor(SavedWithModule, _NoVideos, transformers.Qwen2_5_VLProcessor):
    """It has the name of its base, under which transformers saves it."""


class Qwen3VLProcessor(SavedWithModule, _NoVideos, transformers.Qwen3VLProcessor):
    """Likewise."""
