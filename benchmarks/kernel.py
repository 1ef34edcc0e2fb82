"""Time one token through a 14336 x 4096 layer, against the rate at which this machine reads memory.

    python benchmarks/kernel.py [TYPE ...]  # By default, every packed type.

Each pass goes through 1 GB of different layers, so no processor cache helps. Kernel and reading take turns,
and the figures are medians. It exits with 1 if Q4_K or Q6_K is under 70% of the read rate.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gguf import GGMLQuantizationType

from mllama_gguf.quant import QuantLinear, library
from mllama_gguf.quant.formats import FORMATS
from random_weights import random_packed

ROWS, LENGTH, PASSES, TARGET = 14336, 4096, 15, 0.7


def read(data: torch.Tensor) -> None:
    library.read(data, 4)  # Four streams a thread are quicker than one.


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run_all(layers: list[QuantLinear], x: torch.Tensor) -> None:
    for layer in layers:
        layer(x)


@torch.no_grad()
def main() -> int:
    x, missed = torch.randn(1, 1, LENGTH), False
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print("type     ms/layer  GB/s  read GB/s  share")
    for name in sys.argv[1:] or [qtype.name for qtype in FORMATS if qtype.name != "F32"]:
        qtype = GGMLQuantizationType[name]
        packed = torch.from_numpy(random_packed(np.random.default_rng(0), ROWS, LENGTH, qtype))
        data = packed.repeat(10**9 // packed.nbytes + 1, 1, 1)
        multiply = partial(run_all, [QuantLinear(matrix, qtype) for matrix in data], x)
        passes = [(seconds(multiply), seconds(partial(read, data))) for _ in range(PASSES)]
        ours, limit = map(statistics.median, zip(*passes, strict=True))
        gigabytes = data.nbytes / 1e9
        print(
            f"{name:7}  {ours / len(data) * 1e3:8.2f}  {gigabytes / ours:4.1f}  {gigabytes / limit:9.1f}"
            f"  {limit / ours:5.0%}"
        )
        missed |= name in ("Q4_K", "Q6_K") and limit / ours < TARGET
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
