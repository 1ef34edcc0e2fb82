"""From a Hugging Face checkpoint or a GGUF file to one GGUF file, a tensor at a time."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType
from tqdm.auto import tqdm

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders import FileOptions, SourceLike, atomic, one_snapshot
from mllama_gguf.loaders.adapter import Adapter, Update
from mllama_gguf.loaders.gguf_adapter import read_adapter, read_gguf_adapter
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.loaders.sources.folder import Folder
from mllama_gguf.loaders.writer import write_gguf
from mllama_gguf.mllama.adapter_rows import with_hf_rows
from mllama_gguf.mllama.convert import mixes
from mllama_gguf.mllama.convert.features import VisionFeatures, check_vision_features
from mllama_gguf.mllama.convert.plan import (
    ConversionPlan,
    find,
    from_folder,
    from_gguf,
    with_gates_applied,
    with_rows_ordered,
)
from mllama_gguf.mllama.convert.tensors import encoded
from mllama_gguf.mllama.convert.vocabulary import chat_template
from mllama_gguf.mllama.hf_layers import order_varies
from mllama_gguf.mllama.lora import fitted
from mllama_gguf.mllama.names import adapter_tensor
from mllama_gguf.packing.lora import check_scale
from mllama_gguf.paths import naming, typed_path
from mllama_gguf.quant.ggml_types import QuantType
from mllama_gguf.quant.quantizing import FLOATS, WRITABLE


@one_snapshot()
def convert_checkpoint(
    source: SourceLike,
    out: str | os.PathLike[str],
    *,
    type: str | None = None,
    vision_type: str | None = None,
    vision_features: VisionFeatures | None = None,
    lora: SourceLike | None = None,
    lora_scale: float = 1.0,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write one GGUF file that this package and Ollama 0.20.7 run, and return its path. A failure leaves no file.

    Args:
        source: A Hugging Face folder or repository of an `mllama` or a `llama`, in safetensors. Or any source of
            `MllamaPipeline.from_single_file`, or a saved pipeline.
        out: The file to write.
        type: F16, BF16, Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0, Q3_K_M or Q2_K. Without it, a GGUF source's weights are
            copied untouched.
        vision_type: One of the same, for the vision tower. By default F16, or what a GGUF source has.
        vision_features: Which the weights were trained on: "meta", or "transformers" for its versions from 4.56 on.
            By default, those of the version that saved the checkpoint, or what a GGUF source has.
        lora: A PEFT adapter's folder or repository, or a GGUF adapter, to merge in.
        lora_scale: What the adapter's effect is multiplied by.
        overwrite: Replace `out` if it exists.
        options: `projector`, `layout` and the Hub's keywords, as for `from_single_file`.
    """
    path, files = typed_path(out), FileOptions.parse(**options)
    mix = None if type is None else mixes.mix_named(type, "type")
    vision_mix = None if vision_type is None else mixes.mix_named(vision_type, "vision_type")
    check_vision_features(vision_features)
    check_scale(lora_scale)
    if lora is None and lora_scale != 1:
        raise ValueError("A LoRA scale was given, but no adapter.")
    if os.fspath(out).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{out} names a folder. Name the GGUF file to write.")
    _check_vacant(path, overwrite)

    atomic.sweep(path.parent)
    with atomic.staging(path.parent) as stage:
        adapter = None if lora is None else read_adapter(lora, adapter_tensor, replace(files.hub, revision=None))
        if not isinstance(found := find(source, files, with_adapter=lora is not None), Folder):
            plan = from_gguf(found, files, vision_features)
        elif mix is None:
            raise ValueError(f"A Hugging Face checkpoint needs a --type: one of {', '.join(mixes.MIXES)}.")
        elif files.projector is not None or files.layout is not None:
            raise ValueError(f"A projector or a layout is for a GGUF source, and {found.label} is not one.")
        else:
            plan, vision_mix = from_folder(found, vision_features), vision_mix or "F16"
        if plan.model.v is None and vision_type is not None:
            raise ValueError("A vision type was given, but the source has no vision tower.")
        if plan.model.v is None and vision_features is not None:
            raise ValueError("Vision features were given, but the source has no vision tower.")
        if plan.model.v is None and plan.model.text_config.cross_layers and files.projector is None:
            warn_of_loss(f"No projector was found for {source}, so {path.name} takes no images. --projector names one.")
        if plan.adapter:
            if adapter:
                raise ValueError(f"{source} has an adapter of its own. Convert it first, and then merge in the other.")
            adapter = read_gguf_adapter(plan.adapter)
        stored = {name: tensor.qtype for name, tensor in plan.tensors.items()}
        updates = {} if adapter is None else _adopt(plan, adapter, lora_scale)
        types = _types(plan, stored, mix, vision_mix, updates)
        atomic.check_room(path.parent, sum(replace(plan.tensors[name], qtype=types[name]).nbytes for name in types))
        with naming(path):
            _write(stage / "model", plan, types, updates, mix)
        _check_vacant(path, overwrite)
        atomic.replace(stage / "model", path)
    return path


