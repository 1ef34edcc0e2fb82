"""Run the GPU benchmark and the GPU tests within a time limit, and write each figure to a JSON file as it comes.

    python benchmarks/on_gpu.py [--model SOURCE] [--out gpu-results.json] [--minutes 9.5] [--only STAGE]...
    python benchmarks/on_gpu.py --wheels build/gpu-wheels  # With no network, after `make gpu-wheels` elsewhere.

It measures the package in this tree, which need not be installed. The stages run one at a time, the cheapest first.
Each is a process of its own, so one that fails or runs out of memory or time does not stop the others. With --only,
the other stages keep the figures that --out already has. The exit status is 1 unless every stage that ran finished.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
RESULTS_VERSION = 1
GOAL = {"tokens_per_second": 200, "seconds_to_first_token": 0.25, "peak_bytes": 10e9}  # On an H100, with an image.
# In order, with the most that each may take of the time limit. A stage that runs alone may take all of it.
STAGES = {"copy": 0.15, "eager": 0.5, "dense": 0.2, "plain": 0.2, "tests": 0.5, "compiled": 1, "dense compiled": 1}
INSTALL = "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--upgrade", "--target"
BUILD_KERNELS = "-c", f"import os, runpy; os.chdir({str(ROOT)!r}); runpy.run_path('setup.py')", "build_ext", "--inplace"


def _end(process: subprocess.Popen) -> None:
    """With the workers of the compiler and of pytest."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*(first := psutil.Process(process.pid)).children(recursive=True), first]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def run(arguments: list[object], seconds: float, path: list[Path]) -> Iterator[dict]:
    """Each line of JSON that Python prints, and then how it ended. Warnings are kept, as they name any fallback."""
    if seconds <= 0:
        yield {"status": "out of time"}
        return
    start, output = time.perf_counter(), ""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, path), os.environ.get("PYTHONPATH", "")])}
    yield {"status": "running"}
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        streams = {"stdout": subprocess.PIPE, "stderr": errors, "text": True, "errors": "replace"}
        with subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **streams) as process:
            (timer := threading.Timer(seconds, _end, [process])).start()
            try:
                for line in process.stdout:
                    if line.startswith('{"'):
                        yield json.loads(line)
                    else:
                        output = (output + line.lstrip("\n"))[-8000:]
                process.wait()
            finally:
                timer.cancel()
                if process.poll() is None:
                    _end(process)
        errors.seek(0)
        spent = time.perf_counter() - start
        status = "ok" if process.returncode == 0 else "out of time" if spent >= seconds else "failed"
        yield {"status": status, "seconds": spent, "output": output, "stderr": errors.read()[-4000:]}


def summary(result: dict, copy: dict) -> str:
    text = result["status"]
    if "passed" in result:
        text += f", {result['passed']} passed, {len(result['failures'])} failed"
    if "tokens_per_second" in result:
        text += ", {tokens_per_second:.1f} tokens/s, first token in {seconds_to_first_token:.3f} s".format_map(result)
    if "bytes_per_second" in result and "bytes_per_second" in copy:
        share = result["bytes_per_second"] / copy["bytes_per_second"]
        text += f", {result['bytes_per_second'] / 1e9:.1f} GB/s ({share:.0%} of the copy rate)"
    if result.get("peak_bytes"):
        text += f", {result['peak_bytes'] / 1e9:.1f} GB"
    if result["status"] == "failed" and "passed" not in result:
        text += ": " + result["stderr"].rstrip().rpartition("\n")[2]
    return text


class Results:
    def __init__(self, path: Path, model: str, *, keep: bool) -> None:
        self.path = path
        self.report = {"version": RESULTS_VERSION, "card": None, "model": model, "goal": GOAL, "stages": {}}
        if keep and path.exists():
            self.report = json.loads(path.read_bytes())
            if (self.report.get("version"), self.report.get("model")) != (RESULTS_VERSION, model):
                raise SystemExit(f"{path} does not hold results for the model {model}. Name another file with --out.")
        self.stages = self.report["stages"]

    def record(self, stage: str, figures: Iterator[dict]) -> bool:
        """Returns whether the stage finished."""
        result = self.stages[stage] = {}
        for found in figures:
            self.report["card"] = found.get("card", self.report["card"])
            result |= found
            partial = self.path.with_name(f".{self.path.name}.partial")
            partial.write_text(json.dumps(self.report, indent=2) + "\n")
            partial.replace(self.path)
        print(f"{stage:15}{summary(result, self.stages.get('copy', {}))}", flush=True)
        return result["status"] == "ok"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="any source that takes images; by default a random file of the 11B's shapes")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", action="append", choices=STAGES, help="run this stage alone; repeat for several")
    parser.add_argument("--wheels", type=Path, help="a folder of the wheels that this Python lacks")
    parser.add_argument(
        "--work", type=Path, default=ROOT / "build" / "gpu", help="keeps those and the 8 GB random file"
    )
    parser.add_argument("--device", default="cuda:0", help="'cpu' only checks this script")
    args = parser.parse_args()
    wheels = sorted(args.wheels.glob("*.whl")) if args.wheels else []
    if args.wheels and not wheels:
        parser.error(f"{args.wheels} holds no wheel. `make gpu-wheels` downloads them, on a machine with a network.")

    limit, site = 60 * args.minutes, args.work.resolve() / "site"
    deadline, model = time.perf_counter() + limit, args.model or args.work / "11b.gguf"
    results = Results(args.out, args.model or "random", keep=bool(args.only))
    stages = [stage for stage in STAGES if stage in (args.only or STAGES)]
    args.work.mkdir(parents=True, exist_ok=True)

    def record(stage: str, *arguments: object, share: float = 1) -> bool:
        seconds = min(share * limit, deadline - time.perf_counter())
        return results.record(stage, run(list(arguments), seconds, [ROOT, site] if wheels else [ROOT]))

    if wheels and not record("wheels", *INSTALL, site, *wheels):
        return 1
    finished = True
    for stage in stages:
        if stage == "tests" and wheels:  # They compare with the CPU kernels, which a bare tree lacks.
            finished &= record("CPU kernels", *BUILD_KERNELS)
        needs_file = stage not in ("copy", "tests") and not args.model and not model.exists()
        if needs_file and not record("file", HERE / "make_full_size.py", model):
            return 1
        share = STAGES[stage] if len(stages) > 1 else 1
        finished &= record(stage, HERE / "gpu_stages.py", stage, model, args.device, share=share)
        if stage == "copy" and not finished:  # No GPU, or no torch for it.
            break
    return int(not finished)


if __name__ == "__main__":
    raise SystemExit(main())
