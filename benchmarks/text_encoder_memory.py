"""Measure the memory of a packed encoder of T5-XXL's shape, with random weights. Linux only.

    python benchmarks/text_encoder_memory.py FILE.gguf [--tokens 512] [--dtype bfloat16]

It writes the file (2.8 GB) unless it is there, and then loads it and encodes a prompt in a new process. It exits
with 1 if that process's peak, beyond its imports and with the mapped pages counted, is over 1.2 times the file.
"""

import argparse
import multiprocessing
import re
import string
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType as Q
from gguf import TokenType

from mllama_gguf import load_text_encoder
from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.writer import write_gguf
from random_weights import random_packed

WIDTH, FFN, BLOCKS, HEADS, BUCKETS, PIECES, VOCABULARY = 4096, 10240, 24, 64, 32, 32000, 32128
LIMIT = 1.2


def matrices() -> Iterator[tuple[str, tuple[int, int], Q]]:
    yield "token_embd", (VOCABULARY, WIDTH), Q.Q8_0
    yield "enc.blk.0.attn_rel_b", (BUCKETS, HEADS), Q.F32
    for index in range(BLOCKS):
        for part in "qkvo":
            yield f"enc.blk.{index}.attn_{part}", (WIDTH, WIDTH), Q.Q4_K
        yield f"enc.blk.{index}.ffn_gate", (FFN, WIDTH), Q.Q4_K
        yield f"enc.blk.{index}.ffn_up", (FFN, WIDTH), Q.Q4_K
        yield f"enc.blk.{index}.ffn_down", (WIDTH, FFN), Q.Q8_0 if index % 6 == 0 else Q.Q4_K


def write(path: Path) -> None:
    rng = np.random.default_rng(0)

    def random(shape: tuple[int, int], qtype: Q) -> torch.Tensor:
        return torch.from_numpy(random_packed(rng, *shape, qtype)).flatten()

    tensors = {name: StoredTensor(partial(random, shape, qtype), qtype, shape) for name, shape, qtype in matrices()}
    norms = ["enc.output_norm", *(f"enc.blk.{i}.{part}_norm" for i in range(BLOCKS) for part in ("attn", "ffn"))]
    tensors |= dict.fromkeys(norms, StoredTensor.computed(lambda: torch.ones(WIDTH), (WIDTH,)))

    tokens = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters]
    tokens += [f"▁word{index}" for index in range(len(tokens), PIECES)]
    tokens += [f"[PAD{index}]" for index in range(PIECES, VOCABULARY)]
    types = [TokenType.CONTROL, TokenType.CONTROL, TokenType.UNKNOWN, *[TokenType.NORMAL] * (PIECES - 3)]
    keys = {
        "general.architecture": "t5encoder",
        "t5encoder.context_length": 512,
        "t5encoder.embedding_length": WIDTH,
        "t5encoder.feed_forward_length": FFN,
        "t5encoder.block_count": BLOCKS,
        "t5encoder.attention.head_count": HEADS,
        "t5encoder.attention.key_length": WIDTH // HEADS,
        "t5encoder.attention.relative_buckets_count": BUCKETS,
        "tokenizer.ggml.model": "t5",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-10.0] * VOCABULARY,
        "tokenizer.ggml.token_type": [*map(int, types), *[int(TokenType.UNUSED)] * (VOCABULARY - PIECES)],
    }
    write_gguf(path, keys, {f"{name}.weight": tensor for name, tensor in tensors.items()}, wide=False)


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@torch.no_grad()
def measure(path: Path, tokens: int, dtype: torch.dtype) -> tuple[int, int, float, float]:
    """The peak bytes, the private bytes at the end, and the seconds to load and to encode."""
    import mllama_gguf.text_encoder.models  # noqa: F401  # transformers, whose import is not counted.

    before, private, start = resident("VmRSS"), resident("RssAnon"), time.perf_counter()
    encoder, tokenizer = load_text_encoder(path, device="cpu", dtype=dtype)
    loaded = time.perf_counter()
    given = tokenizer("A cat on a mat", padding="max_length", max_length=tokens, return_tensors="pt")
    if not encoder(given.input_ids)[0].isfinite().all():
        raise ArithmeticError("The hidden states are not finite.")
    return resident("VmHWM") - before, resident("RssAnon") - private, loaded - start, time.perf_counter() - loaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=512, help="Flux pads every prompt to 512")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if not args.file.exists():
        write(args.file)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        run = pool.submit(measure, args.file, args.tokens, getattr(torch, args.dtype))
        peak, private, loading, encoding = run.result()
    size = args.file.stat().st_size
    print(f"file {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB ({peak / size:.2f}x), private {private / 1e9:.2f} GB")
    print(f"loading {loading:.1f} s, encoding {args.tokens} tokens {encoding:.1f} s")
    sys.exit(peak > LIMIT * size)


if __name__ == "__main__":
    main()
