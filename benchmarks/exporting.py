"""The time, memory and size of an export for two prompts, one with a one-tile image, and of its check.

    python benchmarks/exporting.py 11b.gguf [--target aoti] [--kernels torch]

With `--kernels torch` it then generates in a process that cannot import the package. What each step prints, which has
the check's errors and that process's rate, goes to stderr.
"""

import sys
import tempfile
from pathlib import Path

from harness import ROOT, Rows, log, main, run

EXAMPLES = ROOT / "examples"
WITHOUT_US = "import runpy, sys; sys.modules['mllama_gguf'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0])"
PROMPTS = "What is in this image?", "Name three rivers, and say which of them is the longest."


def exporting(source: str, *, target: str = "pt2", kernels: str = "auto", checked_tokens: int = 4) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        export = ["-m", "mllama_gguf", "export", source, folder, "--prompt", *PROMPTS]
        export += "--image", EXAMPLES / "red-circle.png"
        steps = {
            "Export": [*export, "--target", target, "--kernels", kernels],
            "Check": [*export, "--verify-only", "--max-new-tokens", checked_tokens],
        }
        if kernels == "torch" and target != "iree":
            steps["With torch alone"] = ["-c", WITHOUT_US, EXAMPLES / "run_export.py", folder]
        for name, arguments in steps.items():
            done = run(sys.executable, *arguments, poll=0.05)
            log(done.stdout + done.stderr)
            yield {"Step": name, "Seconds": done.seconds, "Private GB": done.peak.private / 1e9}
        for path in sorted(Path(folder).iterdir()):
            size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
            yield {"File": path.name, "MB": size / 1e6}


if __name__ == "__main__":
    raise SystemExit(main(exporting))
