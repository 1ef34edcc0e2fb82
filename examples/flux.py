"""Draw with Flux from two GGUF files: its transformer and its T5.

    python examples/flux.py "A red fox in fresh snow" fox.png

It needs the `diffusion` extra. The defaults download about 11 GB. On a GPU, each model is there only while it runs.
"""

import argparse

import torch

from mllama_gguf import load_pipeline

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt")
parser.add_argument("out")
parser.add_argument("--pipeline", default="black-forest-labs/FLUX.1-schnell", help="has the other components")
parser.add_argument("--transformer", default="city96/FLUX.1-schnell-gguf:Q4_K_S")
parser.add_argument("--t5", default="city96/t5-v1_1-xxl-encoder-gguf:Q5_K_M")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--compile", action="store_true", help="compile the transformer's blocks")
args = parser.parse_args()

dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
pipe = load_pipeline(args.transformer, base=args.pipeline, text_encoder_2=args.t5, dtype=dtype)
if torch.cuda.is_available():
    pipe.enable_model_cpu_offload()
if args.compile:
    pipe.transformer.compile_repeated_blocks(fullgraph=True)

generator = torch.Generator().manual_seed(0)
pipe(args.prompt, num_inference_steps=args.steps, guidance_scale=0, generator=generator).images[0].save(args.out)
