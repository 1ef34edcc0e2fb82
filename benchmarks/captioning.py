"""Whether `caption` takes more memory for a larger folder, with the demo model, on one machine and through Ray.

    PYTHONPATH=examples python benchmarks/captioning.py [--ray] [--counts 1000 10000]

It exits with 1 if a caption is missing, or if the peak grows by more than 5%.
"""

import argparse
import contextlib
import os
import random
import sys
import tempfile
from pathlib import Path

from local_ray import SETTINGS, local_ray
from toy import shapes
from watching import watch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ray", action="store_true", help="on a local cluster of two workers, counted with the driver")
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10000])
    args, peaks, rng = parser.parse_args(), [], random.Random(0)
    for count in args.counts:
        with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
            shown = [(rng.choice(list(shapes.COLORS)), rng.choice(shapes.SHAPES)) for _ in range(count)]
            for index, (color, shape) in enumerate(shown):
                shapes.draw(rng, color, shape, (56, 56)).save(Path(name, f"{index}.png"))
            command = [sys.executable, "-m", "mllama_gguf", "caption", "demo", name, "--batch-size", "16"]
            command += "--prompt", "What is in this image?"
            address, head = stack.enter_context(local_ray(cores=2)) if args.ray else (None, None)
            command += ["--ray", address, "--workers", "2"] if args.ray else []
            usage = watch(command, beside=head, env=os.environ | SETTINGS)
            texts = (Path(name, f"{index}.txt").read_text() for index in range(count))
            right = sum(text == f"A {color} {shape}.\n" for text, (color, shape) in zip(texts, shown, strict=True))
        print(f"{count} images, {right} right: {usage.seconds:.0f} s, {usage.private / 1e6:.0f} MB", flush=True)
        peaks.append(usage.private)
    return int(peaks[-1] > 1.05 * peaks[0])


if __name__ == "__main__":
    raise SystemExit(main())
