"""Writes an export's folder, all or nothing."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from mllama_gguf._version import VERSION
from mllama_gguf.export import manifest
from mllama_gguf.export.driver import Sizes, drive, placed_images, slots_per_image
from mllama_gguf.export.programs import Decode, Encode, Prefill
from mllama_gguf.export.samples import Recorder
from mllama_gguf.export.targets.base import Target
from mllama_gguf.loaders import Metadata
from mllama_gguf.loaders.atomic import check_room, staging
from mllama_gguf.paths import naming
from mllama_gguf.pipeline import MllamaPipeline
from mllama_gguf.processing.prompt import Prompt
from mllama_gguf.terminal import phase


def write(
    out: Path, pipe: MllamaPipeline, prompts: Sequence[Prompt], sizes: Sizes, target: Target, head: manifest.Manifest
) -> None:
    """`head` has the manifest's first keys."""
    with staging(out) as stage, naming(out):
        state_bytes = 4 * sum(map(math.prod, sizes.state_shapes(pipe.model).values()))
        check_room(out, sum(weight.nbytes for weight in pipe.model.parameters()) + 2 * state_bytes)
        _fill(stage, pipe, prompts, sizes, target, head)
        for path in sorted(stage.iterdir(), key=lambda path: path.name == manifest.NAME):
            path.rename(out / path.name)


def _fill(
    folder: Path, pipe: MllamaPipeline, prompts: Sequence[Prompt], sizes: Sizes, target: Target, head: manifest.Manifest
) -> None:
    model, prompter = pipe.model, pipe.processor.prompter
    tokenizer = prompter.tokenizer
    kinds = (Encode, Prefill, Decode) if sizes.images_per_row else (Prefill, Decode)
    programs = {kind.name: kind(model, sizes.ranges(model)) for kind in kinds}
    recorder = Recorder(folder, programs)
    with phase("Running the model for the samples"):
        steps = drive(recorder, model, sizes, prompts)
        steps.send(next(steps).argmax(-1).tolist())
    if sizes.images_per_row:
        for sample, (_, places) in zip(recorder.samples["encode"], placed_images(model, sizes, prompts), strict=True):
            sample["places"] = [{"row": row, "start": start} for row, start in places]

    with phase("Writing the weights"):
        tokenizer.standalone(Metadata(tokenizer.path, prompter.keys)).save(str(folder / manifest.TOKENIZER))
        try:
            save_file({k: v for each in programs.values() for k, v in each.weights.items()}, folder / manifest.WEIGHTS)
        except SafetensorError as error:
            raise OSError(f"Could not write {manifest.WEIGHTS}: {error}") from error
        shutil.copymode(folder / manifest.TOKENIZER, folder / manifest.WEIGHTS)  # It comes readable by its owner alone.

    entries, imports = {}, set()
    for name, program in programs.items():
        with phase(f"Exporting {name}"):
            traced = program.trace(*recorder.examples[name])
            if any(getattr(node.target, "namespace", None) == "mllama_gguf" for node in traced.graph.nodes):
                imports.add("mllama_gguf.quant")
            entry = manifest.program_entry(program, *recorder.examples[name], recorder.samples[name])
            entries[name] = {"file": target.add(folder, program, traced)} | entry

    body = head | {
        "imports": sorted(imports),
        "written_by": {"mllama-gguf": VERSION, "torch": version("torch")},
        "sizes": asdict(sizes),
        "ranges": sizes.ranges(model),
        "slots_per_image": slots_per_image(model) if sizes.images_per_row else 0,
        "stop_ids": sorted(tokenizer.stop_ids),
        "state": manifest.state_entry(recorder.examples["decode"][1]),
        "programs": entries,
        "weights": {k: v for program in programs.values() for k, v in manifest.weights_entry(program).items()},
    }
    with phase("Finishing"):
        target.finish(folder, body)
        manifest.write(folder, body)
