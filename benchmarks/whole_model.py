"""Time `torch.compile(pipe.model)` for one question about an image, from an empty cache, beside another version.

    python benchmarks/whole_model.py 11b.gguf [--baseline PYTHON] [--kernels torch]

It counts the time inside the compiler, and then the rate of decoding. It exits with 1 past 0.4 of the baseline's time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from mllama_gguf import MllamaPipeline

IMAGE = Path(__file__).parent.parent / "examples" / "red-circle.png"
TARGET = 0.4


def work(model: str, kernels: str) -> None:
    pipe = MllamaPipeline.from_single_file(model, kernels=kernels, draft=False)
    pipe.set_progress_bar_config(disable=True)
    pipe.model = torch.compile(pipe.model, fullgraph=True)
    pipe("What is in this image?", IMAGE, temperature=0, max_new_tokens=2)
    seconds = torch._dynamo.utils.calculate_time_spent()["total_wall_time"]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    rate = pipe("And its colour?", IMAGE, temperature=0, max_new_tokens=9).stats.tokens_per_second
    print(json.dumps([seconds, graphs, rate]))


def measure(label: str, python: str, model: str, kernels: str) -> float:
    with tempfile.TemporaryDirectory() as folder:  # Precompiled headers go to TMPDIR.
        cold = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        output = subprocess.check_output([python, __file__, "--work", model, kernels], env=cold)
    seconds, graphs, rate = json.loads(output)
    print(f"{label}: {seconds:.0f} s for {graphs} graphs, then {rate:.2f} tokens/s", flush=True)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--baseline", help="the interpreter of an environment with the other version")
    parser.add_argument("--kernels", default="auto")
    args = parser.parse_args()
    ours = measure("Ours", sys.executable, args.model, args.kernels)
    if args.baseline is None:
        return 0
    ratio = ours / measure("Baseline", args.baseline, args.model, args.kernels)
    print(f"{ratio:.2f} of the baseline's time (target {TARGET})")
    return int(ratio > TARGET)


if __name__ == "__main__":
    raise SystemExit(work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main())
