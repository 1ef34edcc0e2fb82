"""Time one token through a 14336 x 4096 layer with `kernels="torch"`, compiled and eager, beside another version.

    python benchmarks/plain_path.py --baseline PYTHON [--model 11b.gguf] [TYPE ...]

The two versions take turns, each pass goes through 250 MB of different layers, and a ratio is the median of the rounds'
ratios. With a model, it also counts the eager operators of one token's matmuls on an accelerator, and the bytes that
they move, and measures a compiled prefill's memory. It exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from allocations import peak_bytes
from mllama_gguf import MllamaPipeline
from mllama_gguf.quant import QuantLinear
from random_weights import random_packed
from sides import start, work

ROWS, LENGTH, ROUNDS = 14336, 4096, 9
COMPILED_GAIN, EAGER_GAIN, OF_NATIVE = 8, 2, 20


@cache
def layers(name: str, path: str) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    qtype = GGMLQuantizationType[name]
    packed = torch.from_numpy(random_packed(np.random.default_rng(0), ROWS, LENGTH, qtype))
    kernels = "auto" if path == "native" else "torch"
    made = [QuantLinear(packed.clone(), qtype, kernels=kernels) for _ in range(250_000_000 // packed.nbytes + 1)]
    return [torch.compile(layer, fullgraph=True) for layer in made] if path == "compiled" else made


def milliseconds(name: str, path: str) -> float:
    each, x = layers(name, path), torch.randn(1, 1, LENGTH)
    time.sleep(0.1)  # The other side's threads spin for a while.
    each[-1](x)
    begun = time.perf_counter()
    for layer in each:
        layer(x)
    return (time.perf_counter() - begun) / len(each) * 1e3


def prefill_memory(model: str) -> list[int]:
    """The peak bytes of a compiled prefill of 256 tokens through three layers: in generating, and with every logit."""
    pipe = MllamaPipeline.from_single_file(model, device="cpu", kernels="torch")
    pipe.set_progress_bar_config(disable=True)
    del pipe.model.blk[3:]
    pipe.model, firsts = torch.compile(pipe.model, fullgraph=True), iter("12")
    return [
        peak_bytes(lambda: pipe(next(firsts) + "0" * 254, raw=True, max_new_tokens=1)),
        peak_bytes(pipe.model, torch.arange(256)[None]),
    ]


def forget() -> None:
    layers.cache_clear()
    torch.compiler.reset()


class Traffic(TorchDispatchMode):
    """Counts the operators that are not views or allocations, and the bytes of their arguments and results."""

    operators = moved = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if not operator.is_view and not any(word in operator.name() for word in ("empty", "_unsafe_view")):
            self.operators += 1
            for tensor in filter(torch.is_tensor, tree_leaves([args, out])):
                self.moved += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        return out


def traffic(model: str) -> tuple[int, int]:
    """On the meta device, which takes an accelerator's path, in bfloat16, after an image."""
    network = MllamaPipeline.from_single_file(model, device="cpu", kernels="torch").model
    with Traffic() as counted:
        for name, layer in network.named_modules():
            in_a_step = name.startswith(("blk.", "output")) and not name.endswith(("k_proj", "v_proj"))
            if in_a_step and isinstance(layer, QuantLinear):
                weight = torch.empty_like(layer.weight, device="meta")
                x = torch.empty(1, 1, layer.in_features, dtype=torch.bfloat16, device="meta")
                QuantLinear(weight, layer.qtype, kernels="torch")(x)
    return counted.operators, counted.moved


def compare(ours: Callable, theirs: Callable, name: str) -> bool:
    runs = (ours, "native"), (ours, "compiled"), (theirs, "compiled"), (ours, "eager"), (theirs, "eager")
    times = np.array([[side(milliseconds, name, path) for side, path in runs] for _ in range(ROUNDS)]).T
    native, compiled, compiled_before, eager, eager_before = times
    gain, of_native, eager_gain = map(
        statistics.median, (compiled_before / compiled, compiled / native, eager_before / eager)
    )
    shown = (f"{statistics.median(each):8.1f}" for each in times)
    print(f"{name:7}", *shown, f"{gain:8.1f}x {of_native:8.1f}x {eager_gain:8.1f}x", flush=True)
    for side in ours, theirs:
        side(forget)
    return gain >= COMPILED_GAIN and of_native <= OF_NATIVE and eager_gain >= EAGER_GAIN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=["Q4_K", "Q6_K", "Q8_0", "Q4_0"])
    parser.add_argument("--baseline", required=True, help="the interpreter of an environment with the other version")
    parser.add_argument("--model")
    args = parser.parse_args()
    with ExitStack() as stack:
        ours, theirs = start(sys.executable, stack), start(args.baseline, stack)
        print(f"torch {torch.__version__}, {torch.get_num_threads()} threads. Milliseconds, then ratios.")
        print("type      native compiled baseline    eager baseline  compiled of native     eager")
        met = [compare(ours, theirs, name) for name in args.types]
        for label, side in (("Ours", ours), ("Baseline", theirs)) if args.model else ():
            operators, moved = side(traffic, args.model)
            print(f"{label}: {operators:,} operators and {moved / 1e9:.0f} GB a token")
            peaks = (f"{each / 1e6:,.0f} MB" for each in side(prefill_memory, args.model))
            print("  compiled prefill: {} to generate, {} for every logit".format(*peaks), flush=True)
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(work() if sys.argv[1:] == ["--work"] else main())
