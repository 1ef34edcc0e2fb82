"""Opens what a component's source names: one file of weights, or a folder of diffusers' or transformers'."""

import os
import posixpath
import re
from pathlib import PurePath
from typing import Any

import transformers
from torch import nn

from mllama_gguf.loaders import FileOptions, Metadata, ModelFile, SourceLike, in_repository, open_model
from mllama_gguf.loaders.safetensors import PICKLED, open_tensors
from mllama_gguf.loaders.sources import Source, open_folder
from mllama_gguf.loaders.sources.folder import Folder
from mllama_gguf.loaders.sources.names import is_saved_file
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.packing.pretrained import Pretrained
from mllama_gguf.paths import typed_path

_SAFETENSORS = ".safetensors", ".sft"
_SETTINGS = ".json", ".txt", ".model", ".jinja"
# One file, a shard or the list of shards. The last has its variant at the end.
_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_)?model(?:\.(\w+))?(?:-\d+-of-\d+)?\.safetensors(?:\.index(?:\.(\w+))?\.json)?"
)


def _name(source: SourceLike) -> str:
    """Without the query that a Hub's link for downloading ends with."""
    return os.fspath(source).removesuffix("?download=true")


def names_a_file(source: SourceLike) -> bool:
    return _name(source).endswith((*_SAFETENSORS, *PICKLED))


def open_file(source: SourceLike, options: FileOptions) -> ModelFile:
    """A GGUF file, or a safetensors file as if it were one with no keys."""
    if not names_a_file(source):
        return open_model(in_repository(source, None, None), options, encoder=True)
    if (text := _name(source)).endswith(PICKLED):
        raise ValueError(f"{source} is pickled, so it could run any code and is never loaded. Use its safetensors.")
    parent, name = os.path.split(text)
    if isinstance(source, PurePath) or os.path.isdir(typed_path(parent)):  # noqa: PTH112
        folder = open_folder(typed_path(parent), None, options.hub)
    elif "://" in text:
        folder = open_folder(re.sub("/(?:blob|resolve)/", "/tree/", parent, count=1), None, options.hub)
    else:
        words = parent.split("/")
        folder = open_folder("/".join(words[:2]), posixpath.join("", *words[2:]), options.hub)
    if folder is None or name not in folder.names:
        raise FileNotFoundError(f"{source} is no file, here or on the Hub.")
    unused = "num_batches_tracked", "position_ids", "spiece_model"
    path, tensors = folder.fetch(name), open_tensors(folder, [name], mapped=not options.disable_mmap, unused=unused)
    return ModelFile([path], Metadata(path, {}), tensors, Source(path), options, None, False)


def load_folder(kind: Any, folder: Folder, options: LoadOptions, variant: str | None = None) -> Any:
    """By `kind.from_pretrained`, once the files that it needs are here. No other is fetched, and no code runs."""
    names = [name for name in folder.names if name.endswith(_SETTINGS) and ".index." not in name]
    is_auto = kind.__module__.startswith("transformers.models.auto")
    keywords: dict[str, Any] = {"trust_remote_code": False} if is_auto else {}
    if issubclass(kind, nn.Module) or kind is transformers.AutoModel:
        weights, chosen = _weights(folder, variant, packed=issubclass(kind, Pretrained))
        names, keywords = names + weights, keywords | {"dtype": options.dtype, "variant": chosen}
    if issubclass(kind, Pretrained):
        keywords |= {"kernels": options.kernels, "precision": options.precision}
        keywords |= {"disable_mmap": options.files.disable_mmap, "device": options.device}
    if not (paths := list(map(folder.fetch, names))):
        raise FileNotFoundError(f"{folder.label} has none of the files of a {kind.__name__}.")
    return kind.from_pretrained(str(paths[0].parent), **keywords)


def _weights(folder: Folder, variant: str | None, *, packed: bool) -> tuple[list[str], str | None]:
    """Their files, and their variant. As in diffusers, a component that lacks `variant` gives its usual weights."""
    if packed and (saved := list(filter(is_saved_file, folder.names))):
        return saved, None
    variants: dict[str | None, list[str]] = {}
    for match in filter(None, map(_WEIGHTS.fullmatch, folder.names)):
        variants.setdefault(match[1] or match[2], []).append(match[0])
    if (chosen := variant if variant in variants else None) not in variants:
        advice = f" Pass variant={next(iter(variants))!r}." if variants else " Pickled weights are never loaded."
        raise FileNotFoundError(f"{folder.label} lacks the model's usual safetensors files.{advice}")
    return variants[chosen], chosen
