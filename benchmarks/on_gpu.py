"""Run the GPU benchmark and the GPU tests within a time limit, and write each figure to a JSON file as it comes.

    python benchmarks/on_gpu.py [--model SOURCE] [--out gpu-results.json] [--minutes 9.5] [--only STAGE]...
    python benchmarks/on_gpu.py --wheels build/gpu-wheels  # With no network, after `make gpu-wheels` elsewhere.

It measures the package in this tree, which need not be installed. The stages run one at a time, the cheapest first.
Each is a process of its own, so one that fails or runs out of memory or time does not stop the others. With --only,
the other stages keep the figures that --out already has. The exit status is 1 unless every stage that ran finished.

--model is any source that takes images, and by default a random file of the 11B's shapes. The Flux stages time a step
of a random FLUX.1-dev at each size of --pixels, and need 48 GB of GPU memory. --work keeps those files (8 and 7 GB) and
the installed wheels. `--device cpu` only checks this script.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import harness
from harness import ROOT, Python, Rows, Stopwatch, equal, log, stream

HERE = ROOT / "benchmarks"
RESULTS_VERSION = 1
GOAL = {"tokens_per_second": 200, "seconds_to_first_token": 0.25, "peak_bytes": 10e9}  # On an H100, with an image.
# In order, with the most that each may take of the time limit. A stage that runs alone may take all of it.
STAGES = {"copy": 0.15, "eager": 0.5, "dense": 0.2, "plain": 0.2, "flux": 0.5, "tests": 0.5}
STAGES |= {"flux compiled": 0.5, "compiled": 1, "dense compiled": 1}
INSTALL = "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--upgrade", "--target"
BUILD_KERNELS = "-c", f"import os, runpy; os.chdir({str(ROOT)!r}); runpy.run_path('setup.py')", "build_ext", "--inplace"


class Results:
    def __init__(self, path: Path, model: str, *, keep: bool) -> None:
        self.path = path
        self.report = {"version": RESULTS_VERSION, "card": None, "model": model, "goal": GOAL, "stages": {}}
        if keep and path.exists():
            self.report = json.loads(path.read_bytes())
            if (self.report.get("version"), self.report.get("model")) != (RESULTS_VERSION, model):
                raise SystemExit(f"{path} does not hold results for the model {model}. Name another file with --out.")
        self.stages = self.report["stages"]

    def record(self, stage: str, figures: Iterator[dict]) -> None:
        result = self.stages[stage] = {}
        for found in figures:
            self.report["card"] = found.get("card", self.report["card"])
            result |= found
            partial = self.path.with_name(f".{self.path.name}.partial")
            partial.write_text(json.dumps(self.report, indent=2) + "\n")
            partial.replace(self.path)
        log(f"{stage}: {result['status']}")

    def finished(self, stage: str) -> bool:
        return self.stages[stage]["status"] == "ok"

    def row(self, stage: str) -> dict:
        result, copy_rate = self.stages[stage], self.stages.get("copy", {}).get("bytes_per_second")
        rate, peak, note = result.get("bytes_per_second"), result.get("peak_bytes"), None
        if "passed" in result:
            note = f"{result['passed']} passed, {len(result['failures'])} failed"
        elif result["status"] == "failed":
            note = result["stderr"].rstrip().rpartition("\n")[2]
        return {
            "Stage": stage,
            "Status": equal(result["status"], "ok"),
            "Tokens/s": result.get("tokens_per_second"),
            "First token, s": result.get("seconds_to_first_token"),
            "GB/s": rate and copy_rate and f"{rate / 1e9:.1f} ({rate / copy_rate:.0%} of the copy rate)",
            "Peak GB": peak and peak / 1e9,
            "Note": note,
        }

    def step_rows(self, stage: str) -> Rows:
        for pixels, sides in self.stages[stage].get("steps", {}).items():
            for side, figures in sides.items():
                yield {
                    "Stage": stage,
                    "Pixels": pixels,
                    "Side": side,
                    "Seconds": figures["seconds"],
                    "Speed over dense": figures["speed"],
                    "Peak GB": figures["peak_bytes"] and figures["peak_bytes"] / 1e9,
                    "Error": figures["error"],
                }


def on_gpu(
    *,
    model: str | None = None,
    out: Path = Path("gpu-results.json"),
    minutes: float = 9.5,
    only: Sequence[Literal[*STAGES]] = (),
    pixels: Sequence[int] = (1024, 512),
    wheels: Path | None = None,
    work: Path = ROOT / "build" / "gpu",
    device: str = "cuda:0",
) -> Rows:
    files = sorted(wheels.glob("*.whl")) if wheels else []
    if wheels and not files:
        raise SystemExit(f"{wheels} holds no wheel. `make gpu-wheels` downloads them, on a machine with a network.")
    watch, limit, site, source = Stopwatch(), 60 * minutes, work.resolve() / "site", model or work / "11b.gguf"
    path = [ROOT, *([site] if wheels else []), os.environ.get("PYTHONPATH", "")]
    python = Python(environment=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))})
    results = Results(out, model or "random", keep=bool(only))
    stages = [stage for stage in STAGES if stage in (only or STAGES)]
    work.mkdir(parents=True, exist_ok=True)

    def record(stage: str, *arguments: object, share: float = 1) -> dict:
        results.record(stage, stream(python, arguments, min(share * limit, limit - watch.elapsed())))
        return results.row(stage)

    if wheels:
        yield record("wheels", *INSTALL, site, *files)
        if not results.finished("wheels"):
            return
    for stage in stages:
        share = STAGES[stage] if len(stages) > 1 else 1
        if stage.startswith("flux"):
            flux = work / "flux" / "transformer.gguf"
            yield record(stage, HERE / "gpu_flux.py", stage, flux, device, *pixels, share=share)
            yield from results.step_rows(stage)
            continue
        if stage == "tests" and wheels:  # They compare with the CPU kernels, which a bare tree lacks.
            yield record("CPU kernels", *BUILD_KERNELS)
        if stage not in ("copy", "tests") and not model and not source.exists():
            yield record("file", HERE / "make_full_size.py", source)
            if not results.finished("file"):
                return
        yield record(stage, HERE / "gpu_stages.py", stage, source, device, share=share)
        if stage == "copy" and not results.finished(stage):  # No GPU, or no torch for it.
            return


def main() -> int:
    return harness.main(on_gpu)


if __name__ == "__main__":
    raise SystemExit(main())
