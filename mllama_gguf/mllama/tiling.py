"""Fits an image to a grid of tiles, as Meta's reference does."""

import math
from fractions import Fraction

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mllama_gguf.mllama.config import VisionConfig
from mllama_gguf.processing.prompt import TiledImage
from mllama_gguf.processing.upright import UprightImage

# CLIP's statistics.
MEAN = (0.48145466, 0.4578275, 0.40821073)
DEVIATION = (0.26862954, 0.26130258, 0.27577711)


def choose_grid(width: int, height: int, config: VisionConfig, max_tiles: int) -> tuple[int, int]:
    """The smallest (rows, columns) that holds the image, or else the one that shrinks it least."""

    def cost(grid: tuple[int, int]) -> tuple[bool, Fraction, int, int]:
        rows, columns = grid
        scale = min(Fraction(columns, width), Fraction(rows, height)) * config.tile_size
        return scale < 1, abs(scale - 1), rows * columns, columns

    return min((grid for grid in config.grids if math.prod(grid) <= max_tiles), key=cost)


def tile_image(image: Image.Image | UprightImage, config: VisionConfig, max_tiles: int | None = None) -> TiledImage:
    """`max_tiles` only narrows the choice of grid. Each grid keeps the model's aspect id."""
    size, (width, height) = config.tile_size, image.size
    rows, columns = choose_grid(width, height, config, max_tiles or config.max_tiles)

    # An image is enlarged only as far as one tile. The float arithmetic decides the last pixel, as in Meta's.
    box_width, box_height = min(max(width, size), columns * size), min(max(height, size), rows * size)
    if box_width / width < box_height / height:
        fitted = box_width, min(max(math.floor(height * (box_width / width)), 1), box_height)
    else:
        fitted = min(max(math.floor(width * (box_height / height)), 1), box_width), box_height
    canvas = Image.new("RGB", (columns * size, rows * size), "black")
    canvas.paste(image.resize(fitted, Image.Resampling.BILINEAR))

    # In NumPy, so that a thread that prepares images starts no team of torch's threads.
    pixels = np.asarray(canvas).reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3).copy()
    return TiledImage(torch.from_numpy(pixels).flatten(0, 1), config.grids.index((rows, columns)) + 1)


def image_inputs(
    batch: list[list[TiledImage]], config: VisionConfig, device: torch.device | None = None
) -> dict[str, Tensor]:
    """The vision tower's inputs, with one empty tile more than the largest image has, up to the most there are."""
    tiles = min(max(len(image.tiles) for images in batch for image in images) + 1, config.max_tiles)
    shape = len(batch), max(map(len, batch)), tiles
    pixels = torch.zeros(*shape, 3, config.tile_size, config.tile_size, dtype=torch.float32, device=device)
    aspect_ids, real_tiles = (torch.zeros(size, dtype=torch.long, device=device) for size in (shape[:2], shape))
    # CUDA would divide by a plain 255 through its reciprocal, which rounds differently.
    constants = torch.tensor([(255, 255, 255), MEAN, DEVIATION], dtype=torch.float32, device=device)
    white, mean, deviation = constants[:, :, None, None]
    for row, images in enumerate(batch):
        for index, image in enumerate(images):
            own = image.tiles.to(pixels.device)
            pixels[row, index, : len(own)] = own if own.is_floating_point() else (own / white - mean) / deviation
            real_tiles[row, index, : len(image.tiles)] = 1
            aspect_ids[row, index] = image.aspect_id
    return {"pixel_values": pixels, "aspect_ratio_ids": aspect_ids, "aspect_ratio_mask": real_tiles}
