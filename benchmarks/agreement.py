"""Compare tokens, text and perplexity with llama.cpp's, on real weights: SmolLM2-135M-Instruct.

    python benchmarks/agreement.py LLAMA_CPP_SOURCE LLAMA_CPP_BIN

llama.cpp's converter (which needs the `sentencepiece` package) and `llama-quantize` make the files, and both
programs read the same ones. It exits with 1 if tokens differ, or a perplexity by 1% (0.1% without rounding).
"""

import argparse
import math
import pydoc_data.topics
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download

from mllama_gguf import MllamaPipeline
from mllama_gguf.loaders.files import open_gguf
from mllama_gguf.loaders.sources import Source
from mllama_gguf.processing.pre_tokenizers import SPLITTINGS
from mllama_gguf.processing.tokenizer import Tokenizer

MODEL, TYPES = "HuggingFaceTB/SmolLM2-135M-Instruct", ("F16", "Q8_0", "Q4_K_M", "IQ4_XS", "Q2_K")
WINDOW, WINDOWS, NEW_TOKENS = 512, 16, 48
PROSE = "".join(text for _, text in sorted(pydoc_data.topics.topics.items()))[:60000]
PROMPTS = (
    "What is the capital of France?",
    "Explain photosynthesis to a child.",
    "Write a Python function that reverses a string.",
    "List three uses of copper.",
    "Translate 'good morning, friend' into Spanish.",
    "Why is the sky blue?",
    "What is 12 + 30? Show your steps.",
    "Write a haiku about winter.",
)
SEPARATOR = "\n__ggml_vocab_test__\n"


