"""Runs converted files in the real Ollama, and compares the first token about each of three images.

    PYTHONPATH=examples python benchmarks/in_ollama.py PATH/TO/ollama   # 0.20.7

The model is narrow and random, with the tile size and the image token's id that Ollama needs. The image fills a
2 x 2 grid exactly, so Ollama's faults with empty tiles and aspect ids play no part. Its own conversion of the same
checkpoint shows what the fault in the norms costs. It exits with 1 if one of our files gives other tokens.
"""

import argparse
import base64
import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from checkpoints import TEXT_11B, write_mllama
from mllama_gguf import MllamaPipeline, convert_checkpoint
from rivals import ollama
from toy.ollama import convert

TEXT = TEXT_11B | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "cross_attention_layers": [1, 4]}
VISION = {"hidden_size": 64, "intermediate_size": 256, "attention_heads": 4, "num_hidden_layers": 4}
VISION |= {"num_global_layers": 2, "intermediate_layers_indices": [1, 3], "vision_output_dim": 192}
SIZE = 1120, 1120
PROMPTS = "what is in this image", "what is in this image?", "describe it"


def our_scores(pipe: MllamaPipeline, prompt: str, image: Image.Image) -> torch.Tensor:
    inputs = pipe.processor(text=f"<|image|>{prompt}", images=image)
    inputs["cross_attention_mask"].fill_(1)  # Unlike Meta's code, Ollama lets the BOS see the image after it.
    return pipe.model(**inputs).logits[0, -1].log_softmax(-1)


def their_scores(server: ollama.Ollama, prompt: str, image: Image.Image) -> dict[bytes, float]:
    image.save(png := io.BytesIO(), "PNG")
    body = {"model": ollama.NAME, "prompt": f"[img-0]{prompt}", "images": [base64.b64encode(png.getvalue()).decode()]}
    body |= {"raw": True, "stream": False, "logprobs": True, "top_logprobs": 20}
    body["keep_alive"] = 0  # Or the next request reuses a BOS that saw this image.
    (step,) = server.request("generate", body | {"options": {"temperature": 0, "num_predict": 1, "num_ctx": 2048}})[
        "logprobs"
    ]
    return {bytes(top["bytes"]): top["logprob"] for top in step["top_logprobs"]}


@torch.no_grad()
def compare(label: str, program: Path, model: Path) -> bool:
    pipe, same, misses = MllamaPipeline.from_single_file(model, device="cpu", kernels="torch"), 0, []
    ids = {pipe.processor._prompter.tokenizer.token_bytes(token): token for token in range(128000)}
    with tempfile.TemporaryDirectory() as home, ollama.serve(program, model, Path(home), 2) as server:
        for seed, prompt in enumerate(PROMPTS):
            image = Image.fromarray(np.random.RandomState(seed).randint(0, 256, (4, 4, 3), np.uint8)).resize(SIZE)
            ours, theirs = our_scores(pipe, prompt, image), their_scores(server, prompt, image)
            same += int(ours.argmax()) == ids[max(theirs, key=theirs.get)]
            misses += [abs(ours[ids[token]] - score) for token, score in theirs.items() if token in ids]
    print(f"{label}: {same} of {len(PROMPTS)} tokens equal, {np.mean(misses):.4f} nats apart", flush=True)
    return same == len(PROMPTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ollama", type=Path)
    program = parser.parse_args().ollama
    with tempfile.TemporaryDirectory() as name:
        checkpoint, theirs = write_mllama(Path(name, "checkpoint"), TEXT, VISION), Path(name, "theirs.gguf")
        convert(str(program), checkpoint, theirs)
        compare("Ollama's own F16", program, theirs)
        cases = {
            "That file, through convert": (theirs, {}),
            "F16": (checkpoint, {"type": "F16"}),
            "BF16, tower too": (checkpoint, {"type": "BF16", "vision_type": "BF16"}),
            "Q4_K_M, Q8_0 tower": (checkpoint, {"type": "Q4_K_M", "vision_type": "Q8_0"}),
        }
        agreed = [
            compare(label, program, convert_checkpoint(source, Path(name, "ours.gguf"), overwrite=True, **options))
            for label, (source, options) in cases.items()
        ]
    return int(not all(agreed))


if __name__ == "__main__":
    raise SystemExit(main())
