"""Whether `caption` takes more memory for a larger folder, with the demo model, on one machine and through Ray.

    python benchmarks/captioning.py [--ray] [--counts 1000 10000]

With --ray it runs on a local cluster of two workers, whose processes are counted with the driver.
"""

import os
import random
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from harness import ROOT, Rows, at_most, import_from, main, run
from local_ray import SETTINGS, local_ray


def captioning(*, ray: bool = False, counts: Sequence[int] = (1000, 10000)) -> Rows:
    shapes, rng, peaks = import_from(ROOT / "examples", "toy.shapes"), random.Random(0), []
    for count in counts:
        cluster = local_ray(cores=2) if ray else nullcontext((None, None))
        with tempfile.TemporaryDirectory() as folder, cluster as (address, head):
            drawn = [(rng.choice(list(shapes.COLORS)), rng.choice(shapes.SHAPES)) for _ in range(count)]
            for index, (color, shape) in enumerate(drawn):
                shapes.draw(rng, color, shape, (56, 56)).save(Path(folder, f"{index}.png"))
            command = [sys.executable, "-m", "mllama_gguf", "caption", "demo", folder, "--batch-size", 16]
            command += ["--prompt", "What is in this image?", *(["--ray", address, "--workers", 2] if ray else [])]
            done = run(*command, env=os.environ | SETTINGS, poll=0.05, beside=head)
            texts = (Path(folder, f"{index}.txt").read_text() for index in range(count))
            right = sum(text == f"A {color} {shape}.\n" for text, (color, shape) in zip(texts, drawn, strict=True))
        peaks.append(done.peak.private / 1e6)
        growth = at_most(peaks[-1] / peaks[0], 1.05)
        yield {"Images": count, "Right": right, "Seconds": done.seconds, "Private MB": peaks[-1], "Growth": growth}


if __name__ == "__main__":
    raise SystemExit(main(captioning))
