"""The pipeline's `processor`."""

import itertools
import os
import posixpath
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch

from mllama_gguf.errors import InputError
from mllama_gguf.loaders import SourceLike, in_repository
from mllama_gguf.mllama.checkpoint import Checkpoint, load_checkpoint
from mllama_gguf.mllama.hf_tokenizer import Chats, FixedSettings, HfTokenizer, is_text, padding_of, texts
from mllama_gguf.mllama.model_index import MODEL_FOLDER
from mllama_gguf.mllama.prompter import Images, Prompter, image_list, images_per_prompt
from mllama_gguf.mllama.tiling import image_inputs
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.paths import typed_path
from mllama_gguf.processing.images import ImageLike
from mllama_gguf.processing.padding import ModelInputs, Padding
from mllama_gguf.processing.prompt import Prompt
from mllama_gguf.processing.tokenizer import IMAGE


class MllamaProcessor(FixedSettings):
    """Makes the model's inputs from text and images, under the names of transformers' processor."""

    settings = ("chat_template",)
    image_token = IMAGE

    def __init__(self, checkpoint: Checkpoint, max_tiles: int | None = None) -> None:
        self._prompter = Prompter(checkpoint, max_tiles)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: SourceLike, subfolder: str | None = None, **options: Any
    ) -> Self:
        """Of a saved pipeline, or of its `processor` folder. All that it needs is in the model's file."""
        source, files = pretrained_model_name_or_path, LoadOptions.of_component(**options).files
        if not subfolder and (folder := typed_path(source)).name == "processor" and folder.is_dir():
            source = folder.parent
        inside = posixpath.join(posixpath.dirname(subfolder or ""), MODEL_FOLDER)
        return cls(load_checkpoint(in_repository(source, None, inside), files))

    @property
    def prompter(self) -> Prompter:
        return self._prompter

    @cached_property
    def tokenizer(self) -> HfTokenizer:
        return HfTokenizer(self.prompter)

    @property
    def image_token_id(self) -> int | None:
        return self.prompter.tokenizer.image_id

    @property
    def chat_template(self) -> str | None:
        return self.tokenizer.chat_template

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self.tokenizer.chat_template = template

    def __call__(
        self,
        *text_and_images: Any,
        text: str | Sequence[str] | None = None,
        images: Images | Sequence[Images] = None,
        add_special_tokens: bool | None = None,
        **padding: Any,
    ) -> ModelInputs:
        """CPU tensors under transformers' names, for `model(**inputs)` and `model.generate(**inputs)`.

        Args:
            text_and_images: The next two, in either order.
            text: Raw text in which special tokens count, with one `<|image|>` for each image. A list is a batch.
            images: An image or a list of them. For a batch, a list with such an entry, or None, for each text.
            add_special_tokens: By default the text is given a BOS if it has none. True and False are transformers'.
            padding: `padding`, `padding_side`, `pad_to_multiple_of`, `truncation`, `max_length`, `return_tensors`
                and `return_attention_mask`, as in transformers. By default, a batch is tensors, padded on the left.
        """
        text, images = _text_and_images(text_and_images, text, images)
        chosen = self._padding(padding)
        if text is None and images is not None:
            given = image_list(images)
            nested = images_per_prompt(given, len(given)) if _is_nested(given) else [given]
            tiled = [list(map(self.prompter.tiled, row)) for row in nested]
            if not any(tiled):
                raise InputError("The processor needs text or images.")
            return ModelInputs(image_inputs(tiled, self.prompter.vision()))

        rows = [self._with_bos(self.prompter.tokenizer.encode_raw(row), add_special_tokens) for row in texts(text)]
        if len(rows) == 1 and not _is_nested(image_list(images)):
            images = [images]
        return self._batch(list(map(self.prompter.from_token_ids, rows, images_per_prompt(images, len(rows)))), chosen)

    def apply_chat_template(
        self, conversation: Any, *, tokenize: bool = False, return_dict: bool = False, **options: Any
    ) -> Any:
        """The text of a conversation, or of each of a list of them.

        Args:
            conversation: Messages, as the pipeline takes them.
            tokenize: Return `input_ids` in place of text. Only then does a message that spells a special token stay
                text.
            return_dict: With `tokenize`, return all the model's inputs, with the images that the messages carry.
            options: `add_generation_prompt`, `continue_final_message`, `chat_template`, `tools`, and the keywords for
                padding. The rest are variables of the template.
        """
        chats = Chats.encode(self.prompter, conversation, **options)
        if not tokenize:
            return chats.text(self.prompter.tokenizer)
        chosen, rows = self._padding(chats.padding), list(map(self.prompter.with_bos, chats.rows))
        if not return_dict:
            return chosen.batch(rows, self.tokenizer.pad_token_id).input_ids
        if any(image is None for own in chats.images for image in own):
            raise InputError(
                "An image part carries no image. Give it one, under 'image', 'url' or 'path', or pass tokenize=False "
                "and give the processor that text with the images."
            )
        images: Any = chats.images
        return self._batch(list(map(self.prompter.from_token_ids, rows, images)), chosen)

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        return self.tokenizer.decode(*args, **kwargs)

    def batch_decode(self, *args: Any, **kwargs: Any) -> list[str]:
        return self.tokenizer.batch_decode(*args, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        self.tokenizer.save_pretrained(save_directory)

    def _padding(self, options: Mapping[str, Any]) -> Padding:
        if options.get("return_tensors", "pt") != "pt":
            raise InputError(f"return_tensors must be 'pt', got {options['return_tensors']!r}.")
        by_itself = {"truncation": True} if options.keys().isdisjoint({"padding", "truncation"}) else {}
        return padding_of(self.tokenizer, {"padding": True, "return_tensors": "pt", **by_itself, **options})

    def _with_bos(self, ids: list[int], add_special_tokens: bool | None) -> list[int]:
        """transformers puts a missing one after the leading images, and with `add_special_tokens` one more first."""
        tokenizer = self.prompter.tokenizer
        if add_special_tokens is None or tokenizer.bos_id is None:
            return self.prompter.with_bos(ids)
        if tokenizer.image_id is not None and tokenizer.bos_id not in ids:
            leading = len(list(itertools.takewhile(tokenizer.image_id.__eq__, ids)))
            ids = [*ids[:leading], tokenizer.bos_id, *ids[leading:]]
        return [tokenizer.bos_id, *ids] if add_special_tokens and tokenizer.adds_bos else ids

    def _batch(self, prompts: list[Prompt], padding: Padding) -> ModelInputs:
        if padding.limit and any(span.start >= padding.limit for prompt in prompts for span in prompt.spans):
            raise InputError(f"Truncating to max_length={padding.limit} would cut off an {IMAGE} token.")
        inputs = padding.batch([prompt.ids for prompt in prompts], self.tokenizer.pad_token_id)
        if any(prompt.images for prompt in prompts):
            inputs |= image_inputs([prompt.images for prompt in prompts], self.prompter.vision())
            _, images_per_row, tiles = inputs.aspect_ratio_mask.shape
            length, is_left = inputs.input_ids.shape[1], padding.padding_side == "left"
            starts = [length - len(prompt.ids[: padding.limit]) if is_left else 0 for prompt in prompts]
            inputs["cross_attention_mask"] = torch.stack(
                [
                    prompt.cross_attention_mask(range(-start, length - start), images_per_row, tiles)
                    for start, prompt in zip(starts, prompts, strict=True)
                ]
            )
        return inputs


def _text_and_images(given: tuple[Any, ...], text: Any, images: Any) -> tuple[Any, Any]:
    """transformers takes the images first. A path is a string too, so of two strings the text has the image token."""
    if len(given) + (text is not None) + (images is not None) > 2:
        raise TypeError("The processor takes text and images once each, and the rest as keywords.")
    if len(given) == 2:
        first, second = given
        swapped = is_text(second) and (not is_text(first) or (_has_image(second) and not _has_image(first)))
        return (second, first) if swapped else (first, second)
    if given and text is None and (images is not None or is_text(given[0])):
        return given[0], images
    return text, given[0] if given else images


def _has_image(text: Any) -> bool:
    return any(IMAGE in row for row in texts(text))


def _is_nested(images: list[ImageLike]) -> bool:
    return any(each is None or isinstance(each, list | tuple) for each in images)
