"""Time the Windows wheel under Wine against Linux, in turns, and compare their greedy answers.

    python benchmarks/under_wine.py 11b.gguf [--trained smollm2.gguf] [--python PYTHON] [--rounds 7]

Run `make windows` first. It exits with 1 if Wine decodes at less than 85% of Linux's rate, or if an answer differs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import SHORT_PROMPT, Bench, setting

TARGET = 0.85
PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Tell a story about a lighthouse keeper.",
    "Traduis en français : the garden is covered in snow.",
    "List the planets in order, with one fact about each.",
)
FIGURES = {"decode": "Decode, tokens/s", "prefill": "Prefill, tokens/s", "image": "First token, one tile, s"}


def work(source: str) -> None:
    """Answer each line, which names a figure or is a prompt, with one of JSON."""
    bench = Bench(pipe := MllamaPipeline.from_single_file(source, device="cpu"))
    tasks = {
        "setting": lambda: setting(pipe),
        "read": bench.read_file,
        "decode": lambda: bench.decode().tokens_per_second,
        "prefill": bench.prefill,
        "image": lambda: bench.run(SHORT_PROMPT, 1, image=bench.image(1)).seconds_to_first_token,
    }
    for task in map(json.loads, sys.stdin):
        result = tasks[task]() if task in tasks else pipe(task, temperature=0, max_new_tokens=128).texts[0]
        print(json.dumps(result), flush=True)


class Side(subprocess.Popen):
    def __init__(self, python: list[str], environment: dict[str, str], source: Path) -> None:
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)  # Wine needs all three to be.
        super().__init__([*python, __file__, "--work", source], env=environment, text=True, **pipes)

    def ask(self, task: str) -> object:
        time.sleep(1)  # The other side's threads spin for a while before they sleep.
        print(json.dumps(task), file=self.stdin, flush=True)
        if not (line := self.stdout.readline()):
            raise SystemExit(self.stderr.read())
        return json.loads(line)


def compare_speed(sides: dict[str, Side], rounds: int) -> bool:
    for name, side in sides.items():
        print(name, side.ask("setting"))
        side.ask("read")
        side.ask("decode")
    ratios = {}
    for task, label in FIGURES.items():
        figures = {name: [] for name in sides}
        for turn in range(rounds if task == "decode" else 3):
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                figures[name].append(sides[name].ask(task))
        for name, values in figures.items():
            ratios[task, name] = statistics.median(a / b for a, b in zip(values, figures["Linux"], strict=True))
            spread = f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
            print(f"{label:26}{name:8}{spread:26}{ratios[task, name]:.2f} of Linux's", flush=True)
    return ratios["decode", "Wine"] >= TARGET


def compare_answers(sides: dict[str, Side]) -> bool:
    different = 0
    for prompt in PROMPTS:
        answers = {name: side.ask(prompt) for name, side in sides.items()}
        if len(set(answers.values())) > 1:
            different += 1
            print(json.dumps(answers, indent=2))
    print(f"{len(PROMPTS) - different} of {len(PROMPTS)} greedy answers are the same.")
    return not different


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, nargs="?", help="a file to time, which takes images")
    parser.add_argument("--trained", type=Path, help="a file with trained weights, whose answers are compared")
    parser.add_argument("--python", help="a third side, such as an environment with the Linux wheel")
    parser.add_argument("--rounds", type=int, default=7, help="of decoding")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work(args.work)
        return 0
    if not (args.model or args.trained):
        parser.error("name a model to time, or one with --trained")
    sys.path.append(str(Path(__file__).parents[1] / "tools"))
    import wine

    pythons = {"Linux": ([sys.executable], dict(os.environ)), "Wine": (wine.command(), wine.environment())}
    if args.python:
        pythons["Other"] = [args.python], dict(os.environ)

    def start(stack: ExitStack, source: Path) -> dict[str, Side]:
        return {name: stack.enter_context(Side(*python, source)) for name, python in pythons.items()}

    met = True
    if args.trained:
        with ExitStack() as stack:
            met &= compare_answers(start(stack, args.trained))
    if args.model:
        with ExitStack() as stack:
            met &= compare_speed(start(stack, args.model), args.rounds)
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
