"""Tokens, perplexity and hidden states on trained weights, in files that llama.cpp's own programs made.

    python benchmarks/agreement.py {tokens,perplexity,rounding} LLAMA_CPP_SOURCE LLAMA_CPP_BIN
    python benchmarks/agreement.py t5 LLAMA_CPP_SOURCE

llama.cpp's converter needs the `sentencepiece` package. The language model is SmolLM2-135M-Instruct.
"""

import math
import pydoc_data.topics
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoTokenizer, T5EncoderModel

from harness import Rows, at_most, equal, main, run
from mllama_gguf import MllamaPipeline, load_text_encoder
from mllama_gguf.pipeline import client_of
from random_weights import write_gguf

MODEL, TYPES = "HuggingFaceTB/SmolLM2-135M-Instruct", ("F16", "Q8_0", "Q4_K_M", "IQ4_XS", "Q2_K")
WINDOW, NEW_TOKENS = 512, 48
FLOOR = 16  # llama.cpp saves no logit that is further under the highest, so ours are clamped alike.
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


def convert(source: Path, repository: str, out: Path, kind: str) -> Path:
    folder = snapshot_download(repository, allow_patterns=["*.json", "*.model", "model.safetensors"])
    run(sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", out)
    return out


def make_models(source: Path, programs: Path, types: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """Each file, and one that holds `PROSE`."""
    with tempfile.TemporaryDirectory() as folder:
        (prose := Path(folder, "prose.txt")).write_bytes(PROSE.encode())
        dense = convert(source, MODEL, Path(folder, "F16.gguf"), "f16")
        for qtype in types:
            if (model := Path(folder, f"{qtype}.gguf")) != dense:
                run(programs / "llama-quantize", dense, model, qtype)
            yield model, prose


def their_tokens(programs: Path, model: Path, text_file: Path) -> list[int]:
    flags = "--ids", "--no-bos", "--no-escape", "--no-parse-special", "--log-disable"
    printed = run(programs / "llama-tokenize", "-m", model, "-f", text_file, *flags).stdout
    return [*map(int, re.findall(r"\d+", printed))]


def tokens(source: Path, programs: Path) -> Rows:
    """Token ids for the vocabularies and test cases that llama.cpp ships, and for every name of a pre-tokenizer."""
    # No public loader opens a file that holds only a vocabulary.
    from mllama_gguf.loaders.files import open_gguf
    from mllama_gguf.loaders.sources import Source
    from mllama_gguf.processing.pre_tokenizers import SPLITTINGS
    from mllama_gguf.processing.tokenizer import Tokenizer

    for cases in sorted(source.glob("models/ggml-vocab-*.gguf.inp")):
        keys = open_gguf(Source(cases.with_suffix("")), disable_mmap=False).metadata
        if keys.values["tokenizer.ggml.model"] == "gpt2" and keys.values.get("tokenizer.ggml.pre") in SPLITTINGS:
            ours = map(Tokenizer(keys).encode, cases.read_bytes().decode().split(SEPARATOR)[:-1])
            theirs = ([*map(int, line.split())] for line in cases.with_suffix(".out").read_text().splitlines())
            same = [a == b for a, b in zip(ours, theirs, strict=True)]
            yield {"Vocabulary": keys.values["tokenizer.ggml.pre"], "Equal cases": equal(sum(same), len(same))}

    vocabulary = source / "models" / "ggml-vocab-llama-bpe.gguf"
    keys = open_gguf(Source(vocabulary), disable_mmap=False).metadata
    # Without Llama 3's special tokens, which would overrule some of the names.
    words = [token.replace("<|start_header_id|>", "<|other|>") for token in keys.values["tokenizer.ggml.tokens"]]
    text = Path(f"{vocabulary}.inp").read_bytes().decode() + PROSE[:8000]
    text += "camelCase HTMLParser I'LL a/b//\n/c 1234567"
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        (text_file := Path(folder, "cases.txt")).write_bytes(text.encode())
        for name in SPLITTINGS:
            values = keys.values | {"tokenizer.ggml.pre": name, "tokenizer.ggml.tokens": words}
            theirs = their_tokens(programs, write_gguf(Path(folder, "vocabulary.gguf"), values), text_file)
            ours = Tokenizer(replace(keys, values=values)).encode(text)
            yield {"Pre-tokenizer": name, "Equal ids": equal(ours == theirs, True)}


def prose_windows(pipe: MllamaPipeline, count: int) -> Tensor:
    return pipe.processor(text=PROSE)["input_ids"][0, : WINDOW * count].view(count, WINDOW)


@torch.no_grad()
def scored_logits(pipe: MllamaPipeline, window: Tensor) -> Tensor:
    """As `llama-perplexity` has it, only the second half of a window is scored."""
    return pipe.model(input_ids=window[None]).logits[0, WINDOW // 2 : -1]


def loss(logits: Tensor, window: Tensor) -> Tensor:
    return F.cross_entropy(logits, window[WINDOW // 2 + 1 :])


def divergence(got: Tensor, want: Tensor) -> float:
    """The mean KL divergence, in nats, from logits."""
    got, want = got.double().log_softmax(-1), want.double().log_softmax(-1)
    return float((want.exp() * (want - got)).sum(-1).mean())


def their_perplexity(programs: Path, model: Path, prose: Path, windows: int, *flags: object) -> float:
    flags += "-c", WINDOW, "--chunks", windows, "--no-escape", "-t", torch.get_num_threads()
    printed = run(programs / "llama-perplexity", "-m", model, "-f", prose, *flags).stdout
    return float(re.findall(r"\[\d+\]([\d.]+)", printed)[-1])


@torch.no_grad()
def has_their_answer(pipe: MllamaPipeline, programs: Path, model: Path, prompt: str) -> bool:
    """Whether llama.cpp's answer, through its own rendering of the file's template, is our greedy one."""
    flags = "--jinja", "--single-turn", "--temp", 0, "-n", NEW_TOKENS, "--no-display-prompt", "-c", 512
    text = run(programs / "llama-completion", "-m", model, "-p", prompt, *flags, "-t", torch.get_num_threads()).stdout
    answer = pipe.processor.tokenizer.encode(text.strip().removesuffix("[end of text]").strip(), False)
    (ours,) = client_of(pipe).prompts(prompt, None)
    logits = pipe.model(input_ids=torch.tensor([ours.ids + answer])).logits[0, len(ours.ids) - 1 : -1]
    return bool(answer) and logits.argmax(-1).tolist() == answer


def perplexity(source: Path, programs: Path, *, types: Sequence[str] = TYPES, windows: int = 16) -> Rows:
    """Perplexity and greedy answers with kernels="torch", against llama.cpp on the same files.

    llama.cpp rounds activations for quantized weights, so it also runs each file expanded to F32.
    """
    for model, prose in make_models(source, programs, types):
        pipe = MllamaPipeline.from_single_file(model, device="cpu", kernels="torch")
        same_ids = pipe.processor(text=PROSE)["input_ids"][0].tolist() == their_tokens(programs, model, prose)
        losses = [loss(scored_logits(pipe, window), window) for window in prose_windows(pipe, windows)]
        ours = math.exp(torch.stack(losses).mean())
        run(programs / "llama-quantize", "--allow-requantize", model, expanded := model.with_name("F32.gguf"), "F32")
        rounded, exact = (their_perplexity(programs, file, prose, windows) for file in (model, expanded))
        yield {
            "File": model.stem,
            "Equal ids": equal(same_ids, True),
            "Perplexity": f"{ours:.4f}",
            "llama.cpp's": f"{rounded:.4f}",
            "Apart": at_most(abs(ours / rounded - 1), 0.01),
            "Without rounding": f"{exact:.4f}",
            "Then apart": at_most(abs(ours / exact - 1), 0.001),
            f"Equal answers of {len(PROMPTS)}": sum(has_their_answer(pipe, programs, expanded, p) for p in PROMPTS),
        }


def their_logits(programs: Path, model: Path, prose: Path, windows: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The tokens of each window, and the logits that `llama-perplexity` saves for its second half."""
    their_perplexity(programs, model, prose, windows, "--save-all-logits", saved := model.with_name("logits"))
    with saved.open("rb") as file:
        _, vocabulary, _ = np.fromfile(file, np.int32, 3, offset=len(b"_logits_"))
        ids = np.fromfile(file, np.int32, windows * WINDOW).reshape(windows, WINDOW)
        record = np.dtype([("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary)], align=True)
        for window, records in zip(ids, np.fromfile(file, record).reshape(windows, -1), strict=True):
            yield torch.from_numpy(window).long(), torch.from_numpy(records["steps"] * records["scale"][:, None])


def rounding(source: Path, programs: Path, *, types: Sequence[str] = TYPES, windows: int = 8) -> Rows:
    """What rounding activations costs our kernels and llama.cpp's: the KL divergence from kernels="torch"."""
    for model, prose in make_models(source, programs, types):
        pipes = [MllamaPipeline.from_single_file(model, device="cpu", kernels=each) for each in ("torch", "auto")]
        divergences = []
        for window, saved in their_logits(programs, model, prose, windows):
            logits = *(scored_logits(pipe, window) for pipe in pipes), saved
            want, *others = ((each - each.amax(-1, keepdim=True)).clamp(min=-FLOOR) for each in logits)
            divergences.append([divergence(got, want) for got in others])
        ours, theirs = np.mean(divergences, axis=0).tolist()
        yield {"File": model.stem, "Ours, nats": ours, "llama.cpp's": theirs, "Ratio": at_most(ours / theirs, 1)}


@torch.no_grad()
def t5(source: Path, *, model: str = "google/flan-t5-small", types: Sequence[str] = ("f32", "q8_0")) -> Rows:
    """`load_text_encoder` on a converted T5, against transformers on the original. --types are the converter's."""
    their_tokenizer = AutoTokenizer.from_pretrained(model)
    given = their_tokenizer(TEXTS, padding=True, return_tensors="pt")
    want = T5EncoderModel.from_pretrained(model, dtype=torch.float32)(**given).last_hidden_state
    for kind in types:
        with tempfile.TemporaryDirectory() as folder:
            file = convert(source, model, Path(folder, "t5.gguf"), kind)
            for kernels, dtype in ("torch", torch.float32), ("auto", torch.float32), ("torch", torch.float16):
                encoder, tokenizer = load_text_encoder(file, device="cpu", kernels=kernels, dtype=dtype)
                same = sum(tokenizer(text).input_ids == their_tokenizer(text).input_ids for text in TEXTS)
                difference = encoder(**given).last_hidden_state - want
                bound = 1e-4 if (kind, dtype) == ("f32", torch.float32) else None
                yield {
                    "File": kind,
                    "Arithmetic": f"{kernels}, {dtype}",
                    "Texts with equal ids": equal(same, len(TEXTS)),
                    "Relative error": float(difference.norm() / want.norm()),
                    "Largest difference": at_most(float(difference.abs().max()), bound),
                }


if __name__ == "__main__":
    raise SystemExit(main(tokens, perplexity, rounding, t5))
