"""Time `from_single_file`, each run in a new process with the file in the page cache.

    python benchmarks/loading.py MODEL.gguf [--reader]

"Ready" is the call itself: the header, the tokenizer and the whole model, with nothing left to build. It exits
with 1 if the median is 3 s or more.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

RUNS, TARGET = 5, 3.0


def load(path: Path) -> dict[str, float]:
    start = time.perf_counter()
    from mllama_gguf import MllamaPipeline

    imported = time.perf_counter()
    pipe = MllamaPipeline.from_single_file(path)
    ready = time.perf_counter()
    pipe("Hi", raw=True, max_new_tokens=1)
    return {"imports": imported - start, "ready": ready - imported, "then one token": time.perf_counter() - ready}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--reader", action="store_true", help="also time gguf.GGUFReader on the header")
    args = parser.parse_args()

    with args.model.open("rb") as file:
        while file.read(1 << 24):
            pass
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [pool.submit(load, args.model).result() for _ in range(RUNS)]
    for name in runs[0]:
        seconds = [run[name] for run in runs]
        print(f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    ready = statistics.median(run["ready"] for run in runs)
    if args.reader:
        from gguf import GGUFReader

        start = time.perf_counter()
        GGUFReader(args.model)
        seconds = time.perf_counter() - start
        print(f"gguf.GGUFReader: {seconds:.1f} s, {seconds / ready:.0f} times as long")
    return int(ready >= TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
