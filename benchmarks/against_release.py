"""Time `mllama-gguf generate` on a question about an image, in this tree and in a previous release.

    python benchmarks/against_release.py 11b.gguf photograph.jpg --release FOLDER_OR_PYTHON [--flags=--no-draft]

The release is a checkout with its kernels built, or the interpreter of an environment that has it. Every run is a new
process, and uses only the command line. After one run each that is not counted, the two run together, in turns of
0.15 s. So each seems half as quick as it is, but both meet the same noise, which between whole runs hides a loss of 3%.
The answers must be the same, and this tree must print no warning.
"""

import itertools
import re
import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from harness import ROOT, Python, Rows, Samples, alternate, at_least, equal, evict_pages, log, main, run

TARGET = 0.97
TURN_SECONDS = 0.15
FIGURES = re.compile(r"(\d+) new; first token in ([\d.]+) s, ([\d.]+) tokens/s")
NOTICES = re.compile(r"The answer was cut off|drafted tokens were accepted")


def generate(python: Python, arguments: list[object]) -> dict:
    done = run(*python.command, "-m", "mllama_gguf", "generate", *arguments, env=python.environment, poll=0.5)
    if not (figures := FIGURES.search(done.stderr)):
        raise SystemExit(f"generate printed no figures:\n{done.stderr}")
    if int(figures[1]) < 2:
        raise SystemExit("An answer of one token has no rate of decoding. Ask another question, or for more tokens.")
    return {
        "first token": float(figures[2]),
        "decoding": float(figures[3]),
        "process": done.seconds,
        "memory": done.peak.resident / 1e9,
        "tokens": int(figures[1]),
        "answer": done.stdout,
        "warnings": [line for line in done.stderr.splitlines() if not (FIGURES.search(line) or NOTICES.search(line))],
    }


def in_turns(*sides: Callable) -> list:
    """The results of sides that each start one process. A turn is not handed on when its process has ended."""
    me = psutil.Process()
    others = set(me.children())
    with ThreadPoolExecutor(len(sides)) as threads:
        futures, processes = [threads.submit(side) for side in sides], set()
        while len(processes) < len(sides) and not any(future.done() for future in futures):
            processes = set(me.children()) - others
        try:
            for running in itertools.cycle(processes):
                if all(future.done() for future in futures):
                    break
                _signal(psutil.Process.suspend, processes - {running})
                _signal(psutil.Process.resume, {running})
                time.sleep(TURN_SECONDS)
        finally:
            _signal(psutil.Process.resume, processes)
    return [future.result() for future in futures]


def _signal(send: Callable, processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)


def against_release(
    model: Path,
    image: Path,
    *,
    release: Path,
    question: str = "What is in this image?",
    max_new_tokens: int = 64,
    flags: str = "",
    rounds: int = 3,
) -> Rows:
    pythons = {"This tree": Python.at(ROOT), "The release": Python.at(release)}
    for name, (command, environment) in pythons.items():
        folder = run(*command, "-c", "import mllama_gguf; print(*mllama_gguf.__path__)", env=environment).stdout
        yield {"Side": name, "Package": folder.strip()}

    arguments = [model, question, "--image", image, "--temperature", 0, "--max-new-tokens", max_new_tokens]
    sides = {name: partial(generate, python, arguments + shlex.split(flags)) for name, python in pythons.items()}
    evict_pages(model)  # A map gets huge pages only for what it reads from the disk itself.
    alternate(sides, 1)
    ours, theirs = map(Samples, zip(*(in_turns(*sides.values()) for _ in range(rounds)), strict=True))

    for label, name, higher_is_better, target in (
        ("First token, s", "first token", False, TARGET),
        ("Decoding, tokens/s", "decoding", True, TARGET),
        ("The whole process, s", "process", False, TARGET),
        ("Peak memory, GB", "memory", False, None),
    ):
        now, before = ours.field(name), theirs.field(name)
        gain = now / before if higher_is_better else before / now
        yield {"": label, "This tree": now, "The release": before, "Gain": at_least(gain, target)}

    answers = {*ours.field("answer"), *theirs.field("answer")}
    warnings = {line for lines in ours.field("warnings") for line in lines}
    for text in [*answers, *warnings]:
        log(repr(text))
    yield {
        "New tokens": ours.field("tokens"),
        "Distinct answers": equal(len(answers), 1),
        "This tree's warnings": equal(len(warnings), 0),
    }


if __name__ == "__main__":
    raise SystemExit(main(against_release))
