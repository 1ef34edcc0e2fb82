"""What `mllama-gguf inspect` reports about a checkpoint. It loads no model."""

from dataclasses import asdict
from typing import Any

import torch
from gguf import GGMLQuantizationType

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import StoredTensor
from mllama_gguf.mllama.checkpoint import Checkpoint
from mllama_gguf.mllama.config import TextConfig, VisionConfig
from mllama_gguf.mllama.model import MllamaModel, empty_model, tensor_errors
from mllama_gguf.mllama.prompter import Prompter
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.quant import gpu, library
from mllama_gguf.quant.layers import use_native

REPORT_VERSION = 1  # Fields may be added within a version, and none removed or changed.
_KERNELS = {
    "native": "native CPU kernels",
    "triton": "Triton kernels",
    "dense": "torch's matmul",
    "torch": "plain operators",
}
Report = dict[str, Any]


def describe(checkpoint: Checkpoint, options: LoadOptions, max_length: int) -> Report:
    """A report that JSON can hold. `errors` keep the model from loading; `missing` things only limit it."""
    keys, files = checkpoint.metadata, {"model": checkpoint.text}
    if checkpoint.vision is not None and checkpoint.vision is not checkpoint.text:
        files["projector"] = checkpoint.vision
    tensors = {name: tensor for file in files.values() for name, tensor in file.tensors.items()}

    errors: list[GGUFError] = []
    text = vision = None
    missing = []
    if checkpoint.architecture == "mllama" and checkpoint.vision is None:
        missing.append(f"A projector. {checkpoint.why_no_images}")
    try:
        model = empty_model(MllamaModel, checkpoint)
        text, vision = model.text_config, model.v and model.v.config
        errors += tensor_errors(model, checkpoint)
        missing += _template_faults(Prompter(checkpoint))
    except GGUFError as error:
        errors.append(error)

    name = keys.values.get("general.name")
    return {
        "version": REPORT_VERSION,
        "name": name if isinstance(name, str) else None,
        "architecture": checkpoint.architecture,
        "layout": _layout(checkpoint),
        "layout_is_a_guess": checkpoint.layout.guessed,
        "files": [
            {"role": role, "path": str(path), "bytes": path.stat().st_size}
            for role, file in files.items()
            for path in file.paths
        ],
        "text": text and _fields(text, "rope_frequencies"),
        "vision": vision and _fields(vision, "alike_empty_tiles"),
        "defaults": checkpoint.defaults(),
        "device": str(options.device),
        "dtype": str(options.dtype).removeprefix("torch."),
        "types": _types(list(tensors.values()), options),
        "memory": text and _memory(list(tensors.values()), text, vision, options, max_length),
        "missing": missing,
        "errors": [str(error) for error in errors],
        "tensors": [
            {"name": name, "shape": tensor.shape, "type": tensor.qtype.name, "bytes": tensor.nbytes}
            for name, tensor in tensors.items()
        ],
    }


def _template_faults(prompter: Prompter) -> list[str]:
    try:
        prompter.from_messages([{"role": "user", "content": "Hello"}], [], None)
    except ValueError as error:
        return [f"A chat template that works. {error}"]
    return [] if prompter.template else ["A chat template. Llama 3's format is used."]


def _fields(config: TextConfig | VisionConfig, without: str) -> Report:
    return {name: value for name, value in asdict(config).items() if name != without}


def _layout(checkpoint: Checkpoint) -> Report | None:
    if checkpoint.architecture != "mllama":
        return None
    layout = checkpoint.layout
    if layout.writer != "ollama":
        return {"name": layout.writer, "gates": "settled", "rows": "settled"}
    if layout.old_names or checkpoint.vision is not checkpoint.text:
        name = "two-files"
    else:
        name = "ollama-0.7.0" if layout.raw_gates else "ollama-0.7.1"
    return {
        "name": name,
        "gates": "raw-gates" if layout.raw_gates else "tanh-gates",
        "rows": "interleaved-rows" if layout.interleaved_rows else "plain-rows",
    }


