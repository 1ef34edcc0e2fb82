"""Time a 14336 x 4096 layer: one token against the rate at which this machine reads memory, and then more tokens.

    python benchmarks/kernel.py [TYPE ...]  # By default, every packed type.

Each pass goes through 1 GB of different layers, so no processor cache helps. Kernel and reading take turns,
and the figures are medians. Up to 16 tokens are a batch in decode, and 256 are a prefill, which is bound by
arithmetic and so takes only two layers. It exits with 1 if one token of a common type is under 70% of the read rate.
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
BATCHES, PREFILL = (2, 4, 8, 16), 256
COMMON = "Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_NL", "IQ4_XS"


def read(data: torch.Tensor) -> None:
    library.read(data, 4)  # Four streams a thread are quicker than one.


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run_all(layers: list[QuantLinear], x: torch.Tensor) -> None:
    for layer in layers:
        layer(x)


def per_layer(layers: list[QuantLinear], x: torch.Tensor) -> float:
    return statistics.median(seconds(partial(run_all, layers, x)) for _ in range(PASSES // 3)) / len(layers)


@torch.no_grad()
def main() -> int:
    x, missed = torch.randn(1, 1, LENGTH), False
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'':43}ms/layer for more tokens")
    print("type     ms/layer  GB/s  read GB/s  share" + "".join(f"{tokens:8}" for tokens in (*BATCHES, PREFILL)))
    for name in sys.argv[1:] or [qtype.name for qtype in FORMATS if qtype.name != "F32"]:
        qtype = GGMLQuantizationType[name]
        packed = torch.from_numpy(random_packed(np.random.default_rng(0), ROWS, LENGTH, qtype))
        data = packed.repeat(10**9 // packed.nbytes + 1, 1, 1)
        layers = [QuantLinear(matrix, qtype) for matrix in data]
        multiply = partial(run_all, layers, x)
        passes = [(seconds(multiply), seconds(partial(read, data))) for _ in range(PASSES)]
        ours, limit = map(statistics.median, zip(*passes, strict=True))
        more = [per_layer(layers, torch.randn(batch, 1, LENGTH)) for batch in BATCHES]
        more.append(per_layer(layers[:2], torch.randn(1, PREFILL, LENGTH)))
        gigabytes = data.nbytes / 1e9
        print(
            f"{name:7}  {ours / len(data) * 1e3:8.2f}  {gigabytes / ours:4.1f}  {gigabytes / limit:9.1f}"
            f"  {limit / ours:5.0%}" + "".join(f"{taken * 1e3:8.2f}" for taken in more)
        )
        missed |= name in COMMON and limit / ours < TARGET
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