def _check_vacant(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the GGUF file to write.")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Name another file, or pass --overwrite.")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a pipe or a device. Name the GGUF file to write.")


def _adopt(plan: ConversionPlan, adapter: Adapter, scale: float) -> dict[str, Update]:
    """Put the adapter's whole tensors and its template into the plan, and return the updates for the rest."""
    adapter = with_hf_rows(adapter, plan.model)
    if not plan.from_gguf and any(map(order_varies, adapter.in_file_order)):
        raise ValueError(
            f"{adapter.label} has the rows of q and k as in the GGUF file that it was trained over. Load it over that "
            "file, and write it with save_lora_weights."
        )
    updates = fitted(adapter, plan.model, plan.keys)
    if {"token_embd.weight", "output.weight"} & {*updates, *adapter.whole}:  # Tied matrices now differ.
        plan.tensors.setdefault("output.weight", plan.tensors["token_embd.weight"])
    for name, tensor in (adapter.copies | adapter.whole).items():
        if name in plan.tensors:
            is_ordered = name in adapter.in_file_order
            ordered = tensor if is_ordered else with_rows_ordered(name, tensor, plan.model, plan.keys)
            plan.tensors.update(with_gates_applied(name, ordered))
    template = adapter.folder and chat_template(adapter.folder)
    if template and template != plan.keys.get("tokenizer.chat_template"):
        warn_of_loss(f"{adapter.label} has its own chat template, which is used in place of the model's.")
        plan.keys["tokenizer.chat_template"] = template
    return {name: update._replace(scaling=update.scaling * scale) for name, update in updates.items()}


def _types(
    plan: ConversionPlan,
    stored: Mapping[str, QuantType],
    mix: str | None,
    vision_mix: str | None,
    updates: Mapping[str, Update],
) -> dict[str, QuantType]:
    """`stored` has the types in the source, from before an adapter replaced any tensor."""
    types, fallbacks, twice = {}, Counter[str](), 0
    for name, tensor in plan.tensors.items():
        if len(tensor.shape) == 1:
            wanted: QuantType = GGMLQuantizationType.F32
        elif is_vision(name) and vision_mix:
            wanted = mixes.vision_type(name, vision_mix)
        elif not is_vision(name) and mix:
            wanted = mixes.text_type(name, mix, plan.model.text_config, tied="output.weight" not in plan.tensors)
        else:
            wanted = stored.get(name, stored["token_embd.weight"])  # An output that was tied has no type of its own.
            if wanted not in WRITABLE and (name in updates or wanted != tensor.qtype):
                wanted = GGMLQuantizationType.Q8_0
        types[name] = qtype = mixes.fitting(wanted, tensor.shape[-1])
        if qtype != wanted:
            fallbacks[f"{wanted.name} to {qtype.name}"] += 1
        twice += tensor.qtype not in FLOATS and qtype not in FLOATS and (qtype != tensor.qtype or name in updates)
    if fallbacks:
        counts = ", ".join(f"{count} from {change}" for change, count in fallbacks.items())
        warn_of_loss(f"Some matrices have rows that their type's blocks do not divide, and fall back: {counts}.")
    if twice:
        warn_of_loss(f"{twice} matrices are quantized a second time, which adds error. The 16-bit model would not.")
    return types


def _write(
    path: Path,
    plan: ConversionPlan,
    types: Mapping[str, QuantType],
    updates: Mapping[str, Update],
    mix: str | None,
) -> None:
    keys = plan.keys | {"general.quantization_version": GGML_QUANT_VERSION}
    if mix:
        keys = {key: value for key, value in keys.items() if not key.startswith("quantize.")}
        keys["general.file_type"] = mixes.file_type(mix)
    # Vectors come first: they cost nothing, and a training run that failed shows in them too.
    ordered = dict(sorted(plan.tensors.items(), key=lambda item: len(item[1].shape) > 1))
    total = sum(math.prod(tensor.shape) for tensor in ordered.values())
    with tqdm(total=total, desc="Converting", unit=" weights", unit_scale=True) as bar:
        tensors = {
            name: encoded(plan.source_name(name), tensor, types[name], updates.get(name), bar.update)
            for name, tensor in ordered.items()
        }
        write_gguf(path, keys, tensors, wide=False)