def run(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


def their_tokens(programs: Path, model: Path, text_file: Path) -> list[int]:
    flags = "--ids", "--no-bos", "--no-escape", "--no-parse-special", "--log-disable"
    return [*map(int, re.findall(r"\d+", run(programs / "llama-tokenize", "-m", model, "-f", text_file, *flags)))]


def compare_vocabularies(source: Path) -> bool:
    """On the cases of llama.cpp's own tests, whose ids come from each model's original tokenizer."""
    agree = True
    for cases in sorted(source.glob("models/ggml-vocab-*.gguf.inp")):
        keys = open_gguf(Source(cases.with_suffix("")), disable_mmap=False).metadata
        if keys.values["tokenizer.ggml.model"] == "gpt2" and keys.values.get("tokenizer.ggml.pre") in SPLITTINGS:
            ours = map(Tokenizer(keys).encode, cases.read_bytes().decode().split(SEPARATOR)[:-1])
            theirs = ([*map(int, line.split())] for line in cases.with_suffix(".out").read_text().splitlines())
            equal = [a == b for a, b in zip(ours, theirs, strict=True)]
            print(f"vocabulary {keys.values['tokenizer.ggml.pre']}: {sum(equal)} of {len(equal)} cases equal")
            agree &= all(equal)
    return agree


def compare_splittings(source: Path, programs: Path, folder: Path) -> bool:
    """Every name of a pre-tokenizer, over one large vocabulary."""
    vocabulary = source / "models" / "ggml-vocab-llama-bpe.gguf"
    keys = open_gguf(Source(vocabulary), disable_mmap=False).metadata
    # Without Llama 3's special tokens, which would overrule some of the names.
    tokens = [token.replace("<|start_header_id|>", "<|other|>") for token in keys.values["tokenizer.ggml.tokens"]]
    text = (
        Path(f"{vocabulary}.inp").read_bytes().decode() + PROSE[:8000] + "camelCase HTMLParser I'LL a/b//\n/c 1234567"
    )
    (text_file := folder / "cases.txt").write_bytes(text.encode())
    different = []
    for name in SPLITTINGS:
        values = keys.values | {"tokenizer.ggml.pre": name, "tokenizer.ggml.tokens": tokens}
        writer = gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")
        for key, value in values.items():
            if key != "general.architecture":
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        with warnings.catch_warnings(action="ignore"):
            if Tokenizer(replace(keys, values=values)).encode(text) != their_tokens(programs, path, text_file):
                different.append(name)
    print(f"pre-tokenizers: {len(SPLITTINGS) - len(different)} of {len(SPLITTINGS)} equal", *different)
    return not different


@torch.no_grad()
def perplexity(pipe: MllamaPipeline) -> float:
    """As `llama-perplexity` has it: over the second half of each window."""
    windows = pipe.processor(text=PROSE)["input_ids"][0, : WINDOW * WINDOWS].view(WINDOWS, WINDOW)
    losses = [
        F.cross_entropy(pipe.model(input_ids=ids[None]).logits[0, WINDOW // 2 : -1], ids[WINDOW // 2 + 1 :])
        for ids in windows
    ]
    return math.exp(torch.stack(losses).mean())


def their_perplexity(programs: Path, model: Path, text_file: Path) -> float:
    flags = "-c", WINDOW, "--chunks", WINDOWS, "--no-escape", "-t", torch.get_num_threads()
    return float(
        re.findall(r"\[\d+\]([\d.]+)", run(programs / "llama-perplexity", "-m", model, "-f", text_file, *flags))[-1]
    )


def their_answer(programs: Path, model: Path, prompt: str) -> str:
    """Through llama.cpp's own rendering of the file's template."""
    flags = "--jinja", "--single-turn", "--temp", 0, "-n", NEW_TOKENS, "--no-display-prompt", "-c", 512
    text = run(programs / "llama-completion", "-m", model, "-p", prompt, *flags, "-t", torch.get_num_threads())
    return text.strip().removesuffix("[end of text]").strip()


def chat_ids(pipe: MllamaPipeline, prompt: str) -> list[int]:
    return pipe.processor._prompter.from_messages([{"role": "user", "content": prompt}], [], None).ids


@torch.no_grad()
def is_our_greedy_answer(pipe: MllamaPipeline, prompt: str, theirs: str) -> bool:
    ids, answer = chat_ids(pipe, prompt), pipe.processor._prompter.tokenizer.encode(theirs)
    logits = pipe.model(input_ids=torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1]
    return bool(answer) and logits.argmax(-1).tolist() == answer


def compare_model(model: Path, programs: Path, text_file: Path) -> bool:
    pipe = MllamaPipeline.from_single_file(model, device="cpu", kernels="torch")
    same_tokens = pipe.processor(text=PROSE)["input_ids"][0].tolist() == their_tokens(programs, model, text_file)
    ours, theirs = perplexity(pipe), their_perplexity(programs, model, text_file)

    # llama.cpp rounds activations for quantized weights, but not for floats.
    run(programs / "llama-quantize", "--allow-requantize", model, expanded := model.with_name("F32.gguf"), "F32")
    exact = their_perplexity(programs, expanded, text_file)
    equal = sum(is_our_greedy_answer(pipe, prompt, their_answer(programs, expanded, prompt)) for prompt in PROMPTS)
    print(
        f"{model.stem}: perplexity {ours:.4f}. llama.cpp: {theirs:.4f}, and without rounding {exact:.4f}, "
        f"with {equal} of {len(PROMPTS)} answers equal."
    )
    return same_tokens and abs(ours / theirs - 1) < 0.01 and abs(ours / exact - 1) < 0.001


def make_models(source: Path, programs: Path, folder: Path) -> Iterator[Path]:
    weights, dense = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]), folder / "F16.gguf"
    run(sys.executable, source / "convert_hf_to_gguf.py", weights, "--outtype", "f16", "--outfile", dense)
    for qtype in TYPES:
        if (model := folder / f"{qtype}.gguf") != dense:
            run(programs / "llama-quantize", dense, model, qtype)
        yield model


def write_prose(folder: Path) -> Path:
    (text_file := folder / "prose.txt").write_bytes(PROSE.encode())
    return text_file


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("programs", type=Path, help="the folder of its built programs")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        agree = compare_vocabularies(args.source) & compare_splittings(args.source, args.programs, folder)
        text_file = write_prose(folder)
        for model in make_models(args.source, args.programs, folder):
            agree &= compare_model(model, args.programs, text_file)
    return int(not agree)


if __name__ == "__main__":
    raise SystemExit(main())
