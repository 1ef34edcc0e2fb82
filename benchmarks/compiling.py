"""Time `pipe.compile()` with a cold and a warm compiler cache, and compare the result with eager mode.

    python benchmarks/compiling.py MODEL.gguf

Compiling happens on first use, so this asks for text, an image, and a batch of each, and counts the time inside the
compiler. It exits with 1 past 120 s cold or 20 s warm, or if compiled is slower than eager by more than noise.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import BATCH, Bench

LIMITS, ROUNDS = {"cold": 120, "warm": 20}, 5
NOISE = 0.05


def compile_everything(model: str, cache: str) -> bool:
    bench = Bench(MllamaPipeline.from_single_file(model))
    start = time.perf_counter()
    bench.pipe.compile()
    setup, image = time.perf_counter() - start, bench.image(1)
    for name, options in {
        "text": {},
        "and an image": {"image": image},
        "and batches": {"image": image, "rows": BATCH},
    }.items():
        bench.run(4, 2, **options)
        seconds = setup + torch._dynamo.utils.calculate_time_spent()["total_wall_time"]
        print(f"{cache}, {name}: {seconds:.1f} s, {torch._dynamo.utils.counters['stats']['unique_graphs']} graphs")
    keeps_up = cache == "cold" or compare(Bench(MllamaPipeline.from_single_file(model)), bench)
    return keeps_up and seconds <= LIMITS[cache]


def compare(eager: Bench, compiled: Bench) -> bool:
    def speed(name: str, rate: Callable[[Bench], float], rounds: int = ROUNDS) -> float:
        ratios = [rate(compiled) / rate(eager) for _ in range(rounds)]
        print(f"{name}: {statistics.median(ratios):.2f} times eager's speed ({min(ratios):.2f} to {max(ratios):.2f})")
        return statistics.median(ratios)

    image = compiled.image(1)
    for bench in eager, compiled:
        bench.run(4, 2, image=image)
    speeds = [
        speed("decode after an image", lambda bench: bench.run(4, 9, image=image).tokens_per_second),
        speed("decode", lambda bench: bench.run(2, 9).tokens_per_second),
        speed("prefill, 64 tokens", lambda bench: 1 / bench.run(64, 1).seconds_to_first_token),
        speed("an image", lambda bench: 1 / bench.run(4, 1, image=compiled.image(1)).seconds_to_first_token, 3),
    ]
    return min(speeds) >= 1 - NOISE


def main(model: str) -> int:
    new_process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = folder  # Precompiled headers go to the second.
        for cache in LIMITS:
            with new_process() as process:
                missed |= not process.submit(compile_everything, model, cache).result()
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
