"""Compare `load_text_encoder` with transformers on a real T5, converted by llama.cpp's own converter.

    python benchmarks/t5_agreement.py LLAMA_CPP_SOURCE [--model google/flan-t5-small] [--types f32 f16 q8_0]

The converter needs the `sentencepiece` package. It exits with 1 if any token id differs, or if a float32 file's
hidden states do by more than 1e-4.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, T5EncoderModel

from mllama_gguf import load_text_encoder

TEXTS = [
    "A photo of a cat holding a sign that says 'Hello, world!'",
    "Crème brûlée, naïve façade, Ærøskøbing, and e\N{COMBINING ACUTE ACCENT} in two parts",
    "  two  spaces,   three, and some at each end  ",
    "one line\nanother\r\n\n\tand a tab",
    "東京の夜景, 一只猫, 고양이",
    "a fox 🦊 and a family 👨‍👩‍👧 in the rain",
    "The <extra_id_0> walks in <extra_id_1> park<extra_id_99>.",
    "\N{LATIN SMALL LIGATURE FI}ne \N{FULLWIDTH LATIN CAPITAL LETTER A} ½ x² …\N{NO-BREAK SPACE}™\N{ZERO WIDTH SPACE}!",
    "an end</s> in the middle, <pad> <unk> and [PAD32100]",
    "",
    "a long prompt, 1,234.5 times over; " * 30,
]


def convert(source: Path, model: str, out: Path, kind: str) -> Path:
    command = [sys.executable, str(source / "convert_hf_to_gguf.py"), model, "--outfile", str(out), "--outtype", kind]
    if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"The converter failed:\n{run.stderr[-2000:]}")
    return out


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--types", nargs="+", default=["f32", "q8_0"], help="the converter's --outtype")
    args = parser.parse_args()

    model = snapshot_download(args.model, allow_patterns=["*.json", "*.model", "*.safetensors"])
    their_tokenizer = AutoTokenizer.from_pretrained(model)
    given = their_tokenizer(TEXTS, padding=True, return_tensors="pt")
    want = T5EncoderModel.from_pretrained(model, dtype=torch.float32)(**given).last_hidden_state
    agrees = True
    print(f"{'file':6}{'kernels':9}{'dtype':16}{'same ids':10}{'relative error':16}largest difference")
    for kind in args.types:
        with tempfile.TemporaryDirectory() as folder:
            file = convert(args.source, model, Path(folder, "t5.gguf"), kind)
            for kernels, dtype in (("torch", torch.float32), ("auto", torch.float32), ("torch", torch.float16)):
                encoder, tokenizer = load_text_encoder(file, device="cpu", kernels=kernels, dtype=dtype)
                same = sum(tokenizer(text).input_ids == their_tokenizer(text).input_ids for text in TEXTS)
                difference = encoder(**given).last_hidden_state - want
                error, largest = float(difference.norm() / want.norm()), float(difference.abs().max())
                print(f"{kind:6}{kernels:9}{dtype!s:16}{f'{same}/{len(TEXTS)}':10}{error:<16.1e}{largest:.1e}")
                agrees &= same == len(TEXTS) and (kind != "f32" or dtype != torch.float32 or largest <= 1e-4)
    sys.exit(not agrees)


if __name__ == "__main__":
    main()
