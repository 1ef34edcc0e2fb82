"""Run the GPU tests and the GPU benchmark within a time limit, and write the results as JSON.

    python benchmarks/on_gpu.py [--model FILE] [--out gpu-results.json] [--minutes 9.5]

Without --model it writes a random file of the 11B's shapes, which takes 8 GB of temporary disk. Each stage is a
process of its own, so one that fails or runs out of memory or time does not stop the others. The file of results is
complete after every stage. The exit status is 1 unless every stage finished.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from mllama_gguf import MllamaPipeline
from mllama_gguf.benchmark import SHORT_PROMPT, Bench, setting
from mllama_gguf.quant import QuantLinear, dequantize

HERE = Path(__file__).parent
RESULTS_VERSION = 1
GOAL = {"tokens_per_second": 150, "seconds_to_first_token": 0.25, "peak_bytes": 10e9}  # On an H100, with a picture.
# In order, with the most that each may take of the time limit.
STAGES = {"copy": 0.1, "eager": 0.15, "tests": 0.35, "compiled": 0.5, "plain": 0.15, "dense": 0.15, "dense compiled": 1}


def wait_for(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def copy_rate(device: torch.device) -> dict:
    """A copy reads and writes each byte, and both count."""
    source = torch.ones(1 << (29 if device.type == "cuda" else 24), dtype=torch.uint8, device=device)
    target, seconds = source.clone(), []
    for _ in range(20):
        start = wait_for(device)
        target.copy_(source)
        seconds.append(wait_for(device) - start)
    return {"bytes_per_second": 2 * source.nbytes / statistics.median(seconds)}


def make_dense(model: nn.Module) -> None:
    for path in [path for path, layer in model.named_modules() if isinstance(layer, QuantLinear)]:
        layer = model.get_submodule(path)
        dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        rows = [dequantize(part, layer.qtype, model.dtype) for part in layer.weight.split(4096)]
        dense.weight, dense.bias = nn.Parameter(torch.cat(rows), requires_grad=False), layer.bias
        model.set_submodule(path, dense)


def generate(stage: str, model: Path, device: torch.device) -> dict:
    """Medians over fresh four-tile pictures and prompts of new lengths, after two rounds that compile and record."""
    pipe = MllamaPipeline.from_single_file(model, device=device, kernels="torch" if stage == "plain" else "auto")
    if "dense" in stage:
        make_dense(pipe.model.to(torch.bfloat16))
    if "compiled" in stage:
        pipe.compile(mode="reduce-overhead")
    bench, start, new_tokens = Bench(pipe), time.perf_counter(), 5 if stage == "plain" else 65
    for _ in range(2):
        bench.run(SHORT_PROMPT, 4, picture=bench.picture(4))
    warm_up = time.perf_counter() - start
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    rounds = [bench.run(SHORT_PROMPT + more, new_tokens, picture=bench.picture(4)) for more in (1, 2, 3)]
    names = "tokens_per_second", "bytes_per_second", "seconds_to_first_token"
    return {
        **{name: statistics.median(stats[name] for stats in rounds) for name in names},
        "peak_bytes": torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None,
        "warm_up_seconds": warm_up,
        **setting(pipe),
    }


def run(command: list[object], seconds: float) -> dict:
    """The process's last line is its result, if that is JSON. Its warnings are kept, as they name any fallback."""
    start, pipes = time.perf_counter(), dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    if seconds <= 0:
        return {"status": "out of time"}
    with subprocess.Popen([sys.executable, *map(str, command)], text=True, start_new_session=True, **pipes) as process:
        try:
            process.communicate(timeout=seconds)
            status = "failed" if process.returncode else "ok"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # With the compiler's workers.
        out, errors = process.communicate()
    last = out.rstrip().rpartition("\n")[2]
    found = json.loads(last) if last.startswith("{") else {"output": out[-8000:]}
    return {"status": status, "seconds": time.perf_counter() - start, **found, "stderr": errors[-4000:]}


def summary(result: dict, copy: dict) -> str:
    text = result["status"]
    if "tokens_per_second" in result:
        text += ", {tokens_per_second:.1f} tokens/s, first token in {seconds_to_first_token:.3f} s".format_map(result)
    if "bytes_per_second" in result and "bytes_per_second" in copy:
        share = result["bytes_per_second"] / copy["bytes_per_second"]
        text += f", {result['bytes_per_second'] / 1e9:.1f} GB/s ({share:.0%} of the copy rate)"
    return text + (f", {result['peak_bytes'] / 1e9:.1f} GB" if result.get("peak_bytes") else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="any source, of a model that takes pictures")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", action="append", choices=STAGES, help="run this stage alone; repeat for several")
    parser.add_argument("--device", type=torch.device, default="cuda:0", help="'cpu' only checks this script")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA card")
    if args.stage:
        print(
            json.dumps(
                copy_rate(args.device) if args.stage == "copy" else generate(args.stage, args.model, args.device)
            )
        )
        return 0

    limit, stages = 60 * args.minutes, {}
    deadline = time.perf_counter() + limit
    card = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else str(args.device)
    results = {
        "version": RESULTS_VERSION,
        "card": card,
        "model": args.model or "random",
        "goal": GOAL,
        "stages": stages,
    }

    def record(stage: str, command: list[object], share: float) -> None:
        stages[stage] = run(command, min(share * limit, deadline - time.perf_counter()))
        print(f"{stage:15}{summary(stages[stage], stages.get('copy', {}))}", flush=True)
        partial = args.out.with_name(f".{args.out.name}.partial")
        partial.write_text(json.dumps(results, indent=2) + "\n")
        partial.replace(args.out)

    with tempfile.TemporaryDirectory() as folder:
        model = args.model or Path(folder, "11b.gguf")
        if not args.model:
            record("file", [HERE / "make_full_size.py", model], 0.3)
        for stage in args.only or STAGES:
            command = [__file__, "--stage", stage, "--model", model, "--device", args.device]
            if stage == "tests":  # The files that need no card are left to the usual tests.
                workers = min(os.cpu_count() or 1, 8)
                command = [
                    "-m",
                    "pytest",
                    "-q",
                    "-n",
                    workers,
                    "-k",
                    "not interpreter_off",
                    HERE.parent / "tests" / "gpu",
                ]
            record(stage, command, STAGES[stage])
    return int(any(result["status"] != "ok" for result in stages.values()))


if __name__ == "__main__":
    raise SystemExit(main())
