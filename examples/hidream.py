"""Draw with HiDream from three GGUF files: its transformer, which is compiled whole, its T5 and its Llama.

    python examples/hidream.py "A red fox in fresh snow" fox.png

It needs the `diffusion` extra. The defaults download about 21 GB, and want a GPU.
"""

import argparse

import torch

from mllama_gguf import load_pipeline

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt")
parser.add_argument("out")
parser.add_argument("--pipeline", default="HiDream-ai/HiDream-I1-Dev", help="has the other components")
parser.add_argument("--transformer", default="city96/HiDream-I1-Dev-gguf:Q4_K_M")
parser.add_argument("--t5", default="city96/t5-v1_1-xxl-encoder-gguf:Q5_K_M")
parser.add_argument("--encoder", default="bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", help="the Llama")
parser.add_argument("--steps", type=int, default=28)
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
encoders = {"text_encoder_3": args.t5, "text_encoder_4": args.encoder}
pipe = load_pipeline(args.transformer, base=args.pipeline, **encoders, device=device, dtype=dtype)

# pipe.transformer.compile_repeated_blocks(fullgraph=True) compiles far sooner.
pipe.transformer = torch.compile(pipe.transformer, fullgraph=True)
generator = torch.Generator().manual_seed(0)
pipe(args.prompt, num_inference_steps=args.steps, guidance_scale=0, generator=generator).images[0].save(args.out)
