"""Count the demo model's right answers on images that it was not trained on.

PYTHONPATH=examples python benchmarks/demo_accuracy.py
"""

import random

from mllama_gguf import MllamaPipeline
from toy.shapes import COLORS, SHAPES, draw, random_size

ROUNDS = 100


def main() -> None:
    pipe, rng = MllamaPipeline.from_single_file("demo"), random.Random(1)  # Training uses the seed 0.
    pipe.set_progress_bar_config(disable=True)
    kinds = [(color, shape) for color in COLORS for shape in SHAPES]
    right = 0
    for _ in range(ROUNDS):
        images = [draw(rng, *kind, random_size(rng, longest=4000)) for kind in kinds]
        texts = pipe(["What is in this image?"] * len(kinds), images, temperature=0).texts
        right += sum(text == f"A {color} {shape}." for text, (color, shape) in zip(texts, kinds, strict=True))
    print(f"{right} right of {ROUNDS * len(kinds)}")


if __name__ == "__main__":
    main()
