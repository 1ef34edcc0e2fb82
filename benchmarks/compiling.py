"""What `torch.compile(pipe.model)` costs, and the speed that it leaves.

    python benchmarks/compiling.py cost 11b.gguf --release FOLDER_OR_PYTHON
    python benchmarks/compiling.py example --release FOLDER_OR_PYTHON
    python benchmarks/compiling.py speed 11b.gguf [--kernels torch]

The release is a checkout with its kernels built, or the interpreter of an environment that has it.
"""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args
from unittest import mock

import torch

from harness import (
    ROOT,
    Python,
    Rows,
    Samples,
    alternate,
    at_least,
    at_most,
    equal,
    in_new_process,
    log,
    main,
    run,
    seconds,
)
from mllama_gguf import MllamaPipeline

IMAGE = ROOT / "examples" / "red-circle.png"
COST_TARGETS = {"empty": 0.4, "warm": 0.15}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "boolean"} for name in ("is_in_stock", "ships_abroad", "has_a_warranty")},
    "required": ["is_in_stock", "ships_abroad", "has_a_warranty"],
    "additionalProperties": False,
}

Kernels = Literal["auto", "torch"]
Workload = Literal["decode", "batch", "json", "prefill", "image"]


@contextmanager
def empty_cache(python: Python) -> Iterator[Python]:
    with tempfile.TemporaryDirectory() as folder:  # Precompiled headers go to TMPDIR.
        yield python._replace(environment={**python.environment, "TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder})


def beside_the_release(measure: Callable[[Python], Any], release: Path) -> Iterator[tuple[str, Any, Any]]:
    """Each side's result from an empty cache, and then from the one which that left."""
    with empty_cache(Python.at(ROOT)) as ours, empty_cache(Python.at(release)) as theirs:
        sides = {"This tree": partial(measure, ours), "The release": partial(measure, theirs)}
        yield from zip(("empty", "warm"), *alternate(sides, 2).values(), strict=True)


def compiler_totals() -> dict:
    spent = torch._dynamo.utils.calculate_time_spent()["total_wall_time"]
    return {"seconds": spent, "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def ask(source: str, kernels: Kernels) -> dict:
    pipe = MllamaPipeline.from_single_file(source, kernels=kernels)
    pipe.set_progress_bar_config(disable=True)
    pipe.model = torch.compile(pipe.model, fullgraph=True)
    for image in IMAGE, None:
        pipe("What is in this image?", image, temperature=0, max_new_tokens=4)
    return compiler_totals()


def cost(source: str, *, release: Path, kernels: Kernels = "auto") -> Rows:
    """The time inside the compiler, for one question with an image and one without, each side in a new process."""
    for cache, ours, theirs in beside_the_release(
        lambda python: in_new_process(ask, source, kernels, python=python), release
    ):
        share = at_most(ours["seconds"] / theirs["seconds"], COST_TARGETS[cache] if kernels == "auto" else None)
        yield {"Cache": cache, "This tree": ours, "The release": theirs, "Share": share}


def example(*, release: Path) -> Rows:
    """The README's first example as a whole process, imports included."""
    code = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[0]

    def process(python: Python) -> float:
        return run(*python.command, "-c", code, env=python.environment).seconds

    with chdir(ROOT):
        for cache, ours, theirs in beside_the_release(process, release.resolve()):
            share = at_most(ours / theirs, 0.5 if cache == "empty" else None)
            yield {"Cache": cache, "This tree, s": ours, "The release, s": theirs, "Share": share}


def requests(bench: Any, workload: Workload, tokens: int) -> list:
    if workload == "json":
        options = {"json_schema": SCHEMA, "temperature": 0, "max_new_tokens": 4 * tokens}
        return bench.client.prepare("Describe it as JSON.", None, options)
    if workload == "image":
        return bench.requests(16, 1, image=bench.image(1))
    return (
        bench.requests(128, 1)
        if workload == "prefill"
        else bench.requests(2, 1 + tokens, rows=4 if workload == "batch" else 1)
    )


def same_drafts() -> Any:
    """A patch under which a drafted token seems to cost a tenth of a step. Engines draft by the times that they see."""
    from mllama_gguf.engine.speculation.estimates import StepCosts

    record = StepCosts.record
    return mock.patch.object(StepCosts, "record", lambda costs, drafted, _: record(costs, drafted, 1 + drafted / 10))


def in_step(benches: Sequence[Any], workload: Workload, tokens: int) -> list[dict]:
    """The engines take one step each in turn, so that all meet the same noise."""
    calls, spent = [requests(bench, workload, tokens) for bench in benches], [0.0] * len(benches)
    sides = list(enumerate(bench.client.engine for bench in benches))
    for index, engine in sides:
        engine.add(calls[index])
    while sides := [side for side in reversed(sides) if not all(request.done for request in calls[side[0]])]:
        for index, engine in sides:
            counts = workload in ("prefill", "image") or all(request.answer.tokens for request in calls[index])
            with engine.step_lock.exclusive(), same_drafts():
                spent[index] += seconds(engine.step) * counts
    if errors := [request.error for call in calls for request in call if request.error]:
        raise errors[0]
    return [{"seconds": time, "tokens": call[0].answer.tokens} for time, call in zip(spent, calls, strict=True)]


def speed(
    source: str,
    *,
    kernels: Kernels = "auto",
    workloads: Sequence[Workload] = get_args(Workload),
    tokens: int = 16,
    rounds: int = 9,
) -> Rows:
    """Compiled against eager, on the same weights, after a round that compiles.

    "decode", "batch" (of four) and "json" are timed after the first token. "prefill" (of 128 tokens) and "image" (of
    one tile) are timed up to it.
    """
    from mllama_gguf.apps.bench import Bench  # The release, which imports this file for `ask`, may lack it.

    eager = MllamaPipeline.from_single_file(source, kernels=kernels)
    compiled = MllamaPipeline.from_pipe(eager)
    compiled.model = torch.compile(compiled.model, fullgraph=True)
    benches, is_native = [Bench(compiled), Bench(eager)], kernels == "auto"
    for workload in workloads:
        in_step(benches, workload, tokens)
        log(warm := compiler_totals())
        ours, theirs = map(Samples, zip(*(in_step(benches, workload, tokens) for _ in range(rounds)), strict=True))
        yield {
            "Workload": workload,
            "Compiled, s": ours.field("seconds"),
            "Eager, s": theirs.field("seconds"),
            "Gain": at_least(theirs.field("seconds") / ours.field("seconds"), 0.99),
            "Same tokens": equal(ours.field("tokens") == theirs.field("tokens"), True) if is_native else None,
            "Recompiles": equal(compiler_totals()["graphs"] - warm["graphs"], 0),
        }


if __name__ == "__main__":
    raise SystemExit(main(cost, example, speed))
