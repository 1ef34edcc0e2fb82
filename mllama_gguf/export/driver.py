"""How a caller uses the three programs. The samples are recorded from this, and the check runs it."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mllama_gguf.export.programs import Ranges, Tensors, state_names
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.mllama.tiling import image_inputs
from mllama_gguf.processing.prompt import Prompt, TiledImage

Call = Callable[[str, Tensors, Tensors], Tensors]  # A program's name, inputs and state, to its outputs.
Steps = Generator[Tensor, Sequence[int], None]


@dataclass(frozen=True)
class Sizes:
    """What an export is built for."""

    batch_size: int
    max_length: int
    images_per_row: int  # 0 without a vision tower.

    def ranges(self, model: Mllama) -> Ranges:
        ranges = {"length": (2, self.max_length - 1)}
        if self.images_per_row:
            ranges["tiles"] = 2, model.tower.config.max_tiles
        return {size: (least, most) for size, (least, most) in ranges.items() if least < most}

    def check(self, prompts: Sequence[Prompt]) -> None:
        for number, prompt in enumerate(prompts, start=1):
            if len(prompt.ids) >= self.max_length:
                raise ValueError(
                    f"Prompt {number} has {len(prompt.ids)} tokens, which leaves no room for an answer within a "
                    f"max length of {self.max_length}. Shorten it, or export with a larger one."
                )
            if len(prompt.images) > self.images_per_row:
                raise ValueError(
                    f"Prompt {number} has {len(prompt.images)} images, and the export takes {self.images_per_row}."
                )

    def state_shapes(self, model: Mllama) -> dict[str, tuple[int, ...]]:
        text, cross = model.text_config, len(model.text_config.cross_layers)
        slots = dict.fromkeys(state_names("cache", text.layers - cross), self.max_length)
        if self.images_per_row:
            slots |= dict.fromkeys(state_names("image", cross), self.images_per_row * slots_per_image(model))
        return {name: (self.batch_size, text.kv_heads, count, text.head_size) for name, count in slots.items()}


def slots_per_image(model: Mllama) -> int:
    return model.tower.config.max_tiles * model.tower.config.tile_tokens


def drive(call: Call, model: Mllama, sizes: Sizes, prompts: Sequence[Prompt]) -> Steps:
    """Yields the logits `[prompts, vocabulary]` of each step, and is sent the tokens chosen from them.

    The model gives only its sizes. Rows beyond the prompts repeat them, so that no row is empty.
    """
    sources = [row % len(prompts) for row in range(sizes.batch_size)]
    rows = [prompts[source] for source in sources]
    shapes = sizes.state_shapes(model)
    state = {name: torch.zeros(shape) for name, shape in shapes.items() if name.startswith("cache.")}
    lengths = torch.tensor([len(prompt.ids) for prompt in rows])
    width = max(int(lengths.max()), 2)
    prefill = {"input_ids": torch.tensor([row.ids + [0] * (width - len(row.ids)) for row in rows]), "lengths": lengths}
    masks = {}
    if sizes.images_per_row:
        state |= _encoded(call, model, sizes, prompts)
        shape = sizes.images_per_row, model.tower.config.max_tiles
        mask = torch.stack([prompt.cross_attention_mask(range(width + 1), *shape) for prompt in rows])
        prefill["cross_attention_mask"] = mask[:, :-1].contiguous()
        masks["cross_attention_mask"] = mask[:, -1:].contiguous()  # Every token of an answer sees the same.

    logits, positions = call("prefill", prefill, state)["logits"], lengths[:, None].clone()
    while True:
        tokens = torch.tensor((yield logits[: len(prompts)]))[sources, None]
        logits = call("decode", {"input_ids": tokens, "positions": positions} | masks, state)["logits"]
        positions = positions + 1


def placed_images(
    model: Mllama, sizes: Sizes, prompts: Sequence[Prompt]
) -> list[tuple[TiledImage, list[tuple[int, int]]]]:
    """Each image to encode, with the rows that hold its keys and the slots at which they start."""
    places: dict[bytes, tuple[TiledImage, list[tuple[int, int]]]] = {}
    for row in range(sizes.batch_size):
        for index, image in enumerate(prompts[row % len(prompts)].images):
            places.setdefault(image.digest, (image, []))[1].append((row, index * slots_per_image(model)))
    return list(places.values()) or [(_gradient(model.tower.config.tile_size), [])]


def _encoded(call: Call, model: Mllama, sizes: Sizes, prompts: Sequence[Prompt]) -> Tensors:
    shapes, state = sizes.state_shapes(model), {}
    for image, places in placed_images(model, sizes, prompts):
        for name, part in call("encode", image_inputs([[image]], model.tower.config), {}).items():
            if name not in state:
                state[name] = part.new_zeros(shapes[name])
            for row, start in places:
                state[name][row, :, start : start + part.shape[2]] = part[0]
    return state


def _gradient(size: int) -> TiledImage:
    """Something to run `encode` on when no prompt has an image. No text sees it."""
    ramp = torch.linspace(0, 255, size).expand(size, size)
    return TiledImage(torch.stack([ramp, ramp.T, ramp.flip(1)]).byte()[None], aspect_id=1)
