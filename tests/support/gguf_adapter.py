"""A seeded LoRA for the tiny Llama: on transformers' model, and as a file from llama.cpp's converter.

To write the file anew:

    PYTHONPATH=examples:tests python -m support.gguf_adapter PATH/TO/convert_lora_to_gguf.py
"""

import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import peft
import torch

from support import llama, tiny

FILE = tiny.DATA / "llama-lora.gguf"


@torch.no_grad()
def oracle(base):
    """Write the base model to `base`, and return it with the adapter."""
    targets = ["q_proj", "k_proj", "v_proj", "down_proj", "embed_tokens", "lm_head"]
    model = peft.get_peft_model(llama.make(base), peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, weight.shape)
            weight.copy_(torch.from_numpy(values.astype(np.float16)))
    return model.eval().requires_grad_(False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model, lora = oracle(Path(folder, "base.gguf")), Path(folder, "lora")
        model.config.architectures = ["LlamaForCausalLM"]
        model.config.save_pretrained(folder)
        model.save_pretrained(lora, save_embedding_layers=False)
        flags = ["--base", folder, "--outtype", "f16", "--outfile", FILE]
        subprocess.run([sys.executable, sys.argv[1], *flags, lora], check=True)
