"""Reads a LoRA adapter in llama.cpp's GGUF form, which is also how Ollama stores one."""

import math
from pathlib import Path

from mllama_gguf.loaders.adapter import Adapter, Rename, Update
from mllama_gguf.loaders.files import open_gguf
from mllama_gguf.loaders.sources import HubOptions, Source, SourceLike
from mllama_gguf.paths import typed_path


def read_adapter(
    source: SourceLike, rename: Rename, hub: HubOptions, subfolder: str | None = None, name: str | None = None
) -> Adapter:
    """A GGUF file, or else what `Adapter.read` takes."""
    path = typed_path(source) / (subfolder or "") / (name or "")
    if path.suffix.lower() == ".gguf":
        return read_gguf_adapter(path)
    return Adapter.read(source, rename, hub, subfolder, name)


def read_gguf_adapter(path: Path) -> Adapter:
    file = open_gguf(Source(path), disable_mmap=True)
    keys, tensors = file.metadata, file.tensors
    if keys.values.get("general.type") != "adapter" or keys.values.get("adapter.type") != "lora":
        raise keys.error("this is not a LoRA adapter")
    if "adapter.alora.invocation_tokens" in keys.values:
        raise keys.error("this is an activated LoRA, and only plain LoRA is supported")
    architecture = keys.get("general.architecture", str)
    if f"{architecture}.attention.head_count" in keys.values:
        raise keys.error(
            "Ollama converted this adapter, and reordered the wrong matrices of q and k. Load the base model, and the "
            "PEFT folder that the adapter came from"
        )
    if not math.isfinite(alpha := keys.get("adapter.lora.alpha", float, 0.0)):
        raise keys.error(f"adapter.lora.alpha is {alpha}")

    adapter = Adapter(str(path), keys.get("general.base_model.0.name", str, ""), architecture=architecture)
    for name in dict.fromkeys(name.removesuffix(".lora_a").removesuffix(".lora_b") for name in tensors):
        adapter.in_file_order.add(name)
        if name in tensors:
            adapter.whole[name] = tensors[name]
            continue
        pair = [tensors[side].floats() for side in (f"{name}.lora_b", f"{name}.lora_a") if side in tensors]
        if name == "token_embd.weight" and len(pair) == 2:  # Its first matrix is a table too.
            pair = [pair[1], pair[0].t()]
        if [each.ndim for each in pair] != [2, 2] or not 0 < pair[0].shape[1] == len(pair[1]):
            raise keys.error(f"the two matrices of {name:.200} are not a pair")
        if not all(each.isfinite().all() for each in pair):
            raise keys.error(f"the matrices of {name:.200} hold a NaN or an infinity")
        adapter.updates[name] = Update(pair[0], pair[1], alpha / len(pair[1]) if alpha else 1.0)
    if not adapter.updates:
        raise keys.error("this adapter holds no LoRA matrices")
    return adapter