def _types(tensors: list[StoredTensor], options: LoadOptions) -> list[Report]:
    rows = []
    for qtype in {tensor.qtype for tensor in tensors}:
        sizes = [tensor.nbytes for tensor in tensors if tensor.qtype == qtype]
        kernel, why = "native", None
        if qtype == GGMLQuantizationType.F32:
            kernel = "dense"
        elif options.kernels == "torch":
            kernel, why = "torch", "they were turned off"
        elif options.device.type != "cpu":
            why = gpu.why_unavailable(qtype, options.device)
            kernel = "torch" if why else "triton"
        elif why := library.why_unavailable(qtype):
            kernel = "torch"
        rows.append({"type": qtype.name, "tensors": len(sizes), "bytes": sum(sizes), "kernel": kernel, "why": why})
    return sorted(rows, key=lambda row: (-row["bytes"], row["type"]))


def _memory(
    tensors: list[StoredTensor], text: TextConfig, vision: VisionConfig | None, options: LoadOptions, max_length: int
) -> Report:
    """In bytes. What a forward pass allocates for a moment comes on top."""
    per_token = text.token_bytes(options.dtype)
    compact = options.device.type == "cpu" and use_native(options.kernels)
    image_tokens = vision.max_tiles * vision.tile_tokens if vision else 0
    image = image_tokens * text.image_token_bytes(torch.float16 if compact else options.dtype)
    weights = sum(tensor.nbytes for tensor in tensors)
    return {
        "weights": weights,
        "cache_per_token": per_token,
        "max_length": max_length,
        "cache": per_token * max_length,
        "image": image,
        "total": weights + per_token * max_length + image,
    }


def render(report: Report) -> str:
    """The report for people, without the list of tensors."""
    rows = [(file["role"].title(), f"{file['path']} ({_size(file['bytes'])})") for file in report["files"]]
    rows.append(("Architecture", report["architecture"] + (f", named {report['name']!r:.200}" * bool(report["name"]))))
    if layout := report["layout"]:
        guess = ", a guess" * report["layout_is_a_guess"]
        rows.append(("Layout", "{name} ({gates}, {rows})".format_map(layout) + guess))
    if text := report["text"]:
        cross = f" ({len(text['cross_layers'])} cross-attention)" * bool(text["cross_layers"])
        shapes = "width {width}, feed-forward {ffn_width}, {heads} heads ({kv_heads} for keys) of {head_size}"
        tied = ", tied output" * text["tied_output"]
        rows.append(
            ("Text", f"{text['layers']} layers{cross}, {shapes.format_map(text)}, {text['vocab_size']} tokens{tied}")
        )
    if vision := report["vision"]:
        shapes = "{layers} + {global_layers} layers, width {width}, up to {max_tiles} tiles of {tile_size} pixels"
        rows.append(("Vision", shapes.format_map(vision)))
    if defaults := report["defaults"]:
        rows.append(("Defaults", ", ".join(f"{name}={value!r:.200}" for name, value in defaults.items())))
    for row in report["types"]:
        kernel = _KERNELS[row["kernel"]]
        why = f" (no fast kernels: {row['why']})" * bool(row["why"])
        rows.append((row["type"], f"{row['tensors']:4} tensors, {_size(row['bytes']):>9}, {kernel}{why}"))
    if memory := report["memory"]:
        parts = f"weights {_size(memory['weights'])}, cache {_size(memory['cache'])} at {memory['max_length']} tokens"
        parts += f", a full-size image {_size(memory['image'])}" * bool(memory["image"])
        rows.append(("Memory", f"{_size(memory['total'])} on {report['device']} in {report['dtype']}: {parts}"))
    rows += [("Missing", what) for what in report["missing"]]
    rows += [("Error", error) for error in report["errors"][:20]]
    if len(report["errors"]) > 20:
        rows.append(("Error", f"And {len(report['errors']) - 20} more, which --json lists."))
    if not report["missing"] and not report["errors"]:
        rows.append(("Missing", "Nothing."))
    return "\n".join(f"{label:14}{value}" for label, value in rows)


def _size(count: int) -> str:
    unit, factor = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / factor:.2f} {unit}"
