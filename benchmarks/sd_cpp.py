"""Runs stable-diffusion.cpp's `sd-cli`, and reads the seconds that it logs. Build it on the same machine, optimised."""

import re
import subprocess
import tempfile
from pathlib import Path

import psutil
import torch

STAGES = {"get_learned_condition": "Text encoder", "sampling": "Steps", "decode_first_stage": "VAE"}
_COMPLETED = re.compile(rf"({'|'.join(STAGES)}) completed, taking ([\d.]+)s")


def command(program: Path, pixels: int, steps: int, out: Path, *flags: object) -> list[str]:
    """Without guidance, so a step is one pass."""
    own = "-W", pixels, "-H", pixels, "--steps", steps, "--cfg-scale", 1, "--sampling-method", "euler", "-o", out
    return [*map(str, (program, *own, "--diffusion-fa", "-t", torch.get_num_threads(), *flags))]


def stages(log: str) -> dict[str, float]:
    return {STAGES[name]: float(seconds) for name, seconds in _COMPLETED.findall(log)}


def time_step(program: Path, pixels: int, *flags: object) -> float:
    log, pipes = "", {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with (
        tempfile.TemporaryDirectory() as folder,
        psutil.Popen(command(program, pixels, 1, Path(folder, "image.png"), "-p", "a cat", *flags), **pipes) as process,
    ):
        for line in process.stdout:
            if spent := stages(log := log + line).get("Steps"):
                process.kill()
                return spent
    raise SystemExit(f"{program} took no step:\n{log[-4000:]}")
