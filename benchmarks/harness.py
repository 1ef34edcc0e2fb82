"""What the benchmarks share: alternating rounds, other processes, memory, targets, and the command line.

A benchmark is a generator of rows. Its docstring gives the method, and its signature the flags:

    def matmul(*, size: int = 1024, rounds: int = 5) -> Rows:
        times = alternate({"ours": partial(seconds, ours, size), "torch": partial(seconds, theirs, size)}, rounds)
        yield {"Seconds": times["ours"], "Speed-up": at_least(times["torch"] / times["ours"], 1.5)}

    raise SystemExit(main(matmul))

Tables go to stdout, as Markdown, and progress to stderr. The exit status is 1 if a target is missed. A shared machine's
speed drifts within minutes, so a target for speed is a ratio between sides that take turns in one run.

This module does not import torch, so that a benchmark can time that. Memory is read as Linux reports it.
"""

import argparse
import importlib
import inspect
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, Literal, NamedTuple, get_args, get_origin

import psutil

ROOT = Path(__file__).resolve().parents[1]

Rows = Iterator[dict[str, Any]]  # Cells by their headings. Neighbouring rows with the same headings make a table.


# Rounds


class Samples(list):
    """One result for each round. As a number it is their median, and arithmetic goes round by round."""

    def __float__(self) -> float:
        return float(statistics.median(self))

    def __truediv__(self, other: "Samples | float") -> "Samples":
        divisors = other if isinstance(other, Samples) else [other] * len(self)
        return Samples(a / b for a, b in zip(self, divisors, strict=True))

    def field(self, name: str) -> "Samples":
        """One figure of results that are dictionaries."""
        return Samples(each[name] for each in self)


def alternate(sides: Mapping[Any, Callable], rounds: int | Sequence, *, pause: float = 0) -> dict[Any, Samples]:
    """Call each side once a round, in an order that is reversed every other round, so that a drift favours none.

    If `rounds` is a sequence, each round's sides are called with its item. Sides in different processes need a `pause`,
    in seconds, since a process's threads spin for a while before they sleep.
    """
    results = {name: Samples() for name in sides}
    cases = [()] * rounds if isinstance(rounds, int) else [(case,) for case in rounds]
    for number, case in enumerate(cases):
        for name in reversed(sides) if number % 2 else sides:
            time.sleep(pause)
            results[name].append(sides[name](*case))
            log(f"{number + 1}/{len(cases)} {name}: {_text(results[name][-1]):.120}".replace("\n", " "))
    return results


def repeat(name: str, side: Callable, rounds: int | Sequence) -> Samples:
    return alternate({name: side}, rounds)[name]


class Stopwatch:
    """`synchronize` is called before each reading, to wait for a GPU."""

    def __init__(self, synchronize: Callable[[], object] = lambda: None) -> None:
        self._synchronize = synchronize
        self._start = self._now()

    def _now(self) -> float:
        self._synchronize()
        return time.perf_counter()

    def elapsed(self) -> float:
        return self._now() - self._start

    def lap(self) -> float:
        """The seconds since the start or the last lap."""
        start, self._start = self._start, self._now()
        return self._start - start


def seconds(function: Callable, *args: Any, **kwargs: Any) -> float:
    watch = Stopwatch()
    function(*args, **kwargs)
    return watch.elapsed()


def sample_during(work: Callable, sample: Callable, interval: float) -> tuple[Any, Samples]:
    """What `work` returns, and what `sample` did meanwhile: at least once, and then every `interval` seconds."""
    with ThreadPoolExecutor(1) as thread:
        future, samples = thread.submit(work), Samples()
        while not samples or wait([future], interval).not_done:
            samples.append(sample())
    return future.result(), samples


# Memory


class Memory(NamedTuple):
    resident: int
    private: int  # Less the pages of mapped files, which the system can take back at any time.

    @classmethod
    def peak(cls, samples: Iterable["Memory"]) -> "Memory":
        return cls(*map(max, zip(*samples, strict=True)))


def memory(*processes: psutil.Process) -> Memory:
    """The bytes that these hold together now, or this process if none is given."""
    resident = shared = 0
    for process in processes or [psutil.Process()]:
        with suppress(psutil.NoSuchProcess):
            info = process.memory_info()
            resident, shared = resident + info.rss, shared + info.shared
    return Memory(resident, resident - shared)


