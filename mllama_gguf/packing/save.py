"""Saves a model's weights as they stand, still packed, and all or nothing."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import torch
from accelerate.utils import convert_file_size_to_int
from torch import nn

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import FileOptions, Metadata, ModelFile, StoredTensor, atomic, defaults, open_model, saved
from mllama_gguf.loaders.decoder import ROPE
from mllama_gguf.loaders.sources.names import SAVED, is_saved_file
from mllama_gguf.packing.mapped_files import check_files
from mllama_gguf.packing.offload import has_weights_away
from mllama_gguf.packing.state_dict import Rename, stored_tensors
from mllama_gguf.paths import typed_path


@dataclass(frozen=True)
class Origin:
    """What a file says of a model that its state dict does not, and that a save must say again."""

    keys: Mapping[str, Any]
    constants: Mapping[str, list[float]] = field(default_factory=dict)  # Vectors that are no weights.

    @classmethod
    def read(cls, keys: Metadata, tensors: Mapping[str, StoredTensor] | None = None) -> Self:
        wanted = "general.architecture", "general.name", "general.license", "general.file_type", "tokenizer."
        constants = {ROPE: tensors[ROPE].floats().tolist()} if tensors and ROPE in tensors else {}
        return cls(keys.starting_with(*wanted, *defaults.PREFIXES, f"{keys.architecture}."), constants)

    def with_keys(self, keys: Mapping[str, Any], *, replacing: str | tuple[str, ...] = ()) -> Self:
        """With `keys`, which take the place of all that start with `replacing`."""
        kept = {key: value for key, value in self.keys.items() if not key.startswith(replacing)}
        return replace(self, keys=kept | dict(keys))


def file_keys(model: Any) -> Mapping[str, Any]:
    return model.origin.keys if model.origin else {}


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
    check: Callable[[ModelFile], object],
    rename: Rename = str,
    subfolder: str = "",
    texts: Mapping[str, str] | None = None,
) -> None:
    """Write the state dict as one GGUF file under `subfolder`, and `texts` by their names.

    What is saved must load: nothing is kept if `check` raises `GGUFError` for the written file.
    """
    if origin is None:
        raise ValueError("Only a model that was loaded from a GGUF file can be saved.")
    if has_weights_away(model):
        raise ValueError("Cannot save a model whose weights are offloaded. Load it with device='cpu', and save that.")
    if adapted := next((path for path, module in model.named_modules() if hasattr(module, "base_layer")), None):
        raise ValueError(
            f"Cannot save a model that has an adapter, by which layers were changed, such as {adapted}. "
            "Unload it first, and save the adapter by itself."
        )
    if not options.is_main_process:
        return
    check_files(model)
    tensors = stored_tensors(model, rename)
    for name, values in origin.constants.items():
        vector = partial(torch.tensor, values, dtype=torch.float32, device="cpu")
        tensors[name] = StoredTensor.computed(vector, (len(values),))

    with atomic.saving_into(root := typed_path(directory)) as stage:
        shards = saved.write(stage, origin.keys, tensors, options.shard_bytes)
        _check_saved(shards[0], check)
        moves = {shard: root / subfolder / shard.name for shard in shards}
        (root / subfolder).mkdir(exist_ok=True)
        saved_files = (path for path in (root / subfolder).iterdir() if is_saved_file(path.name))
        obsolete = [path for path in saved_files if path not in moves.values()]
        written = [*moves.values(), *(root / name for name in texts or {})]
        for name, text in (texts or {}).items():
            # Left alone if it is the same, so that saving one file over another is one rename.
            if not (root / name).is_file() or (root / name).read_bytes() != text.encode():
                (staged := stage / name.replace("/", "-")).write_bytes(text.encode())
                (root / name).parent.mkdir(exist_ok=True)
                moves[staged] = root / name
        atomic.replace_together(moves, obsolete)
    if options.push_to_hub:
        _push(root, [path.relative_to(root).as_posix() for path in written], subfolder, options)


def _check_saved(path: Path, check: Callable[[ModelFile], object]) -> None:
    try:
        # Not mapped: an error would keep the map, and Windows could not delete the file.
        check(open_model(path, FileOptions(disable_mmap=True), encoder=True, transformers=True))
    except GGUFError as error:
        raise ValueError(f"Cannot save a model whose layers were changed: {str(error).partition(': ')[2]}") from None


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
