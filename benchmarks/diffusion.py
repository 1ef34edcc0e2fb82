"""A diffusion pipeline's packed models at full width, with random weights.

    python benchmarks/diffusion.py step FOLDER [--release FOLDER_OR_PYTHON] [--sd-cli PROGRAM]
    python benchmarks/diffusion.py vae
    python benchmarks/diffusion.py transformer flux.gguf
    python benchmarks/diffusion.py text-encoder t5-xxl.gguf

Files are written unless they are there.
"""

import copy
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch

import sd_cpp
from denoisers import DENOISERS, Family, stock, time_step
from diffusion_files import empty_transformer, made, random_vae, write_clip_l, write_t5, write_transformer, write_vae
from harness import (
    Python,
    Rows,
    Samples,
    Stopwatch,
    Worker,
    alternate,
    at_least,
    at_most,
    in_new_process,
    main,
    memory,
    peak_resident,
    reset_peak_resident,
)
from mllama_gguf import load_text_encoder, load_transformer
from mllama_gguf.diffusion.inputs import step_inputs
from mllama_gguf.diffusion.vae import latent_channels
from mllama_gguf.diffusion.vae_decoder import speed_up_decoder

DType = Literal["float32", "bfloat16"]
Side = Literal["eager", "compiled", "full", "release", "diffusers", "sd.cpp"]
VaeName = Literal["flux", "flux2", "qwen", "wan2.1", "wan2.2"]

FLUX = "FluxTransformer2DModel"
WARM_UP_PIXELS, TEXT_TOKENS = 128, 256
STEP_TARGETS = {  # By the pixels, a side, and the side that it is compared with.
    (512, "eager", "release"): 1.25,
    (1024, "eager", "release"): 1.6,
    (1024, "compiled", "release"): 1.9,
    (1024, "compiled", "sd.cpp"): 8,
}


def step_file(folder: Path, family: Family) -> Path:
    """With its configuration beside it, which diffusers needs."""
    model = empty_transformer(*DENOISERS[family])
    model.save_config(folder / family)
    return made(folder / family / "transformer.gguf", write_transformer, model)


def write_inputs(file: Path, family: Family, pixels: int, dtype: DType) -> None:
    """They travel as a file, since the release may be unable to make them."""
    model = empty_transformer(*DENOISERS[family])
    torch.save(step_inputs(model, pixels, torch.device("cpu"), getattr(torch, dtype), TEXT_TOKENS), file)


def sd_cpp_step(program: Path, file: Path, pixels: int) -> Callable[[], float]:
    """Given no T5, it takes 256 tokens of zeros. It is stopped before it uses its VAE."""
    clip = made(file.with_name("clip_l.safetensors"), write_clip_l)
    vae = made(file.with_name("vae.safetensors"), write_vae, "flux")
    return partial(sd_cpp.time_step, program, pixels, "--diffusion-model", file, "--clip_l", clip, "--vae", vae)


def step_rows(family: Family, pixels: int, times: dict[Side, Samples], outputs: Path) -> Rows:
    saved = {path.name: torch.load(path) for path in outputs.iterdir()}
    for side, own in times.items():
        row = {"Model": family, "Pixels": pixels, "Side": side, "Seconds": own}
        for other in "release", "diffusers", "sd.cpp":
            if other in times:
                row[f"Speed over {other}"] = at_least(times[other] / own, STEP_TARGETS.get((pixels, side, other)))
        if (want := saved.get("release")) is not None:
            row["Difference"] = float(saved[side].dist(want) / want.norm()) if side in saved else None
        yield row


def step(
    folder: Path,
    *,
    families: Sequence[Family] = get_args(Family),
    pixels: Sequence[int] = (512, 1024),
    sides: Sequence[Side] = ("eager", "compiled", "release", "diffusers", "sd.cpp"),
    release: Path | None = None,
    sd_cli: Path | None = None,
    dtype: DType = "float32",
    rounds: int = 3,
) -> Rows:
    """One denoising step of three blocks in Q4_K, beside a previous release, diffusers and stable-diffusion.cpp.

    Every family gets Flux's tokens: 256 of text, and one for each 16 x 16 pixels. "full" is eager with that precision,
    the release runs eager, and the difference is from its output. Each side has a process of its own. Those of
    --release and --sd-cli need the flag, and the latter runs only Flux.
    """
    pythons = {side: None for side in sides if side not in ("release", "sd.cpp")}
    pythons |= {"release": Python.at(release)} if release and "release" in sides else {}
    with ExitStack() as stack:
        workers = {side: stack.enter_context(Worker(python)) for side, python in pythons.items()}
        scratch, outputs = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))

        def call(side: Side, family: Family, file: Path, size: int) -> float:
            inputs = made(scratch / f"{family}-{size}.pt", write_inputs, family, size, dtype)
            return workers[side](time_step, side, family, file, dtype, inputs, outputs / side)

        for family in families:
            file = step_file(folder, family)
            for size in pixels:
                for side in workers:
                    call(side, family, file, size if side == "compiled" else WARM_UP_PIXELS)
                calls = {side: partial(call, side, family, file, size) for side in workers}
                if sd_cli and "sd.cpp" in sides and family == "flux":
                    calls["sd.cpp"] = sd_cpp_step(sd_cli, file, size)
                yield from step_rows(family, size, alternate(calls, rounds, pause=0.2), outputs)


