"""Time `from_single_file`, each run in a new process with the file in the page cache.

    python benchmarks/loading.py 11b.gguf [--reader]

The call reads the header and builds the tokenizer and the whole model, with nothing left for later. --reader also times
`gguf.GGUFReader` on the header.
"""

from functools import partial
from pathlib import Path

from harness import Rows, Stopwatch, at_most, cache_pages, in_new_process, main, repeat, seconds

TARGETS = {"from_single_file": 3}


def load(model: str) -> dict[str, float]:
    watch = Stopwatch()
    from mllama_gguf import MllamaPipeline

    steps = {"Imports": watch.lap()}
    pipe = MllamaPipeline.from_single_file(model)
    steps["from_single_file"] = watch.lap()
    pipe("Hi", raw=True, max_new_tokens=1)
    return steps | {"Then one token": watch.lap()}


def loading(model: Path, *, reader: bool = False, rounds: int = 5) -> Rows:
    cache_pages(model)
    runs = repeat("loading", partial(in_new_process, load, model), rounds)
    for step in runs[0]:
        yield {"Step": step, "Seconds": at_most(runs.field(step), TARGETS.get(step))}
    if reader:
        from gguf import GGUFReader

        yield {"Step": "gguf.GGUFReader", "Seconds": seconds(GGUFReader, model)}


if __name__ == "__main__":
    raise SystemExit(main(loading))
