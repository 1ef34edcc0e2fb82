"""Time `pipe.compile()` with a cold and a warm compiler cache, and compare the result with eager mode.

    python benchmarks/compiling.py MODEL.gguf

Compiling happens on first use, so this asks for text, a picture, and a batch of each, and counts the time inside the
compiler. It exits with 1 past 120 s cold or 20 s warm.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from mllama_gguf import MllamaPipeline
from mllama_gguf.benchmark import BATCH, Bench

LIMITS, ROUNDS = {"cold": 120, "warm": 20}, 5


def compile_everything(model: str, cache: str) -> float:
    bench = Bench(MllamaPipeline.from_single_file(model))
    start = time.perf_counter()
    bench.pipe.compile()
    setup, picture = time.perf_counter() - start, bench.picture(1)
    for name, options in {
        "text": {},
        "and a picture": {"picture": picture},
        "and batches": {"picture": picture, "rows": BATCH},
    }.items():
        bench.run(4, 2, **options)
        seconds = setup + torch._dynamo.utils.calculate_time_spent()["total_wall_time"]
        print(f"{cache}, {name}: {seconds:.1f} s, {torch._dynamo.utils.counters['stats']['unique_graphs']} graphs")
    if cache == "warm":
        compare(Bench(MllamaPipeline.from_single_file(model)), bench)
    return seconds


def compare(eager: Bench, compiled: Bench) -> None:
    picture = compiled.picture(1)
    vision = [bench.run(4, 1, picture=picture).seconds_to_first_token for bench in (compiled, eager)]
    measures = {
        "decode after a picture": lambda bench: bench.run(4, 9, picture=picture).tokens_per_second,
        "decode": lambda bench: bench.run(2, 9).tokens_per_second,
        "prefill, 64 tokens": lambda bench: 1 / bench.run(64, 1).seconds_to_first_token,
    }
    for name, rate in measures.items():
        ratios = [rate(compiled) / rate(eager) for _ in range(ROUNDS)]
        print(f"{name}: {statistics.median(ratios):.2f} times eager's speed ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"first token with a picture, once: {vision[1] / vision[0]:.2f} times eager's speed")


def main(model: str) -> int:
    new_process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = folder  # Precompiled headers go to the second.
        for cache, limit in LIMITS.items():
            with new_process() as process:
                missed |= process.submit(compile_everything, model, cache).result() > limit
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
