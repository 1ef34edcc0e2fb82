"""The pipeline's `processor`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.errors import InputError
from mllama_gguf.loaders import Checkpoint
from mllama_gguf.processing.prompter import Images, Prompter, image_list, images_per_prompt
from mllama_gguf.processing.tiling import image_inputs


class ModelInputs(dict[str, Tensor]):
    def to(self, *args: Any, **kwargs: Any) -> "ModelInputs":
        """As `Tensor.to`, except that ids and masks keep their types."""
        device = torch.empty(0, device="cpu").to(*args, **kwargs).device
        moves = any(not isinstance(each, torch.dtype | bool) for each in [*args, *kwargs.values()])

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(*args, **kwargs) if tensor.is_floating_point() else tensor.to(device if moves else None)

        return ModelInputs({name: moved(tensor) for name, tensor in self.items()})


class MllamaProcessor:
    """Makes the model's inputs from text and images."""

    def __init__(self, checkpoint: Checkpoint, max_tiles: int | None = None) -> None:
        self._prompter = Prompter(checkpoint, max_tiles)

    def __call__(
        self, text: str | Sequence[str], images: Images | Sequence[Images] = None, *, return_tensors: str = "pt"
    ) -> ModelInputs:
        """CPU tensors under transformers' names, for `model(**inputs)`.

        Args:
            text: Raw text in which special tokens count, with one `<|image|>` for each image. A BOS is added
                if there is none and the model expects one. A list is a batch, padded on the left.
            images: An image or a list of them. For a batch, a list with such an entry, or None, for each text.
            return_tensors: Only "pt", for code written against transformers.
        """
        if return_tensors != "pt":
            raise InputError(f"return_tensors must be 'pt', got {return_tensors!r}.")
        if isinstance(text, str):
            prompts = [self._prompter.from_raw(text, image_list(images))]  # type: ignore[arg-type]
        elif isinstance(text, list | tuple) and text:
            prompts = list(map(self._prompter.from_raw, text, images_per_prompt(images, len(text))))
        else:
            raise InputError(f"text must be a string or a list of at least one, got {text!r:.200}.")

        length = max(len(prompt.ids) for prompt in prompts)
        padding = [length - len(prompt.ids) for prompt in prompts]
        ids = [
            [self._prompter.tokenizer.pad_id] * pad + prompt.ids for pad, prompt in zip(padding, prompts, strict=True)
        ]
        present = torch.arange(length) >= torch.tensor(padding)[:, None]
        inputs = ModelInputs(input_ids=torch.tensor(ids), attention_mask=present.long())
        if any(prompt.images for prompt in prompts):
            inputs |= image_inputs([prompt.images for prompt in prompts], self._prompter.vision())
            _, images_per_row, tiles = inputs["aspect_ratio_mask"].shape
            inputs["cross_attention_mask"] = torch.stack(
                [
                    prompt.cross_attention_mask(range(-pad, length - pad), images_per_row, tiles)
                    for pad, prompt in zip(padding, prompts, strict=True)
                ]
            )
        return inputs


def prompter_of(processor: MllamaProcessor) -> Prompter:
    return processor._prompter  # noqa: SLF001
