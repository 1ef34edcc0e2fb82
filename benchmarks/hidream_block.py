"""Time one full-width HiDream block and measure its memory, in stock diffusers and after `make_compilable`.

    python benchmarks/hidream_block.py [--dtype bfloat16] [--tokens 4480] [--rounds 5] [--plain]

The block is a single-stream one in Q4_K and Q6_K, with random weights. An image of 1024 x 1024 with its prompt is
4480 tokens. Each way runs in a process of its own, and they take turns. It needs Linux, for the memory.
It exits with 1 unless ours is faster and no larger, eager and compiled.
"""

import argparse
import ctypes
import multiprocessing
import re
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import gguf
import numpy as np
import torch
from diffusers import GGUFQuantizationConfig, HiDreamImageTransformer2DModel
from gguf import GGMLQuantizationType as Q

from mllama_gguf import make_compilable
from random_weights import random_packed

M_MMAP_THRESHOLD = -3
CONFIG = {  # HiDream-I1's, with one block of its 48.
    "patch_size": 2,
    "in_channels": 16,
    "num_layers": 0,
    "num_single_layers": 1,
    "attention_head_dim": 128,
    "num_attention_heads": 20,
    "caption_channels": [32, 32],
    "axes_dims_rope": [64, 32, 32],
    "llama_layers": [0],
}


def write(folder: Path) -> None:
    with torch.device("meta"):
        model = HiDreamImageTransformer2DModel(**CONFIG)
    model.save_config(folder)
    writer, rng = gguf.GGUFWriter(folder / "block.gguf", "hidream"), np.random.default_rng(0)
    for name, weight in model.state_dict().items():
        if weight.ndim == 1:
            writer.add_tensor(name, np.full(weight.shape, "norm" in name, dtype=np.float32))
            continue
        qtype = Q.Q6_K if name.endswith(("w2.weight", "to_v.weight")) else Q.Q4_K
        if "blocks" not in name or name.endswith("gate.weight"):
            qtype = Q.F32
        writer.add_tensor(name, random_packed(rng, *weight.shape, qtype), raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@torch.no_grad()
def work(pipe: Connection, folder: str, kernels: str | None, compiled: bool, dtype: torch.dtype, tokens: int) -> None:
    """Send the output of a first call, and then for each request the seconds and the bytes of another."""
    # glibc otherwise keeps some freed tensors of up to 32 MB, which moves any way's peak by a tenth from run to run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    config = GGUFQuantizationConfig(compute_dtype=dtype)
    model = HiDreamImageTransformer2DModel.from_single_file(
        f"{folder}/block.gguf", config=folder, quantization_config=config, dtype=dtype
    )
    block = (make_compilable(model, kernels) if kernels else model).single_stream_blocks[0]
    weights = sum(weight.nbytes for weight in block.parameters())
    if compiled:
        block = torch.compile(block, fullgraph=bool(kernels))  # The stock block raises under fullgraph.

    torch.manual_seed(0)
    given = {
        "hidden_states": torch.randn(1, tokens, model.inner_dim).to(dtype),
        "temb": torch.randn(1, model.inner_dim).to(dtype),
        "image_rotary_emb": model.pe_embedder(torch.randint(64, (1, tokens, 3)).float()),
    }
    pipe.send(block(**given).float().numpy())
    while pipe.recv():
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, start = resident("VmRSS"), time.perf_counter()
        block(**given)
        pipe.send((time.perf_counter() - start, weights + resident("VmHWM") - before))


def start(*arguments: object) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=work, args=(theirs, *arguments)).start()
    theirs.close()
    return ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=int, default=4480)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plain", action="store_true", help='also time kernels="torch"')
    args = parser.parse_args()

    ways = [(kernels, compiled) for compiled in (False, True) for kernels in (None, "auto", *["torch"] * args.plain)]
    pipes, outputs, runs = {}, {}, {way: [] for way in ways}
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for way in ways:
            pipes[way] = start(folder, *way, getattr(torch, args.dtype), args.tokens)
            outputs[way] = pipes[way].recv()
    for _ in range(args.rounds):
        for way, pipe in pipes.items():
            pipe.send(True)
            runs[way].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)

    medians = {way: [statistics.median(column) for column in zip(*rows, strict=True)] for way, rows in runs.items()}
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.dtype}, {args.tokens} tokens")
    print("                  seconds  speed  peak MB   size  difference from stock eager")
    missed = False
    for (kernels, compiled), (seconds, size) in medians.items():
        stock_seconds, stock_size = medians[None, compiled]
        want = outputs[None, False]
        difference = np.linalg.norm(outputs[kernels, compiled] - want) / np.linalg.norm(want)
        print(
            f"{kernels or 'stock':6} {'compiled' if compiled else 'eager':9} {seconds:8.2f} "
            f"{stock_seconds / seconds:5.2f}x {size / 1e6:8.0f} {size / stock_size:5.2f}x  {difference:.1e}"
        )
        missed |= kernels == "auto" and (seconds >= stock_seconds or size > stock_size)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
