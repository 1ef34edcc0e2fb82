"""Images of one coloured shape on a light ground."""

import math
import random

from PIL import Image, ImageDraw

# The range of each channel, wide enough for the usual meanings of each name.
COLORS = {
    "red": ((170, 255), (0, 70), (0, 70)),
    "green": ((0, 70), (110, 255), (0, 90)),
    "blue": ((0, 70), (0, 120), (160, 255)),
    "yellow": ((215, 255), (190, 255), (0, 80)),
}
SHAPES = ("circle", "square", "triangle")


def random_size(rng: random.Random, longest: int = 400) -> tuple[int, int]:
    """A width and a height, in a ratio of at most 8 to 1."""
    ratio = 8 ** rng.random() if rng.random() < 0.5 else 2 ** rng.random()
    short = 20 * (longest / ratio / 20) ** rng.random()
    sides = round(short * ratio), round(short)
    return sides if rng.random() < 0.5 else (sides[1], sides[0])


def draw(rng: random.Random, color: str, shape: str, size: tuple[int, int]) -> Image.Image:
    """The shape at a random place, spanning at least a quarter of the shorter side and a 16th of the longer."""
    light = rng.choice([255, rng.randint(205, 255)])
    tint = rng.choice([0, 20])
    ground = tuple(light - rng.randint(0, tint) for _ in range(3))
    fill = tuple(rng.choice([low, high, rng.randint(low, high)]) for low, high in COLORS[color])
    outline = (30, 30, 30) if rng.random() < 0.1 else None

    zoom = 2 if min(size) < 100 and rng.random() < 0.5 else 1  # Smooths the edges of some.
    width, height = size[0] * zoom, size[1] * zoom
    least = max(min(width, height) / 4, max(width, height) / 16, 12 * zoom)
    span = rng.uniform(least, min(width, height) * 0.98)
    stretch = math.exp(rng.uniform(-0.25, 0.25)) if rng.random() < 0.3 else 1
    w, h = span * min(stretch, 1), span / max(stretch, 1)
    x, y = rng.uniform(0, width - w), rng.uniform(0, height - h)

    image = Image.new("RGB", (width, height), ground)
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.ellipse((x, y, x + w, y + h), fill, outline)
    elif shape == "square":
        pen.rectangle((x, y, x + w, y + h), fill, outline)
    else:
        corners = [(0.5 if rng.random() < 0.8 else rng.random(), 0.0), (0.0, 1.0), (1.0, 1.0)]
        for _ in range(rng.choice([0, 0, 0, 0, 1, 2, 3])):
            corners = [(1 - v, u) for u, v in corners]
        pen.polygon([(x + u * w, y + v * h) for u, v in corners], fill, outline)
    return image.reduce(zoom)