def peak_resident(pid: int | str = "self") -> int:
    """The system's own record, in bytes, with the pages of mapped files."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def reset_peak_resident() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def cache_pages(path: Path) -> None:
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def evict_pages(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Pages that are not written yet would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


# Other processes


class Python(NamedTuple):
    command: Sequence[object] = (sys.executable,)
    environment: Mapping[str, str] = os.environ

    @classmethod
    def at(cls, path: Path) -> "Python":
        """An interpreter with its own copy of the package, or this interpreter with the checkout in that folder."""
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        if path.is_file():
            return cls([path.absolute(), "-P"], environment)  # -P leaves the working folder off the path.
        if not (path / "mllama_gguf").is_dir():
            raise SystemExit(f"{path} is neither an interpreter nor a folder that holds mllama_gguf.")
        return cls([sys.executable, "-P"], environment | {"PYTHONPATH": str(path.resolve())})


class Run(NamedTuple):
    stdout: str
    stderr: str
    seconds: float
    peak: Memory | None


def run(
    *command: object, env: Mapping[str, str] | None = None, poll: float = 0, beside: psutil.Process | None = None
) -> Run:
    """With `poll`, the memory of the process, its descendants and those of `beside` is read that many seconds apart."""
    watch, pipes = Stopwatch(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen([*map(str, command)], env=env, encoding="utf-8", errors="replace", **pipes) as process:

        def finish() -> tuple[str, str, float]:
            return *process.communicate(), watch.elapsed()

        def held() -> Memory:
            return memory(process, *descendants(process), *(descendants(beside) if beside else ()))

        output, samples = sample_during(finish, held, poll) if poll else (finish(), [])
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} exited with {process.returncode}:\n{output[1][-4000:]}")
    return Run(*output, Memory.peak(samples) if samples else None)


def descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def kill(process: psutil.Process) -> None:
    """With its descendants, such as the workers of a compiler."""
    for each in [*descendants(process), process]:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def emit(figures: Mapping[str, Any]) -> None:
    """Send the parent a message, which is a JSON object on a line of its own."""
    print(f"\n{json.dumps(figures)}", flush=True)


def _messages(lines: Iterable[str], on_text: Callable[[str], object]) -> Iterator[dict]:
    for line in lines:
        if line.startswith('{"'):
            yield json.loads(line)
        elif line.strip():
            on_text(line.rstrip())


def stream(python: Python, arguments: Sequence[object], limit: float) -> Iterator[dict]:
    """Each message of a program that may take `limit` seconds, between one that it is running and one of its end."""
    if limit <= 0:
        yield {"status": "out of time"}
        return
    watch, output, command = Stopwatch(), [], [*map(str, [*python.command, *arguments])]
    yield {"status": "running"}
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        streams = {"stdout": subprocess.PIPE, "stderr": errors, "errors": "replace"}
        with psutil.Popen(command, env=python.environment, **streams) as process:
            (timer := threading.Timer(limit, kill, [process])).start()
            try:
                yield from _messages(process.stdout, output.append)
                process.wait()
            finally:
                timer.cancel()
                kill(process)
        errors.seek(0)
        spent = watch.elapsed()
        status = "ok" if process.returncode == 0 else "out of time" if spent >= limit else "failed"
        yield {"status": status, "seconds": spent, "output": "\n".join(output)[-8000:], "stderr": errors.read()[-4000:]}


class Worker(psutil.Popen):
    """Another interpreter: `worker(function, *args)` calls a module's function there, and gives its result.

    Both travel as JSON, so a path arrives as a string. State lasts between calls, as in a `functools.cache`.
    """

    def __init__(self, python: Python | None = None) -> None:
        command, environment = python or Python()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}  # Wine needs pipes.
        super().__init__([*map(str, command), __file__], env=environment, errors="replace", **pipes)

    def __call__(self, function: Callable, *args: Any) -> Any:
        call = Path(inspect.getfile(inspect.unwrap(function))).resolve(), function.__name__, args
        print(json.dumps(call, default=os.fspath), file=self.stdin, flush=True)
        for message in _messages(self.stdout, log):
            return message["result"]
        raise SystemExit(f"The worker ended in {function.__name__}.")


def in_new_process(function: Callable, *args: Any, python: Python | None = None) -> Any:
    with Worker(python) as worker:
        return worker(function, *args)


def _answer_calls() -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    for file, name, args in map(json.loads, sys.stdin):
        emit({"result": getattr(import_from(Path(file).parent, Path(file).stem), name)(*args)})


def import_from(folder: Path, name: str) -> ModuleType:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return importlib.import_module(name)


# Targets and tables


class Check(NamedTuple):
    """A cell that holds a target."""

    value: Any
    target: str
    met: bool


def at_least(value: Any, bound: float | None) -> Check:
    return Check(value, "", True) if bound is None else Check(value, f"at least {bound:g}", float(value) >= bound)


def at_most(value: Any, bound: float | None) -> Check:
    return Check(value, "", True) if bound is None else Check(value, f"at most {bound:g}", float(value) <= bound)


def equal(value: Any, wanted: Any) -> Check:
    return Check(value, f"must be {wanted}", value == wanted)


def _text(cell: Any) -> str:
    match cell:
        case Check(value, target, met):
            return _text(value) + f" [{target}{'' if met else ': MISSED'}]" * bool(target)
        case Samples() if min(cell) != max(cell):
            return f"{_text(float(cell))} ({_text(min(cell))} to {_text(max(cell))})"
        case Samples():
            return _text(cell[0])
        case float():
            return f"{cell:,.0f}" if abs(cell) >= 999.5 else f"{cell:.3g}"
        case dict():
            return ", ".join(f"{name} {_text(value)}" for name, value in cell.items())
    return "" if cell is None else str(cell)


def log(text: object) -> None:
    print(_text(text), file=sys.stderr, flush=True)


def _print_table(rows: list[dict[str, Any]]) -> None:
    lines = [list(rows[0]), *([*map(_text, row.values())] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(*(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines), "", sep="\n", flush=True)


def report(rows: Iterable[dict[str, Any]]) -> int:
    """Print the tables, as far as they get if the benchmark fails. Returns the exit status."""
    table, missed = [], False
    try:
        for row in rows:
            if table and list(row) != list(table[0]):
                _print_table(table)
                table = []
            table.append(row)
            missed |= any(isinstance(cell, Check) and not cell.met for cell in row.values())
    finally:
        if table:
            _print_table(table)
    return int(missed)


# The command line


def _add_argument(parser: argparse.ArgumentParser, parameter: inspect.Parameter) -> None:
    """A keyword-only parameter is a flag, and any other is positional."""
    kind, options = parameter.annotation, {}
    if isinstance(kind, UnionType):  # With None.
        kind = get_args(kind)[0]
    if get_origin(kind) is Sequence:
        (kind,), options = get_args(kind), {"nargs": "+", "action": "extend"}
    if get_origin(kind) is Literal:
        kind, options["choices"] = str, get_args(kind)
    options |= {"action": "store_true"} if kind is bool else {"type": kind}
    if parameter.kind is not parameter.KEYWORD_ONLY:
        parser.add_argument(parameter.name, **options)
        return
    required = parameter.default is parameter.empty
    default = f"default: {parameter.default}" if parameter.default and not required else None
    flag = "--" + parameter.name.replace("_", "-")
    parser.add_argument(flag, required=required, default=argparse.SUPPRESS, help=default, **options)


def main(*benchmarks: Callable[..., Rows]) -> int:
    """Run the one benchmark, or of several the one that the command line names."""
    style = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(description=inspect.getmodule(benchmarks[0]).__doc__, **style)
    commands = parser.add_subparsers(required=True) if len(benchmarks) > 1 else None
    for benchmark in benchmarks:
        own, method = parser, inspect.getdoc(benchmark)
        if commands:
            name, summary = benchmark.__name__.replace("_", "-"), method.partition("\n")[0].replace("%", "%%")
            own = commands.add_parser(name, help=summary, description=method, **style)
        own.set_defaults(benchmark=benchmark)
        for parameter in inspect.signature(benchmark).parameters.values():
            _add_argument(own, parameter)
    given = vars(parser.parse_args())
    return report(given.pop("benchmark")(**given))


if __name__ == "__main__":
    _answer_calls()
