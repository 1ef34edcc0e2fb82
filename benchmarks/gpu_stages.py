"""One stage of `on_gpu.py`. It sends each figure as soon as it has it.

python benchmarks/gpu_stages.py STAGE SOURCE DEVICE
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from torch import nn

from harness import ROOT, Samples, Stopwatch, emit, repeat
from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import SHORT_PROMPT, Bench, setting
from mllama_gguf.apps.bench.report import peak_gpu_memory, reset_peak_gpu_memory
from mllama_gguf.quant import QuantLinear, dequantize

TESTS = ROOT / "tests" / "gpu"


def stopwatch(device: torch.device) -> Stopwatch:
    return Stopwatch(lambda: device.type == "cuda" and torch.cuda.synchronize(device))


def copy_rate(device: torch.device) -> dict:
    """A copy reads and writes each byte, and both count."""
    source = torch.ones(1 << (29 if device.type == "cuda" else 24), dtype=torch.uint8, device=device)
    target = source.clone()

    def copy() -> float:
        watch = stopwatch(device)
        target.copy_(source)
        return watch.elapsed()

    return {"bytes_per_second": 2 * source.nbytes / float(repeat("copy", copy, 20))}


def make_dense(model: nn.Module) -> None:
    for path in [path for path, layer in model.named_modules() if isinstance(layer, QuantLinear)]:
        layer = model.get_submodule(path)
        dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        rows = [dequantize(part, layer.qtype, model.dtype) for part in layer.weight.split(4096)]
        dense.weight, dense.bias = nn.Parameter(torch.cat(rows), requires_grad=False), layer.bias
        model.set_submodule(path, dense)


def generate(stage: str, model: str | Path, device: torch.device) -> Iterator[dict]:
    """Medians over fresh four-tile images and prompts of new lengths, after two rounds that compile and record."""
    watch = stopwatch(device)
    pipe = MllamaPipeline.from_single_file(model, device=device, kernels="torch" if stage == "plain" else "auto")
    if "dense" in stage:
        make_dense(pipe.model.to(torch.bfloat16))
    yield {"load_seconds": watch.lap(), **setting(pipe)}

    bench, rounds = Bench(pipe), Samples()
    if "compiled" in stage:
        pipe.compile()
    for _ in range(2):
        bench.run(SHORT_PROMPT, 4, image=bench.image(4))
        yield {"warm_up_seconds": watch.elapsed()}
    reset_peak_gpu_memory()
    for more in 1, 2, 3:
        rounds.append(bench.run(SHORT_PROMPT + more, 5 if stage == "plain" else 65, image=bench.image(4)))
        names = "tokens_per_second", "bytes_per_second", "seconds_to_first_token"
        yield {
            "rounds": len(rounds),
            **{name: float(rounds.field(name)) for name in names},
            "peak_bytes": peak_gpu_memory(),
        }


class Tally:
    """A plugin for pytest, whose own account of a failure comes only if there is time for every test."""

    def __init__(self) -> None:
        self.passed, self.failures = 0, {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext[-2000:]
        elif report.passed and report.when == "call":
            self.passed += 1
        else:
            return
        emit(vars(self))


def announce(device: torch.device) -> None:
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no CUDA GPU")
    emit({"card": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)})


def main(stage: str, model: str, device: torch.device) -> int:
    announce(device)
    if stage == "tests":  # Those that need no GPU are left to the usual tests.
        options = "-q", "--tb=short", "-n", str(min(os.cpu_count() or 1, 8)), "-k", "not (interpreter_off or benchmark)"
        return pytest.main([*options, str(TESTS)], plugins=[Tally()])
    for figures in [copy_rate(device)] if stage == "copy" else generate(stage, model, device):
        emit(figures)
    return 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1], sys.argv[2], torch.device(sys.argv[3])))