def decode(model: Any, latents: torch.Tensor) -> dict:
    reset_peak_resident()
    before, watch = memory().resident, Stopwatch()
    image = model.decode(latents).sample
    return {"seconds": watch.elapsed(), "GB": (peak_resident() - before) / 1e9, "image": image}


@torch.no_grad()
def vae(*, names: Sequence[VaeName] = ("flux2", "qwen"), pixels: int = 512, frames: int = 1, rounds: int = 3) -> Rows:
    """Decoding in float32, with the VAE as `load_pipeline` leaves it and with diffusers' own.

    Memory is what the call adds at its peak. --frames counts a video's latent frames.
    """
    for name in names:
        speed_up_decoder(ours := copy.deepcopy(theirs := random_vae(name)))
        side, time = pixels // theirs.config.get("scale_factor_spatial", 8), [frames] * ("z_dim" in theirs.config)
        latents = torch.randn(1, latent_channels(theirs.config), *time, side, side)
        sides = {"ours": partial(decode, ours, latents), "diffusers": partial(decode, theirs, latents)}
        runs = alternate(sides, rounds)
        want = runs["diffusers"][0]["image"]
        for who, own in runs.items():
            yield {
                "VAE": name,
                "": who,
                "Seconds": own.field("seconds"),
                "Speed": runs["diffusers"].field("seconds") / own.field("seconds"),
                "Peak GB": own.field("GB"),
                "Difference": float(own[0]["image"].dist(want) / want.norm()),
            }


def load_flux(file: str, config: str, ours: bool) -> dict:
    before, watch = memory().private, Stopwatch()
    if ours:
        model = load_transformer(file, device="cpu", dtype=torch.bfloat16)
    else:
        model = stock(FLUX, file, config, torch.bfloat16)
    figures = {"Seconds": watch.elapsed(), "Private GB": (memory().private - before) / 1e9}
    return figures | {"Blocks": len(model.transformer_blocks) + len(model.single_transformer_blocks)}


def transformer(file: Path, *, rounds: int = 3) -> Rows:
    """Loading 6.8 GB of FLUX.1-dev's shapes with `load_transformer`, and with diffusers.

    Each run is a new process, with the file in the page cache and the imports done. Memory is what loading leaves.
    """
    model = empty_transformer(FLUX, {"guidance_embeds": True})
    made(file, write_transformer, model)
    with tempfile.TemporaryDirectory() as config:
        model.save_config(config)
        load = partial(in_new_process, load_flux, file, config)
        runs = alternate({"load_transformer": partial(load, True), "diffusers": partial(load, False)}, rounds)
    for name, own in runs.items():
        ours, figures = name != "diffusers", {heading: own.field(heading) for heading in own[0]}
        speed = at_least(runs["diffusers"].field("Seconds") / figures["Seconds"], 5 if ours else None)
        yield {"": name, **figures, "Private GB": at_most(figures["Private GB"], 0.5 if ours else None), "Speed": speed}


@torch.no_grad()
def encode(file: str, tokens: int, dtype: str) -> dict:
    from transformers import T5EncoderModel  # noqa: F401  # It is imported on first use, which is not to be counted.

    before, watch = memory(), Stopwatch()
    encoder, tokenizer = load_text_encoder(file, device="cpu", dtype=getattr(torch, dtype))
    figures = {"Loading, s": watch.lap()}
    given = tokenizer("A cat on a mat", padding="max_length", max_length=tokens, return_tensors="pt")
    if not encoder(given.input_ids)[0].isfinite().all():
        raise ArithmeticError("The hidden states are not finite.")
    figures |= {"Encoding, s": watch.lap(), "Peak GB": (peak_resident() - before.resident) / 1e9}
    return figures | {"Private GB afterwards": (memory().private - before.private) / 1e9}


def text_encoder(file: Path, *, tokens: int = 512, dtype: DType = "float32", blocks: int = 24) -> Rows:
    """The memory to load 2.8 GB of T5-XXL's shapes and encode a prompt, which Flux pads to 512 tokens.

    It is a new process's peak beyond its imports, with the mapped pages counted.
    """
    made(file, write_t5, blocks)
    figures, size = in_new_process(encode, file, tokens, dtype), file.stat().st_size / 1e9
    yield {"File, GB": size, **figures, "Peak over the file": at_most(figures["Peak GB"] / size, 1.2)}


if __name__ == "__main__":
    raise SystemExit(main(step, vae, transformer, text_encoder))
