"""Makes prompts from text, conversations and images."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from mllama_gguf.errors import GGUFError, InputError, LimitError, warn_of_loss
from mllama_gguf.mllama.checkpoint import Checkpoint
from mllama_gguf.mllama.config import VisionConfig
from mllama_gguf.mllama.tiling import tile_image
from mllama_gguf.processing.chat import encode_chat
from mllama_gguf.processing.images import ImageLike, open_upright
from mllama_gguf.processing.messages import Message, Turn, read_messages
from mllama_gguf.processing.prompt import Prompt, TiledImage, image_spans
from mllama_gguf.processing.tokenizer import IMAGE, Tokenizer
from mllama_gguf.processing.tools import Tools

Images = ImageLike | Sequence[ImageLike] | None  # Those of one prompt.

MAX_IMAGES = 64  # In one prompt.


def image_list(images: Images) -> list[ImageLike]:
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) else [images]  # type: ignore[list-item]


def images_per_prompt(images: Images | Sequence[Images], prompts: int) -> list[list[ImageLike]]:
    if images is None:
        return [[] for _ in range(prompts)]
    if not isinstance(images, list | tuple):
        return [[images] for _ in range(prompts)]  # type: ignore[list-item]
    if len(images) != prompts:
        raise InputError(
            f"A batch of {prompts} prompts needs one image for all, or a list of {prompts} entries: an image, a list "
            "or None."
        )
    return [image_list(entry) for entry in images]


def check_max_tiles(max_tiles: object) -> None:
    """What can be known without a model."""
    whole = isinstance(max_tiles, Integral) and not isinstance(max_tiles, bool)
    if max_tiles is not None and not (whole and max_tiles >= 1):  # type: ignore[operator]
        raise InputError(f"max_tiles must be a whole number, 1 or more, got {max_tiles!r}.")


class Prompter:
    max_tiles: int | None = None  # In one image. None is the model's own limit.

    def __init__(self, checkpoint: Checkpoint, max_tiles: int | None = None) -> None:
        check_max_tiles(max_tiles)
        self._config, self._why_no_images = VisionConfig.read(checkpoint), checkpoint.why_no_images
        if self._config and max_tiles and max_tiles > self._config.max_tiles:
            raise InputError(f"max_tiles must be from 1 to this model's {self._config.max_tiles}, got {max_tiles}.")
        self.max_tiles = max_tiles
        self.tokenizer = Tokenizer(checkpoint.metadata)
        self.keys = checkpoint.metadata.starting_with("tokenizer.")  # For saving.
        self.template = checkpoint.metadata.get("tokenizer.chat_template", str, "")
        self._trained_length = checkpoint.metadata.get(f"{checkpoint.architecture}.context_length", int, 0)

    def from_raw(self, text: str, images: list[ImageLike]) -> Prompt:
        if not isinstance(text, str):
            raise TypeError(f"A prompt is a string, got {type(text).__name__}.")
        return self.from_ids(self.tokenizer.encode_raw(text), images)

    def from_messages(
        self,
        messages: Sequence[Message],
        images: list[ImageLike],
        system: str | None,
        default_system: str | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        tools: Tools | None = None,
    ) -> Prompt:
        turns, images = read_messages(messages, images, system)
        if default_system and system is None and turns[0].role != "system":
            turns.insert(0, Turn("system", [default_system]))
        if images:
            self.vision()  # Its error is clearer than a template's.
            tools = tools and tools.beside_an_image()
        ids = encode_chat(turns, self.tokenizer, self.template, variables, continue_final_message, tools=tools)
        return self.from_ids(ids, images)

    def from_ids(self, ids: list[int], images: list[ImageLike]) -> Prompt:
        return self.from_token_ids(self.with_bos(ids), images)

    def with_bos(self, ids: list[int]) -> list[int]:
        bos = self.tokenizer.bos_id
        return [bos, *ids] if bos is not None and bos not in ids and (self.tokenizer.adds_bos or not ids) else ids

    def from_token_ids(self, ids: list[int], images: list[ImageLike]) -> Prompt:
        if not ids:
            raise InputError("The prompt is empty, and this model has no BOS to begin from.")
        if 0 < self._trained_length < len(ids):
            warn_of_loss(f"A prompt is longer than the {self._trained_length} tokens that the model was trained on.")
        if images:
            self.vision()
        spans = image_spans(ids, self.tokenizer.image_id)
        if len(spans) != len(images):
            raise InputError(f"The text has {len(spans)} {IMAGE} tokens, but {len(images)} images were given.")
        if len(images) > MAX_IMAGES:
            raise LimitError(f"The prompt has {len(images)} images, and the limit is {MAX_IMAGES}.")
        return Prompt(ids, list(map(self.tiled, images)), spans)

    def tiled(self, image: ImageLike | TiledImage) -> TiledImage:
        """The result may stand for the image in any call, which then does not open it again."""
        config = self.vision()
        if isinstance(image, TiledImage):
            return image
        grids = [
            (rows, columns) for rows, columns in config.grids if rows * columns <= (self.max_tiles or config.max_tiles)
        ]
        with open_upright(
            image, [(columns * config.tile_size, rows * config.tile_size) for rows, columns in grids]
        ) as upright:
            return tile_image(upright, config, self.max_tiles)

    def vision(self) -> VisionConfig:
        if self._config is None:
            raise GGUFError(self._why_no_images)
        return self._config
