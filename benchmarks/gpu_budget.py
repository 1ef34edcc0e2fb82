"""Count what the GPU's path would cost, with no GPU, and exit with 1 if a count is over its budget.

    python benchmarks/gpu_budget.py [--targets 75 86 ...] [--types Q4_K ...] [--release FOLDER_OR_PYTHON] [--verbose]

The engine runs the 11B in Q4_K_M on a four-tile image, and diffusers a step of FLUX.1-dev in Q4_K at 1024 pixels with
512 text tokens, with their kernels listed and not run. The matmuls are compiled for each target at those models'
shapes, and the worst is shown. The release, as for `against_release.py`, gives its own bytes for that step of Flux.
These are counts and not times: where there is a GPU, `on_gpu.py` overrules them.
"""

import functools
import itertools
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal
from unittest import mock

import torch
import triton
from tqdm import tqdm

import diffusion_files
import gpu_flux
import harness
from gpu_kernel_counts import INSTRUCTIONS, TOKENS, Matmul, gemm_counts, layer_matmuls, matmul_counts
from gpu_model_counts import first_run_counts, hollow_11b, step_counts
from gpu_traffic import step_bytes
from harness import Python, Rows, in_new_process, log
from machine_code import CARDS
from mllama_gguf.diffusion.inputs import step_inputs
from random_weights import write_gguf

AMPERE = 80  # Before it, Triton uses no tensor cores, so the budgets of its machine code do not apply.

Columns = dict[int, dict[str, object]]  # For each target, its cells by their rows' names.


def kernel_counts(targets: Sequence[int], types: Sequence[str], verbose: bool) -> Columns:
    jobs = list(itertools.product(targets, types, TOKENS))
    matmuls: dict[int, list[Matmul]] = {target: [] for target in targets}
    with ProcessPoolExecutor(min(multiprocessing.cpu_count(), 8), multiprocessing.get_context("spawn")) as pool:
        done = zip(jobs, [pool.submit(layer_matmuls, *job) for job in jobs], strict=True)
        for (target, *_), future in tqdm(done, "Compiling", len(jobs), leave=False, disable=verbose or None):
            matmuls[target] += future.result()
            for each in future.result() if verbose else ():
                log({"target": target, **each._asdict()})
    return {target: matmul_counts(own) | gemm_counts(target) for target, own in matmuls.items()}


def flux_counts(folder: Path, targets: Sequence[int], release: Path | None) -> Columns:
    file, inputs = folder / "flux.gguf", folder / "inputs.pt"
    with mock.patch.object(diffusion_files, "write_gguf", functools.partial(write_gguf, values=lambda *_: None)):
        gpu_flux.write_flux(file)  # All of it is a hole.
    model = diffusion_files.empty_transformer(gpu_flux.FLUX, {"guidance_embeds": True})
    torch.save(step_inputs(model, 1024, torch.device("cpu"), gpu_flux.DTYPE), inputs)
    sides = {
        "int8": step_bytes(file, inputs, targets, {}),
        'precision="full"': step_bytes(file, inputs, targets, {"precision": "full"}),
    }
    if release:
        sides["the release"] = in_new_process(step_bytes, file, inputs, targets, {}, python=Python.at(release))
    return {
        target: {f"GB that Flux's layers move, {name}": moved[index] / 1e9 for name, moved in sides.items()}
        for index, target in enumerate(targets)
    }


def _rows(columns: Columns, targets: Sequence[int]) -> Iterator[dict[str, object]]:
    for name in next(iter(columns.values()), ()):
        yield {"": name} | {f"sm_{target}": columns.get(target, {}).get(name) for target in targets}


def gpu_budget(
    *,
    targets: Sequence[int] = tuple(CARDS),
    types: Sequence[Literal[*INSTRUCTIONS]] = tuple(INSTRUCTIONS),
    release: Path | None = None,
    verbose: bool = False,
) -> Rows:
    if unknown := set(targets) - CARDS.keys():
        raise SystemExit(f"The targets are {list(CARDS)}, which leaves out {sorted(unknown)}.")
    yield {"torch": torch.__version__, "Triton": triton.__version__}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = hollow_11b(Path(folder))
        yield from ({"": name, "Any GPU": count} for name, count in step_counts(file).items())
        yield from _rows({target: first_run_counts(file, target) for target in targets}, targets)
        yield from _rows(flux_counts(Path(folder), targets, release), targets)
    yield from _rows(kernel_counts([each for each in targets if each >= AMPERE], types, verbose), targets)


if __name__ == "__main__":
    raise SystemExit(harness.main(gpu_budget))
