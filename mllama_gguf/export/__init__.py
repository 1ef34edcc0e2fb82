"""The model as ahead-of-time programs, with real inputs to run them on and a check of the result."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from mllama_gguf.engine.client import MAX_BATCH
from mllama_gguf.engine.params import check_count
from mllama_gguf.export import manifest
from mllama_gguf.export.driver import Sizes, drive
from mllama_gguf.export.targets import target_named
from mllama_gguf.export.verify import LIMITS, compare, eager_logits
from mllama_gguf.export.writer import write
from mllama_gguf.loaders import FileOptions, SourceLike
from mllama_gguf.loaders.atomic import sweep
from mllama_gguf.mllama.prompter import Images, image_list
from mllama_gguf.packing.options import VisionPrecision, check_vision_precision
from mllama_gguf.paths import typed_path
from mllama_gguf.pipeline import MllamaPipeline, client_of
from mllama_gguf.processing.prompt import Prompt
from mllama_gguf.quant import int8
from mllama_gguf.quant.layers import Kernels, check_kernels
from mllama_gguf.terminal import phase

MAX_LENGTH = 131_072  # Llama 3's context.
_DEFAULT_LENGTH = 1024  # Less than the pipeline's, since the samples hold a whole cache.


def export_programs(
    source: SourceLike,
    out: str | os.PathLike[str],
    *,
    prompt: str | Sequence[str],
    image: Images | Sequence[Images] = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    kernels: Kernels | None = None,
    vision_precision: VisionPrecision | None = None,
    target: str | None = None,
    verify: bool = False,
    verify_only: bool = False,
    max_new_tokens: int = 16,
    **options: Any,
) -> Path:
    """Write programs that encode an image, prefill and decode, for the CPU in float32. Returns the manifest's path.

    Args:
        source: A model, as for `MllamaPipeline.from_single_file`.
        out: A folder that is empty or does not exist. A failure leaves it so.
        prompt: One or several, from which the sample inputs are made.
        image: For one prompt, its images. For several, an entry for each of the first: an image, a list or None.
        max_length: The cache's slots, for a prompt and its answer together. Default 1024.
        batch_size: The programs' fixed number of rows. Default: the number of prompts.
        kernels: With "auto", the default, the programs call our CPU kernels, except for IREE. With "torch" they
            hold only standard operators.
        vision_precision: As for `from_single_file`. With "auto", the default, `encode` may call our 8-bit kernels.
        target: "pt2", the default, for `torch.export` programs. "aoti" for AOTInductor packages, "iree" for a vmfb.
        verify: Then generate through the written files and through the eager model, and print how they compare.
        verify_only: Check the export that is already in `out`, on any prompts that fit it, and write nothing.
        max_new_tokens: The most steps that are verified.
        options: `projector`, `layout`, `disable_mmap` and the Hub's keywords, as for `from_single_file`.

    Raises:
        ValueError: An argument is unfit, or the check fails. An export that fails the check stays, to be looked into.
    """
    folder, texts = typed_path(out), [prompt] if isinstance(prompt, str) else list(prompt)
    FileOptions.parse(**options)
    check_count("max_new_tokens", max_new_tokens)
    if not texts:
        raise ValueError("An export needs a prompt, to make its sample inputs from.")
    images = _images_of_each(image, len(texts))
    if verify_only:
        if (max_length, batch_size, kernels, vision_precision, target) != (None,) * 5:
            raise ValueError("An existing export brings its own max length, batch size, kernels, precision and target.")
        old = manifest.read(folder)
        target, kernels, sizes = old["target"], old["kernels"], Sizes(*(old["sizes"][f.name] for f in fields(Sizes)))
        vision_precision = old.get("vision_precision", "full")
    else:
        sizes = _sizes(len(texts) if batch_size is None else batch_size, max_length, max(map(len, images)))
        _check_empty(folder)
    if len(texts) > sizes.batch_size:
        raise ValueError(f"There are {len(texts)} prompts, and the batch size is {sizes.batch_size}.")
    target, kernels = "pt2" if target is None else target, "auto" if kernels is None else kernels
    vision_precision = "auto" if vision_precision is None else vision_precision
    check_kernels(kernels)
    check_vision_precision(vision_precision)
    form = target_named(target)
    if not verify_only:
        form.check_tools()
    kernels = kernels if form.runs_our_kernels else "torch"
    if kernels == "torch" or not int8.is_available():
        vision_precision = "full"
    compute: dict[str, Any] = {"kernels": kernels, "vision_precision": vision_precision}

    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch.export warns about its own code.
        pipe = MllamaPipeline.from_single_file(source, device="cpu", max_length=sizes.max_length, **compute, **options)
        prompts = client_of(pipe).prompts(texts, images)
        if verify_only and bool(sizes.images_per_row) != (pipe.model.v is not None):
            raise ValueError(f"The export in {folder} is of another model: only one of the two takes images.")
        if pipe.model.v is None:
            sizes = Sizes(sizes.batch_size, sizes.max_length, images_per_row=0)
        sizes.check(prompts)
        if not verify_only:
            write(folder, pipe, prompts, sizes, form, {"target": target} | compute)
        if verify or verify_only:
            _verify(folder, pipe, prompts, sizes, max_new_tokens)
    return folder / manifest.NAME


def _images_of_each(image: Any, prompts: int) -> list[list[Any]]:
    entries = image_list(image)
    if prompts == 1:
        return [[each for entry in entries for each in image_list(entry)]]
    if len(entries) > prompts:
        raise ValueError(f"Images go to the prompts in order, and there are {len(entries)} for {prompts} prompts.")
    return [image_list(entry) for entry in entries] + [[]] * (prompts - len(entries))


def _sizes(batch_size: int, max_length: int | None, images: int) -> Sizes:
    max_length = _DEFAULT_LENGTH if max_length is None else max_length
    for name, value, most in ("batch_size", batch_size, MAX_BATCH), ("max_length", max_length, MAX_LENGTH):
        check_count(name, value)
        if value > most:
            raise ValueError(f"{name} is {value}, and the limit is {most}.")
    return Sizes(int(batch_size), int(max_length), max(images, 1))


def _check_empty(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"An export is a folder, and {folder} is a file.")
    sweep(folder)
    if folder.exists() and (first := next(folder.iterdir(), None)):
        raise FileExistsError(f"{folder} already holds files, such as {first.name}. Name a new or empty folder.")


def _verify(folder: Path, pipe: MllamaPipeline, prompts: list[Prompt], sizes: Sizes, steps: int) -> None:
    written, model = manifest.read(folder), pipe.model
    with phase("Loading the export"):
        shapes = {name: list(weight.shape) for name, weight in model.named_parameters()}
        if other := next((k for k, v in written["weights"].items() if shapes.get(k) != v["shape"]), None):
            raise ValueError(f"The export in {folder} is of another model or quantization: {other} differs.")
        manifest.check_files(folder, written)
        call = target_named(written["target"]).load(folder, written)
    client, lengths = client_of(pipe), [len(prompt.ids) for prompt in prompts]
    steps = min(steps, sizes.max_length - max(lengths))
    exported, eager = drive(call, model, sizes, prompts), eager_logits(client, prompts, steps)
    compare(exported, eager, client.prompter.tokenizer.stop_ids, LIMITS[written["kernels"]])
