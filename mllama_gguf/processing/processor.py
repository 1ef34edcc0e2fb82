"""The pipeline's `processor`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.errors import GGUFError, InputError, LimitError, warn_once
from mllama_gguf.loaders import Checkpoint
from mllama_gguf.model import VisionConfig
from mllama_gguf.processing.chat import encode_chat
from mllama_gguf.processing.images import ImageLike, shown
from mllama_gguf.processing.messages import Message, Turn, read_messages
from mllama_gguf.processing.prompt import Prompt, image_spans
from mllama_gguf.processing.tiling import TiledImage, image_inputs, tile_image
from mllama_gguf.processing.tokenizer import IMAGE, Tokenizer

Images = ImageLike | Sequence[ImageLike] | None  # Those of one prompt.

MAX_IMAGES = 64  # In one prompt.


def image_list(images: Images) -> list[ImageLike]:
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) else [images]  # type: ignore[list-item]


def images_per_prompt(images: Images | Sequence[Images], prompts: int) -> list[list[ImageLike]]:
    if images is None:
        return [[] for _ in range(prompts)]
    if not isinstance(images, list | tuple) or len(images) != prompts:
        raise InputError(f"A batch of {prompts} prompts needs a list of {prompts} entries: an image, a list or None.")
    return [image_list(entry) for entry in images]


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

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = Tokenizer(checkpoint.metadata)
        self._keys = checkpoint.metadata.starting_with("tokenizer.")  # For saving.
        self._template = checkpoint.metadata.get("tokenizer.chat_template", str, "")
        self._config, self._why_blind = VisionConfig.read(checkpoint), checkpoint.why_blind
        self._trained_length = checkpoint.metadata.get(f"{checkpoint.architecture}.context_length", int, 0)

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
            prompts = [self._from_raw(text, image_list(images))]  # type: ignore[arg-type]
        elif isinstance(text, list | tuple) and text:
            prompts = list(map(self._from_raw, text, images_per_prompt(images, len(text))))
        else:
            raise InputError(f"text must be a string or a list of at least one, got {text!r:.200}.")

        length = max(len(prompt.ids) for prompt in prompts)
        padding = [length - len(prompt.ids) for prompt in prompts]
        ids = [[self._tokenizer.pad_id] * pad + prompt.ids for pad, prompt in zip(padding, prompts, strict=True)]
        present = torch.arange(length) >= torch.tensor(padding)[:, None]
        inputs = ModelInputs(input_ids=torch.tensor(ids), attention_mask=present.long())
        if any(prompt.images for prompt in prompts):
            inputs |= image_inputs([prompt.images for prompt in prompts], self._vision())
            real_tiles = inputs["aspect_ratio_mask"]
            visible = real_tiles.new_zeros(len(prompts), length, *real_tiles.shape[1:])
            for row, (pad, prompt) in enumerate(zip(padding, prompts, strict=True)):
                for index, span in enumerate(prompt.spans):
                    visible[row, pad:][span.start : span.stop, index] = real_tiles[row, index]
            inputs["cross_attention_mask"] = visible
        return inputs

    def _from_raw(self, text: str, images: list[ImageLike]) -> Prompt:
        if not isinstance(text, str):
            raise TypeError(f"A prompt is a string, got {type(text).__name__}.")
        return self._prompt(self._tokenizer.encode_raw(text), images)

    def _from_messages(
        self,
        messages: Sequence[Message],
        images: list[ImageLike],
        system: str | None,
        default_system: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        turns, images = read_messages(messages, images, system)
        if default_system and system is None and turns[0].role != "system":
            turns.insert(0, Turn("system", [default_system]))
        if images:
            self._vision()  # Its error is clearer than a template's.
        return self._prompt(encode_chat(turns, self._tokenizer, self._template, variables), images)

    def _prompt(self, ids: list[int], images: list[ImageLike]) -> Prompt:
        bos = self._tokenizer.bos_id
        if bos is not None and bos not in ids and (self._tokenizer.adds_bos or not ids):
            ids = [bos, *ids]
        if not ids:
            raise InputError("The prompt is empty, and this model has no BOS to begin from.")
        if 0 < self._trained_length < len(ids):
            warn_once(f"A prompt is longer than the {self._trained_length} tokens that the model was trained on.")
        if images:
            self._vision()
        spans = image_spans(ids, self._tokenizer.image_id)
        if len(spans) != len(images):
            raise InputError(f"The text has {len(spans)} {IMAGE} tokens, but {len(images)} images were given.")
        if len(images) > MAX_IMAGES:
            raise LimitError(f"The prompt has {len(images)} images, and the limit is {MAX_IMAGES}.")
        return Prompt(ids, list(map(self._tiled, images)), spans)

    def _tiled(self, image: ImageLike | TiledImage) -> TiledImage:
        """The result may stand for the image in any call, which then does not open it again."""
        config = self._vision()
        if isinstance(image, TiledImage):
            return image
        with shown(image) as upright:
            return tile_image(upright, config)

    def _vision(self) -> VisionConfig:
        if self._config is None:
            raise GGUFError(self._why_blind)
        return self._config
