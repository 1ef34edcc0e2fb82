"""Run `mllama-gguf generate` on a fresh picture, and report its peak memory against the file's size.

    python benchmarks/end_to_end.py MODEL.gguf [--tiles 0|1|4] [flags of generate]

Peak memory is the process's resident set, so it counts the mapped file. It exits with 1 if that reaches the
file's size plus 2 GB.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

ALLOWANCE = 2e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tiles", type=int, choices=[0, 1, 4], default=4)
    args, flags = parser.parse_known_args()

    command = [sys.executable, "-m", "mllama_gguf", "generate", args.model, "--prompt", "What is in this image?"]
    with tempfile.TemporaryDirectory() as folder:
        if args.tiles:
            side = 560 if args.tiles == 1 else 1120
            Image.effect_noise((side, side), 64).save(picture := Path(folder, "noise.png"))
            command += ["--image", picture]
        start = time.perf_counter()
        subprocess.run([*command, "--temperature", "0", "--max-new-tokens", "32", *flags], check=True)

    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    extra = peak - args.model.stat().st_size
    print(
        f"{time.perf_counter() - start:.0f} s in all; peak memory {peak / 1e9:.2f} GB, the file {extra / 1e9:+.2f} GB"
    )
    return int(extra >= ALLOWANCE)


if __name__ == "__main__":
    raise SystemExit(main())
