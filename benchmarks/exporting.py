"""The time, memory and size of an export: two prompts, one with a one-tile image. Then its check.

python benchmarks/exporting.py 11b.gguf --target aoti --kernels auto

With `--kernels torch`, it then generates in a process that cannot import the package, which prints its rate.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from watching import watch

EXAMPLES = Path(__file__).parent.parent / "examples"
IMAGE = EXAMPLES / "red-circle.png"
WITHOUT_US = "import runpy, sys; sys.modules['mllama_gguf'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0])"
PROMPTS = "What is in this image?", "Name three rivers, and say which of them is the longest."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--target", default="pt2")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--steps", default="4", help="to verify")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mllama_gguf", "export", args.source, folder]
        command += "--prompt", *PROMPTS, "--image", str(IMAGE)
        usage = watch([*command, "--target", args.target, "--kernels", args.kernels])
        print(f"Export: {usage.seconds:.0f} s, {usage.private / 1e9:.1f} GB beside the mapped file", flush=True)
        for path in sorted(Path(folder).iterdir()):
            size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
            print(f"{size / 1e6:10.1f} MB  {path.name}", flush=True)
        usage = watch([*command, "--verify-only", "--max-new-tokens", args.steps])
        print(f"Check: {usage.seconds:.0f} s, {usage.private / 1e9:.1f} GB beside the mapped files", flush=True)
        if args.kernels == "torch" and args.target != "iree":
            usage = watch([sys.executable, "-c", WITHOUT_US, str(EXAMPLES / "run_export.py"), folder])
            print(f"With torch alone: {usage.seconds:.0f} s, {usage.private / 1e9:.1f} GB beside the mapped files")


if __name__ == "__main__":
    main()
