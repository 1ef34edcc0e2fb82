"""Compile the whole model. The first answer waits for the compiler, and the later ones do not."""

from pathlib import Path

import torch
from PIL import Image

from mllama_gguf import MllamaPipeline

pipe = MllamaPipeline.from_single_file("demo")
pipe.model = torch.compile(pipe.model, fullgraph=True)

image = Image.open(Path(__file__).with_name("red-circle.png"))
for size in (320, 240), (56, 42), (80, 54):
    result = pipe("What is in this image?", image=image.resize(size), temperature=0)
    print(f"{result.texts[0]} First token in {result.stats.seconds_to_first_token:.2f} s.")
