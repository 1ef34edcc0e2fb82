"""Tensors from safetensors files, read one at a time. Nothing pickled is ever opened."""

import json
from functools import partial
from pathlib import Path

from gguf import GGMLQuantizationType
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mllama_gguf.loaders.sources.folder import Folder, is_pointer
from mllama_gguf.loaders.tensors import StoredTensor, mapped_bytes

PICKLED = ".bin", ".pt", ".pth", ".ckpt"
_OF_BITSANDBYTES = ".absmax", ".quant_map", ".SCB", ".bitsandbytes__nf4", ".bitsandbytes__fp4"


def shard_names(folder: Folder, stem: str) -> list[str]:
    """The files of `stem.safetensors` or of its shards. None is fetched."""
    single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    if single in folder.names:
        return [single]
    if index in folder.names:
        places = folder.json(index).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise ValueError(f"{folder.label}: {index} lists no weights.")
        shards = sorted(set(map(str, places.values())))
        if missing := [name for name in shards if name not in folder.names]:
            raise FileNotFoundError(f"{folder.label} lacks the shard {missing[0]}, which {index} lists.")
        return shards
    if any(name.startswith(f"{stem}-") and name.endswith(".safetensors") for name in folder.names):
        raise FileNotFoundError(f"{folder.label} has shards, but lacks their list, {index}.")
    if pickled := [name for name in folder.names if name.endswith(PICKLED) and name != "training_args.bin"]:
        raise ValueError(
            f"{folder.label} has only pickled weights ({pickled[0]}), which could run any code and are never loaded. "
            "If you trust them, load them with transformers or peft and save them again as safetensors."
        )
    raise FileNotFoundError(f"{folder.label} has no {single}.")


def open_tensors(
    folder: Folder, shards: list[str], *, mapped: bool, unused: tuple[str, ...] = ()
) -> dict[str, StoredTensor]:
    """A `mapped` tensor is quicker to read once, but holds its file open, and changes if that does.

    Tensors of integers are left out if their names have one of the endings in `unused`.
    """
    tensors: dict[str, StoredTensor] = {}
    for path in map(folder.fetch, shards):
        for name, (dtype, shape, span) in _header(path).items():
            if name in tensors:
                raise ValueError(f"{path}: the tensor {name:.200} is in another shard too.")
            if dtype in ("U8", "I64") and name.endswith(unused):
                continue
            if dtype not in ("F32", "F16", "BF16"):
                raise ValueError(f"{path}: the tensor {name:.200} has the type {dtype}, not F32, F16 or BF16.")
            read = partial(_read, path, span, mapped)
            tensors[name] = StoredTensor(read, GGMLQuantizationType[dtype], shape)
    return tensors


def _read(path: Path, span: range, mapped: bool) -> Tensor:
    data = mapped_bytes(path, span.start, len(span))
    return data if mapped else data.clone()


def already_quantized(where: object, method: object) -> ValueError:
    return ValueError(
        f"{where}: this checkpoint is quantized with {method!s:.40}. Convert the 16-bit model instead. For a "
        "fine-tune of a quantized model, give its 16-bit base as the source and the adapter with --lora."
    )


def _header(path: Path) -> dict[str, tuple[str, tuple[int, ...], range]]:
    """Each tensor's type, shape and bytes. safetensors checks them, but does not tell where the bytes are."""
    with path.open("rb") as file:
        if is_pointer(file.read(64)):
            raise ValueError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
        try:
            with safe_open(path, "pt", backend="pread") as checked:
                names = checked.keys()
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short ({error}). Download it again.") from None
        file.seek(0)
        entries, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    if any(name.endswith(_OF_BITSANDBYTES) for name in names):
        raise already_quantized(path, "bitsandbytes")
    return {
        name: (entry["dtype"], tuple(entry["shape"]), range(*(start + offset for offset in entry["data_offsets"])))
        for name, entry in zip(names, map(entries.get, names), strict=True)
    }
