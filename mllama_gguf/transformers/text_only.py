"""Makes a vision-language model that has no projector refuse images. transformers would drop them without a word."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerFast

from mllama_gguf.packing.remote_code import SavedWithModule

_IMAGE_INPUTS = "images", "videos", "pixel_values", "pixel_values_videos"
_IMAGE_PARTS = {"image", "image_url", "video"}


def refuse_images(model: Any, tokenizer: Any, reason: str) -> None:
    model.register_forward_pre_hook(partial(_check_forward, reason), with_kwargs=True)
    model.generate = partial(_generate, reason, model)
    tokenizer.__class__, tokenizer.why_no_images = TextOnlyTokenizer, reason


def _check(reason: str, keywords: Mapping[str, Any]) -> None:
    if any(keywords.get(name) is not None for name in _IMAGE_INPUTS):
        raise ValueError(reason)


def _check_forward(reason: str, model: object, args: object, keywords: Mapping[str, Any]) -> None:
    _check(reason, keywords)


def _generate(reason: str, model: Any, *args: Any, **keywords: Any) -> Any:
    _check(reason, keywords)
    return type(model).generate(model, *args, **keywords)


def _has_image(value: object) -> bool:
    """In a conversation, or in what stands where a text should."""
    if isinstance(value, list | tuple):
        return any(map(_has_image, value))
    if isinstance(value, Mapping):
        return value.get("type") in _IMAGE_PARTS or "image" in value or _has_image(value.get("content"))
    return hasattr(value, "__array_interface__") and not isinstance(value, str)


class TextOnlyTokenizer(SavedWithModule, PreTrainedTokenizerFast):
    """It takes the processor's place, and so gets the processor's calls."""

    why_no_images = "This model was loaded without its projector, so it takes no images."

    def __getattr__(self, name: str) -> Any:
        if name in ("tokenizer", "image_processor"):
            raise AttributeError(f"This is a tokenizer, and no processor with a {name}. {self.why_no_images}")
        return super().__getattr__(name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        _check(self.why_no_images, keywords)
        if _has_image(args):
            raise ValueError(self.why_no_images)
        return super().__call__(*args, **keywords)

    def apply_chat_template(self, conversation: Any, *args: Any, **keywords: Any) -> Any:
        if _has_image(conversation):
            raise ValueError(self.why_no_images)
        return super().apply_chat_template(conversation, *args, **keywords)
