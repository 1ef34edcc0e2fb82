"""Time this version beside the first release, on one file: text, batches, images and memory.

    python benchmarks/against_release.py 11b.gguf --baseline PYTHON [--avx2]

The two take turns, and a ratio is the median of the rounds' ratios. It exits with 1 if a target is missed.
"""

import argparse
import inspect
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack

from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import NEW_TOKENS, SHORT_PROMPT, Bench, peak_memory, setting
from mllama_gguf.quant import library
from sides import start, work

BATCHES = {2: 1.75, 4: 3, 8: 4}
ONLY_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
IMAGE = "image" if "image" in inspect.signature(Bench.run).parameters else "picture"  # The second is the release's.

_held = {}


def load(model: str, avx2: bool) -> dict:
    if avx2:
        library.INSTRUCTION_SETS = "avx2", "portable"
    _held["bench"] = bench = Bench(MllamaPipeline.from_single_file(model, device="cpu"))
    bench.read_file()
    bench.run(4, 2)
    return setting(bench.pipe)


def rested() -> Bench:
    time.sleep(0.1)  # The other side's threads spin for a while.
    return _held["bench"]


def decode(rows: int) -> float:
    return rested().decode(rows).tokens_per_second


def prefill() -> float:
    return rested().prefill()


def first_token(tiles: int) -> float:
    _held[IMAGE] = getattr(rested(), IMAGE)(tiles)
    return rested().run(SHORT_PROMPT, 1, **{IMAGE: _held[IMAGE]}).seconds_to_first_token


def after_image() -> tuple[float, float]:
    """Tokens a second about the latest image, and the rate at which that reads weights."""
    stats = rested().run(SHORT_PROMPT, NEW_TOKENS, **{IMAGE: _held[IMAGE]})
    return stats.tokens_per_second, stats.bytes_per_second


def text_read_rate() -> float:
    return rested().decode().bytes_per_second


def memory() -> int:
    return peak_memory()


def measure(ours: Callable, theirs: Callable, args: argparse.Namespace) -> dict[tuple, list[tuple[float, float]]]:
    """For each row of the table, with its target: our figure and the one that it is compared with, in each round."""
    rows = defaultdict(list)

    def record(label: str, target: float | None, *pair: float) -> None:
        rows[label, target].append(pair)
        print(label, *(f"{figure:.3g}" for figure in pair), file=sys.stderr)

    def in_turn(number: int, *call: object) -> list[float]:
        order = -1 if number % 2 else 1
        return [side(*call) for side in (ours, theirs)[::order]][::order]

    for number in range(args.decode_rounds):
        record("Decode, text, tokens/s", 1, *in_turn(number, decode, 1))
    for _ in range(args.rounds):
        record("Prefill, 256 tokens, tokens/s", 1.2, ours(prefill), theirs(prefill))
        for count, target in BATCHES.items():
            record(f"Decode, batch of {count}, against our one row", target, ours(decode, count), ours(decode, 1))
    for tiles, target in {1: None if args.avx2 else 2, 4: 1.4 if args.avx2 else 2.2}.items():
        for number in range(args.image_rounds):
            record(f"First token, {tiles}-tile image, s", target, *in_turn(number + tiles, first_token, tiles))
        for _ in range(args.rounds * bool(args.image_rounds)):
            (before, _), (now, read_rate) = theirs(after_image), ours(after_image)
            record(f"Decode after it, {tiles}-tile, tokens/s", None, now, before)
            rates = read_rate / 1e9, ours(text_read_rate) / 1e9
            record(f"Weights read after it, {tiles}-tile, against our text, GB/s", 1, *rates)
    record("Peak memory, GB", 1, ours(memory) / 1e9, theirs(memory) / 1e9)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--baseline", required=True, help="the interpreter of an environment with the first release")
    parser.add_argument("--avx2", action="store_true", help="keep both sides, and torch, from using AVX-512")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--decode-rounds", type=int, default=20, help="of text, which the host's noise moves most")
    parser.add_argument("--image-rounds", type=int, default=1)
    args = parser.parse_args()
    with ExitStack() as stack:
        sides = [start(python, stack, **ONLY_AVX2 if args.avx2 else {}) for python in (sys.executable, args.baseline)]
        for side in sides:
            print(side(load, args.model, args.avx2))
        rows = measure(*sides, args)

    print("| | Now | Against | Gain | Range | Target |\n|---|---|---|---|---|---|")
    missed = False
    for (label, target), pairs in rows.items():
        gains = [(now / other) ** (-1 if label.endswith((", s", ", GB")) else 1) for now, other in pairs]
        gain, (now, other) = statistics.median(gains), map(statistics.median, zip(*pairs, strict=True))
        spread = f"{min(gains):.2f} to {max(gains):.2f}"
        print(f"| {label} | {now:.3g} | {other:.3g} | {gain:.2f} | {spread} | {target or ''} |")
        missed |= gain < (target or 0)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(work() if sys.argv[1:] == ["--work"] else main())
