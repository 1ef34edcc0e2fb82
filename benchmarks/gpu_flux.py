"""The Flux stages of `on_gpu.py`: a denoising step of the whole of FLUX.1-dev, in Q4_K and bfloat16.

python benchmarks/gpu_flux.py STAGE FILE DEVICE PIXELS...

FILE is written unless it is there, with its config.json beside it. The sides take turns in one process, so the GPU
holds them all: 45 GB, or 31 GB for the compiled stage. Each size's figures are sent as soon as they are there.
"""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch._dynamo.utils import counters

from denoisers import stock
from diffusion_files import empty_transformer, made, write_transformer
from gpu_stages import announce, stopwatch
from harness import alternate, emit
from mllama_gguf import load_transformer
from mllama_gguf.diffusion.inputs import step_inputs

FLUX = "FluxTransformer2DModel"
DTYPE = torch.bfloat16
ROUNDS = 5
SIDES = {"flux": ("dense", "ours", "full", "diffusers"), "flux compiled": ("dense", "ours")}


def write_flux(file: Path) -> None:
    model = empty_transformer(FLUX, {"guidance_embeds": True})
    model.save_config(file.parent)
    write_transformer(file, model)


def load(side: str, file: Path, device: torch.device) -> diffusers.ModelMixin:
    if side == "diffusers":
        return stock(FLUX, str(file), str(file.parent), DTYPE).to(device)
    options = {"ours": {}, "full": {"precision": "full"}, "dense": {"kernels": "torch"}}[side]
    model = load_transformer(file, config=file.parent, device=device, dtype=DTYPE, **options)
    if side != "dense":
        return model
    model.dequantize()
    gc.collect()  # Or the packed weights could be freed later, and taken off another side's memory.
    with torch.device("meta"):  # diffusers' own class, with none of our hooks.
        dense = getattr(diffusers, FLUX).from_config(model.config)
    dense.load_state_dict(model.state_dict(), assign=True)
    return dense.eval()


class Side:
    """Its peak memory is what its own calls have left allocated, plus the most that one of them adds."""

    def __init__(self, name: str, file: Path, device: torch.device) -> None:
        self.device, self.held = device, 0
        self.loading = self._measured(partial(load, name, file, device))
        self.model = self.loading.pop("result")

    def _measured(self, work: Callable[[], Any]) -> dict:
        if on_gpu := self.device.type == "cuda":
            before = torch.cuda.memory_allocated(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
        watch, result = stopwatch(self.device), work()
        figures = {"seconds": watch.elapsed(), "peak_bytes": None, "result": result}
        if on_gpu:
            figures["peak_bytes"] = self.held + torch.cuda.max_memory_allocated(self.device) - before
            self.held += torch.cuda.memory_allocated(self.device) - before
        return figures

    @torch.no_grad()
    def step(self, inputs: dict[str, Any]) -> dict:
        figures = self._measured(lambda: self.model(**inputs)[0].cpu())
        self.output = figures.pop("result").float()
        return figures


def compare(stage: str, file: Path, device: torch.device, sizes: Sequence[int]) -> Iterator[dict]:
    """Medians of steps that follow a first one, which compiles and tunes. `speed` is a multiple of dense's."""
    watch = stopwatch(device)
    made(file, write_flux)
    yield {"file_seconds": watch.elapsed()}
    sides, first_steps, steps = {}, {}, {}
    for name in SIDES[stage]:
        sides[name] = Side(name, file, device)
        if "compiled" in stage:
            sides[name].model.compile_repeated_blocks(dynamic=False)
        yield {"load_seconds": {name: side.loading["seconds"] for name, side in sides.items()}}

    for pixels in sizes:
        inputs = step_inputs(sides["dense"].model, pixels, device, DTYPE)
        for name, side in sides.items():
            first_steps.setdefault(pixels, {})[name] = side.step(inputs)
            yield {"first_steps": first_steps}
        runs = alternate({name: partial(side.step, inputs) for name, side in sides.items()}, ROUNDS)
        want = sides["dense"].output
        steps[pixels] = {
            name: {
                "seconds": float(own.field("seconds")),
                "speed": float(runs["dense"].field("seconds") / own.field("seconds")),
                "peak_bytes": own[-1]["peak_bytes"],
                "error": float(sides[name].output.dist(want) / want.norm()),
            }
            for name, own in runs.items()
        }
        yield {"steps": steps, "graph_breaks": list(counters["graph_break"])}


def main(stage: str, file: str, device: str, *sizes: str) -> None:
    announce(torch.device(device))
    for figures in compare(stage, Path(file), torch.device(device), [*map(int, sizes)]):
        emit(figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
