"""Saves a model's weights as they stand, still packed, and all or nothing."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import torch
from accelerate.utils import convert_file_size_to_int
from torch import nn

from mllama_gguf.loaders import StoredTensor, atomic, saved
from mllama_gguf.loaders.sources.names import SAVED, is_saved_file
from mllama_gguf.mllama.checkpoint import Checkpoint
from mllama_gguf.packing.state_dict import stored_tensors
from mllama_gguf.paths import naming, typed_path


@dataclass(frozen=True)
class Origin:
    """What a checkpoint says of a model, apart from the weights."""

    keys: Mapping[str, Any]
    rope_divisors: list[float] | None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        wanted = "general.architecture", "general.name", "general.license", "general.file_type", "tokenizer."
        keys = checkpoint.metadata.starting_with(*wanted, f"{checkpoint.architecture}.")
        if checkpoint.architecture == "mllama":
            keys |= checkpoint.layout.row_keys()
        if checkpoint.vision:
            keys |= checkpoint.vision.metadata.starting_with("mllama.vision.")
        divisors = checkpoint.tensors.get("rope_freqs.weight")
        return cls(keys, divisors.floats().tolist() if divisors else None)

    def with_keys(self, keys: Mapping[str, Any], *, replacing: str) -> Self:
        """`keys` in place of all that start with `replacing`."""
        kept = {key: value for key, value in self.keys.items() if not key.startswith(replacing)}
        return replace(self, keys=kept | dict(keys))


def origin_of(model: nn.Module) -> Origin | None:
    """None for a model that was not loaded from a file."""
    return vars(model).get("_origin")


def set_origin(model: nn.Module, origin: Origin | None) -> None:
    vars(model)["_origin"] = origin


@dataclass(frozen=True)
class SaveOptions:
    """The keywords of diffusers' `save_pretrained`."""

    safe_serialization: bool = True  # Nothing is ever pickled.
    variant: str | None = None
    max_shard_size: int | str | None = None
    is_main_process: bool = True
    push_to_hub: bool = False
    repo_id: str | None = None
    private: bool | None = None
    token: str | bool | None = None
    commit_message: str | None = None
    create_pr: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        if unknown := sorted(options.keys() - {field.name for field in fields(cls)}):
            raise TypeError(f"save_pretrained() got an unexpected keyword argument {unknown[0]!r}")
        return cls(**options)

    def __post_init__(self) -> None:
        if self.variant is not None:
            raise ValueError("Packed weights have no variants. Save each quantization in a folder of its own.")
        if self.shard_bytes < 1:
            raise ValueError(f"max_shard_size must be positive, got {self.max_shard_size!r}.")

    @property
    def shard_bytes(self) -> int:
        return convert_file_size_to_int("20GB" if self.max_shard_size is None else self.max_shard_size)


def save(
    model: nn.Module,
    origin: Origin | None,
    directory: str | os.PathLike[str],
    options: SaveOptions,
    *,
    subfolder: str = "",
    texts: Mapping[str, str] | None = None,
    check: Callable[[Path], object],
) -> None:
    """Write the weights under `subfolder`, and `texts` by their names. Nothing is kept if `check` raises."""
    if origin is None:
        raise ValueError("Only a model that was loaded from a GGUF file can be saved.")
    save_tensors(stored_tensors(model), origin, directory, options, subfolder=subfolder, texts=texts, check=check)


def save_tensors(
    tensors: dict[str, StoredTensor],
    origin: Origin,
    directory: str | os.PathLike[str],
    options: SaveOptions,
    *,
    subfolder: str = "",
    texts: Mapping[str, str] | None = None,
    check: Callable[[Path], object],
) -> None:
    if divisors := origin.rope_divisors:
        values = torch.tensor(divisors, dtype=torch.float32, device="cpu")
        tensors["rope_freqs.weight"] = StoredTensor.computed(lambda: values, (len(divisors),))
    if not options.is_main_process:
        return

    root = typed_path(directory)
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"save_pretrained writes a folder, and {root} is a file.")
    atomic.sweep(root)
    with atomic.staging(root) as stage, naming(root):
        shards = saved.write(stage, origin.keys, tensors, options.shard_bytes)
        check(shards[0])
        moves = {shard: root / subfolder / shard.name for shard in shards}
        (root / subfolder).mkdir(exist_ok=True)
        saved_files = (path for path in (root / subfolder).iterdir() if is_saved_file(path.name))
        obsolete = [path for path in saved_files if path not in moves.values()]
        written = [*moves.values(), *(root / name for name in texts or {})]
        for name, text in (texts or {}).items():
            # Left alone if it is the same, so that saving one file over another is one rename.
            if not (root / name).is_file() or (root / name).read_bytes() != text.encode():
                (stage / name).write_bytes(text.encode())
                moves[stage / name] = root / name
        atomic.replace_together(moves, obsolete)
    if options.push_to_hub:
        _push(root, [path.relative_to(root).as_posix() for path in written], subfolder, options)


def _push(root: Path, names: list[str], subfolder: str, options: SaveOptions) -> None:
    api = huggingface_hub.HfApi(token=options.token)
    repo = api.create_repo(options.repo_id or root.resolve().name, private=options.private, exist_ok=True)
    api.upload_folder(
        repo_id=repo.repo_id,
        folder_path=root,
        allow_patterns=names,
        delete_patterns=Path(subfolder, f"{SAVED}*.gguf").as_posix(),
        commit_message=options.commit_message,
        create_pr=options.create_pr,
    )
