"""Draw with HiDream: its transformer and its Llama both come from GGUF, and the transformer is compiled whole.

    python examples/hidream.py "A red fox in fresh snow" fox.png

It needs the `diffusion` extra. The defaults download about 27 GB, and want a GPU.
"""

import argparse

import torch
from diffusers import GGUFQuantizationConfig, HiDreamImagePipeline, HiDreamImageTransformer2DModel

from mllama_gguf import load_text_encoder, make_compilable

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt")
parser.add_argument("out")
parser.add_argument("--pipeline", default="HiDream-ai/HiDream-I1-Dev", help="has the other components")
parser.add_argument(
    "--transformer", default="https://huggingface.co/city96/HiDream-I1-Dev-gguf/blob/main/hidream-i1-dev-Q4_K_M.gguf"
)
parser.add_argument("--encoder", default="bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M")
parser.add_argument("--steps", type=int, default=28)
args = parser.parse_args()

encoder, tokenizer = load_text_encoder(args.encoder, device="cpu")
dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
transformer = HiDreamImageTransformer2DModel.from_single_file(
    args.transformer,
    config=args.pipeline,
    subfolder="transformer",
    quantization_config=GGUFQuantizationConfig(compute_dtype=dtype),
    dtype=dtype,
)
pipe = HiDreamImagePipeline.from_pretrained(
    args.pipeline,
    transformer=make_compilable(transformer),
    text_encoder_4=encoder.to(dtype),
    tokenizer_4=tokenizer,
    dtype=dtype,
)
if torch.cuda.is_available():
    pipe.to("cuda")

# pipe.transformer.compile_repeated_blocks(fullgraph=True) compiles far sooner.
pipe.transformer = torch.compile(pipe.transformer, fullgraph=True)
generator = torch.Generator().manual_seed(0)
pipe(args.prompt, num_inference_steps=args.steps, guidance_scale=0, generator=generator).images[0].save(args.out)
