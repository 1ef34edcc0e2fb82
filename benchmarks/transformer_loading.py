"""Load a file of FLUX.1-dev's shapes, under its original names, with `load_transformer` and with diffusers.

    PYTHONPATH=examples:tests python benchmarks/transformer_loading.py FLUX.gguf

The file is written first if it is not there: 6.7 GB of random Q4_K blocks. The sides take turns, each run in a new
process, with the file in the page cache and the imports done. Memory is the private memory that loading leaves.
It exits with 1 unless ours takes under a fifth of diffusers' time, and under 0.5 GB.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil

ROUNDS, TIME_SHARE, MEMORY = 3, 0.2, 0.5e9
CONFIG = {"guidance_embeds": True}


def write(path: Path) -> None:
    import diffusers
    import numpy as np
    import torch
    from gguf import GGMLQuantizationType as Q

    from mllama_gguf.loaders import StoredTensor
    from mllama_gguf.loaders.writer import write_gguf
    from random_weights import random_packed
    from support.families import FAMILIES

    with torch.device("meta"):
        state = diffusers.FluxTransformer2DModel(**CONFIG).state_dict()
    rng, tensors = np.random.default_rng(0), {}

    def values(shape: tuple[int, ...], qtype: Q) -> torch.Tensor:
        return torch.from_numpy(random_packed(rng, *(1, *shape)[-2:], qtype)).flatten()

    for name, tensor in FAMILIES["FluxTransformer2DModel"].original(state).items():
        qtype = Q.F32 if tensor.ndim == 1 else Q.Q4_K if "_blocks" in name else Q.F16
        tensors[name] = StoredTensor(partial(values, tuple(tensor.shape), qtype), qtype, tuple(tensor.shape))
    write_gguf(path, {"general.architecture": "flux"}, tensors, wide=False)


def load(path: Path, ours: bool) -> tuple[float, int]:
    import torch
    from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig

    from mllama_gguf import load_transformer

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    with tempfile.TemporaryDirectory() as folder:
        with torch.device("meta"):
            FluxTransformer2DModel(**CONFIG).save_config(folder)
        before, start = private(), time.perf_counter()
        if ours:
            model = load_transformer(path, device="cpu", dtype=torch.bfloat16)
        else:
            settings = GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
            model = FluxTransformer2DModel.from_single_file(
                str(path), config=folder, quantization_config=settings, dtype=torch.bfloat16
            )
        seconds = time.perf_counter() - start
    assert len(model.single_transformer_blocks) == 38
    return seconds, private() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        if not path.exists():
            pool.submit(write, path).result()
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
        rounds = [[pool.submit(load, path, ours).result() for ours in (True, False)] for _ in range(ROUNDS)]
    (seconds, memory), (their_seconds, their_memory) = (
        [statistics.median(figure) for figure in zip(*side, strict=True)] for side in zip(*rounds, strict=True)
    )
    print(f"The file: {path.stat().st_size / 1e9:.2f} GB")
    print(f"load_transformer: {seconds:.2f} s, {memory / 1e9:.2f} GB")
    print(f"diffusers: {their_seconds:.2f} s, {their_memory / 1e9:.2f} GB")
    print(f"Ours takes {seconds / their_seconds:.2f} of that time.")
    return int(seconds >= TIME_SHARE * their_seconds or memory >= MEMORY)


if __name__ == "__main__":
    raise SystemExit(main())
