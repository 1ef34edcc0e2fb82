"""Describe an image with MLlama, and then draw the description with a diffusion pipeline.

    python examples/describe_then_draw.py ollama:llama3.2-vision segmind/SSD-1B dog.jpg drawn.png

It needs the `diffusion` extra.
"""

import argparse

import torch
from diffusers import DiffusionPipeline

from mllama_gguf import MllamaPipeline

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("describer", help="an MLlama GGUF, in any form that from_single_file takes")
parser.add_argument("painter", help="the folder or Hub repository of a text-to-image pipeline")
parser.add_argument("image")
parser.add_argument("out")
parser.add_argument("--question", default="Describe this image in one sentence.")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

describer = MllamaPipeline.from_single_file(args.describer)
description = describer(args.question, image=args.image, temperature=0, max_new_tokens=70).texts[0]
print(description)

device, dtype = describer.device, describer.dtype
del describer  # Its memory goes to the painter.
painter = DiffusionPipeline.from_pretrained(args.painter, dtype=dtype).to(device)
generator = torch.Generator().manual_seed(0)
painter(description, num_inference_steps=args.steps, generator=generator).images[0].save(args.out)
