"""Time a whole image through `load_pipeline` and through stable-diffusion.cpp, from the same three files.

    python benchmarks/peers_diffusion.py FOLDER --sd-cli PROGRAM [--pixels 512]

The files have the shapes of FLUX.2 Klein 4B in Q4_K, Qwen3-4B in Q4_K_M and Flux 2's VAE, with random weights. They
take 5.4 GB, and are written unless they are there. Each image is a new process's first, with the files in the page
cache. Both sides pad the prompt to 512 tokens. Private memory leaves out the pages of mapped files.
"""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import sd_cpp
from diffusion_files import empty_transformer, made, write_qwen3, write_transformer, write_vae
from harness import (
    Memory,
    Rows,
    Stopwatch,
    Worker,
    alternate,
    at_least,
    main,
    memory,
    run,
    sample_during,
)
from mllama_gguf import load_pipeline

US, SD_CPP = "mllama-gguf", "stable-diffusion.cpp"
ENCODER, STEPS, VAE = sd_cpp.STAGES.values()
IMAGE, PROCESS, RESIDENT, PRIVATE = "The three, s", "The whole process, s", "Peak memory, GB", "Private, GB"
PROMPT = "A cat holding a sign that says hello"
POLL_SECONDS = 0.1
KLEIN = {
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "joint_attention_dim": 7680,
    "guidance_embeds": False,
}


def klein_files(folder: Path) -> list[Path]:
    return [
        made(folder / "flux-2-klein-4b.gguf", write_transformer, empty_transformer("Flux2Transformer2DModel", KLEIN)),
        made(folder / "qwen3-4b.gguf", write_qwen3),
        made(folder / "flux2-vae.safetensors", write_vae, "flux2"),
    ]


@torch.no_grad()
def draw(files: Sequence[str], pixels: int, steps: int) -> dict[str, float]:
    pipe = load_pipeline(files[0], text_encoder=files[1], vae=files[2], device="cpu")
    pipe.set_progress_bar_config(disable=True)
    watch, stages = Stopwatch(), {ENCODER: 0.0, STEPS: 0.0}

    def end_step(*_: object) -> dict:
        stages[STEPS] += watch.lap()
        return {}

    embeddings, stages[ENCODER] = pipe.encode_prompt(PROMPT)[0], watch.lap()
    size = {"height": pixels, "width": pixels, "num_inference_steps": steps}
    image = pipe(prompt_embeds=embeddings, **size, guidance_scale=1, output_type="np", callback_on_step_end=end_step)
    if not np.isfinite(image.images).all():
        raise ArithmeticError("The image is not finite.")
    return stages | {VAE: watch.lap()}


def figures(stages: dict[str, float], seconds: float, peak: Memory) -> dict[str, float]:
    times = {f"{name}, s": spent for name, spent in stages.items()} | {IMAGE: sum(stages.values()), PROCESS: seconds}
    return times | {RESIDENT: peak.resident / 1e9, PRIVATE: peak.private / 1e9}


def ours(files: Sequence[Path], pixels: int, steps: int) -> dict[str, float]:
    watch = Stopwatch()
    with Worker() as worker:
        stages, held = sample_during(partial(worker, draw, files, pixels, steps), partial(memory, worker), POLL_SECONDS)
    return figures(stages, watch.elapsed(), Memory.peak(held))


def theirs(program: Path, files: Sequence[Path], pixels: int, steps: int) -> dict[str, float]:
    flags = "-p", PROMPT, "--diffusion-model", files[0], "--llm", files[1], "--vae", files[2]
    with tempfile.TemporaryDirectory() as folder:
        done = run(*sd_cpp.command(program, pixels, steps, Path(folder, "image.png"), *flags), poll=POLL_SECONDS)
    return figures(sd_cpp.stages(done.stdout), done.seconds, done.peak)


def whole_image(folder: Path, *, sd_cli: Path, pixels: int = 512, steps: int = 4, rounds: int = 1) -> Rows:
    job = klein_files(folder), pixels, steps
    runs = alternate({US: partial(ours, *job), SD_CPP: partial(theirs, sd_cli, *job)}, rounds)
    for name in runs[US][0]:
        own, other = (runs[who].field(name) for who in (US, SD_CPP))
        gain = at_least(other / own, {IMAGE: 5, RESIDENT: 1, PRIVATE: 1}.get(name))
        yield {"": name, US: own, SD_CPP: other, "Theirs over ours": gain}


if __name__ == "__main__":
    raise SystemExit(main(whole_image))
