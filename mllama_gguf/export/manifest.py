"""`manifest.json`, which says what an export holds. `docs/export.md` lists its keys."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from mllama_gguf.export.programs import Program, Tensors
from mllama_gguf.packing.state_dict import stored_tensors

NAME, WEIGHTS, TOKENIZER = "manifest.json", "weights.safetensors", "tokenizer.json"
HEAD = {"format": "mllama-gguf-export", "format_version": 1}

Manifest = dict[str, Any]


def described(tensor: Tensor, dynamic_axes: Mapping[int, str] | None = None) -> dict[str, Any]:
    shape = [(dynamic_axes or {}).get(axis, size) for axis, size in enumerate(tensor.shape)]
    return {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch.")}


def weights_entry(program: Program) -> dict[str, Any]:
    """A packed matrix is uint8 `[rows, bytes per row]`, and has the name of its GGML type."""
    stored = stored_tensors(program.model)
    return {
        name: described(weight) | ({} if weight.is_floating_point() else {"type": stored[name].qtype.name})
        for name, weight in program.weights.items()
    }


def state_entry(state: Tensors) -> dict[str, Any]:
    text = ["prefill", "decode"]
    roles: dict[str, dict[str, Any]] = {
        "cache": {"updated_by": text},
        "image": {"updated_by": [], "filled_from": "encode"},
    }
    return {name: described(x) | {"read_by": text} | roles[name.partition(".")[0]] for name, x in state.items()}


def program_entry(program: Program, inputs: Tensors, state: Tensors, samples: list[dict[str, Any]]) -> dict[str, Any]:
    outputs = {name: {key: file[key] for key in ("shape", "dtype")} for name, file in samples[0]["expected"].items()}
    if program.name == "encode" and "tiles" in program.ranges:
        tokens = f"tiles * {program.model.tower.config.tile_tokens}"
        outputs = {name: x | {"shape": [*x["shape"][:2], tokens, x["shape"][3]]} for name, x in outputs.items()}
    return {
        "inputs": [{"name": name} | described(tensor, program.dynamic_axes(name)) for name, tensor in inputs.items()],
        "state": list(state),
        "weights": list(program.weights),
        "outputs": [{"name": name} | output for name, output in outputs.items()],
        "samples": samples,
    }


def write(folder: Path, body: Manifest) -> None:
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    text = json.dumps(HEAD | body | {"sha256": {name: _digest(folder / name) for name in files}}, indent=1)
    # A shape goes on one line. No string is touched, since JSON has no line break inside one.
    text = re.sub(r"(?<=\d,)\n\s+(?=\d)|(?<=\[)\n\s+(?=\d)|(?<=\d)\n\s+(?=\])", "", text)
    (folder / NAME).write_text(text + "\n", encoding="utf-8")


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != HEAD["format"]:
        raise ValueError(f"{path} is not the manifest of an export.")
    if (version := manifest.get("format_version")) != HEAD["format_version"]:
        raise ValueError(f"{path} is in format {version}, and this release reads {HEAD['format_version']}. Upgrade it.")
    if missing := {"target", "kernels", "sizes", "weights", "programs", "sha256"} - manifest.keys():
        raise ValueError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
    return manifest


def check_files(folder: Path, manifest: Manifest) -> None:
    """Damaged machine code would crash the process, and a few wrong weights may not show in a short answer."""
    for name, digest in manifest["sha256"].items():
        if _digest(folder / name) != digest:
            raise ValueError(f"{folder / name} is damaged: its SHA-256 is not the one in {NAME}. Export again.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
