"""Times a diffusion transformer's denoising step, on made-up inputs."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from mllama_gguf.apps.bench.report import (
    REPORT_VERSION,
    Report,
    model_setting,
    peak_gpu_memory,
    peak_memory,
    reset_peak_gpu_memory,
    table,
)
from mllama_gguf.diffusion import load_transformer, make_compilable
from mllama_gguf.diffusion.inputs import TEXT_TOKENS, TOKEN_PIXELS, Inputs, step_inputs
from mllama_gguf.diffusion.loader import Config
from mllama_gguf.loaders import SourceLike
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.quant import gpu
from mllama_gguf.quant.layers import Precision

PIXELS = 1024
_PRECISIONS: dict[Precision, str] = {"auto": "Step", "full": "Step, full precision"}  # With their labels.
_ROUNDS, _ENOUGH_SECONDS = 5, 20  # On a CPU, one step can take minutes.


@torch.no_grad()
def _time_step(model: Any, inputs: Inputs, device: torch.device) -> float:
    start = time.perf_counter()
    model(**inputs)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def _time_steps(model: Any, inputs: Inputs, device: torch.device) -> Report:
    """The first step reads the weights, and compiles and tunes the kernels."""
    first = _time_step(model, inputs, device)
    reset_peak_gpu_memory()
    times: list[float] = []
    while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
        times.append(_time_step(model, inputs, device))
    return {"seconds": statistics.median(times), "first_seconds": first, "peak_gpu_memory": peak_gpu_memory()}


def measure(
    source: SourceLike,
    *,
    compiled: bool,
    say: Callable[[str], None],
    pixels: int = PIXELS,
    config: Config | None = None,
    **options: Any,
) -> Report:
    """`options` are `device`, `dtype` and `kernels`, with a pipeline's defaults: a GPU, if there is one."""
    chosen = LoadOptions.parse(**options)
    model = load_transformer(source, config=config, device=chosen.device, dtype=chosen.dtype, kernels=chosen.kernels)
    inputs = step_inputs(model, pixels, chosen.device, chosen.dtype)
    if compiled:
        model.compile_repeated_blocks(dynamic=False)
    steps = {}
    for precision in _PRECISIONS:
        say(f"Steps with precision={precision!r}")
        steps[precision] = _time_steps(
            make_compilable(model, chosen.kernels, precision=precision), inputs, chosen.device
        )
    return {
        "version": REPORT_VERSION,
        "kind": "diffusion",
        **model_setting(model, chosen.dtype),
        "diffusers": diffusers.__version__,
        "compiled": compiled,
        "model": type(model).__name__,
        "pixels": pixels,
        "image_tokens": (pixels // TOKEN_PIXELS) ** 2,
        "text_tokens": TEXT_TOKENS,
        "steps": steps,
        "int8_matrices": sum(map(gpu.has_used_int8, model.parameters())) if gpu.is_gpu(chosen.device) else None,
        "peak_gpu_memory": steps["auto"]["peak_gpu_memory"],
        "peak_memory": peak_memory(),
    }


def render(report: Report) -> str:
    size = "{pixels} x {pixels} pixels: {image_tokens} tokens, and {text_tokens} of text".format_map(report)
    times = "{seconds:.3f} s, after a first of {first_seconds:.1f} s"
    steps = [(label, times.format_map(report["steps"][precision])) for precision, label in _PRECISIONS.items()]
    if report["int8_matrices"] is not None:
        steps.append(("In int8", f"{report['int8_matrices']} matrices"))
    return table(report, [("Model", report["model"]), ("Image", size), *steps])
