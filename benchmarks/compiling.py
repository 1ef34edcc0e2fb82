"""The time inside the compiler, and the speed that it leaves. Compiling happens on first use, so each asks something.

python benchmarks/compiling.py {model,layers} 11b.gguf
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Literal

import torch
from PIL import Image

from harness import ROOT, Python, Rows, Worker, alternate, at_least, at_most, in_new_process, main, seconds
from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import BATCH, Bench

IMAGE = ROOT / "examples" / "red-circle.png"
ONE_TILE = Image.new("RGB", (56, 56), "red")
COMPILE_SECONDS = {"empty": 120, "warm": 20}
RATES = {
    "Decode after an image, tokens/s": lambda bench: bench.run(4, 9, image=ONE_TILE).tokens_per_second,
    "Decode, tokens/s": lambda bench: bench.run(2, 9).tokens_per_second,
    "Prefill of 64 tokens, tokens/s": lambda bench: 64 / bench.run(64, 1).seconds_to_first_token,
    "One-tile images a minute": lambda bench: 60 / bench.run(4, 1, image=bench.image(1)).seconds_to_first_token,
}


@contextmanager
def empty_cache() -> Iterator[Python]:
    with tempfile.TemporaryDirectory() as folder:  # Precompiled headers go to TMPDIR.
        yield Python(environment=os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder})


def compiler_totals(setup: float = 0) -> dict:
    spent = torch._dynamo.utils.calculate_time_spent()["total_wall_time"]
    return {"Seconds": setup + spent, "Graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def compile_model(source: str, kernels: str) -> dict:
    pipe = MllamaPipeline.from_single_file(source, kernels=kernels, draft=False)
    pipe.set_progress_bar_config(disable=True)
    pipe.model = torch.compile(pipe.model, fullgraph=True)
    pipe("What is in this image?", IMAGE, temperature=0, max_new_tokens=2)
    totals, result = compiler_totals(), pipe("And its colour?", IMAGE, temperature=0, max_new_tokens=9)
    return totals | {"Then tokens/s": result.stats.tokens_per_second}


def model(source: str, *, kernels: Literal["auto", "torch"] = "auto") -> Rows:
    """`torch.compile(pipe.model)`, for one question about an image, from an empty cache and then from a warm one."""
    with empty_cache() as python:
        for state in "empty", "warm":
            yield {"Cache": state} | in_new_process(compile_model, source, kernels, python=python)


@cache
def loaded(source: str, compiled: bool) -> Bench:
    bench = Bench(MllamaPipeline.from_single_file(source))
    if not compiled:  # The other meets the image as it compiles.
        bench.run(4, 2, image=ONE_TILE)
    return bench


def compile_layers(source: str) -> dict[str, dict]:
    """The compiler's totals, as the variants add up."""
    bench = loaded(source, True)
    setup, totals = seconds(bench.pipe.compile), {}
    for name, image, rows in ("Text", None, 1), ("And an image", ONE_TILE, 1), ("And batches", ONE_TILE, BATCH):
        bench.run(4, 2, image=image, rows=rows)
        totals[name] = compiler_totals(setup)
    return totals


def rate(source: str, compiled: bool, name: str) -> float:
    return RATES[name](loaded(source, compiled))


def layers(source: str, *, rounds: int = 5) -> Rows:
    """`pipe.compile()`, from an empty cache and then from a warm one, and its speed against eager mode's."""
    with empty_cache() as python, Worker(python) as worker:
        runs = {"empty": in_new_process(compile_layers, source, python=python), "warm": worker(compile_layers, source)}
        for state, variants in runs.items():
            for name, totals in variants.items():
                held = at_most(totals["Seconds"], COMPILE_SECONDS[state])
                yield {"Cache": state, "Compiled for": name, **totals, "Seconds": held}
        for name in RATES:
            sides = {
                "Compiled": partial(worker, rate, source, True, name),
                "Eager": partial(worker, rate, source, False, name),
            }
            rates = alternate(sides, rounds)
            yield {"": name, **rates, "Gain": at_least(rates["Compiled"] / rates["Eager"], 0.95)}


if __name__ == "__main__":
    raise SystemExit(main(model, layers))
