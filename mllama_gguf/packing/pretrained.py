"""The methods by which diffusers saves and loads a pipeline's component, for a model that stays packed."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mllama_gguf.loaders import SourceLike, in_repository, single_file
from mllama_gguf.packing.device_map import STRATEGIES
from mllama_gguf.packing.mapped_weights import moved
from mllama_gguf.packing.offload import has_model_offload
from mllama_gguf.packing.remote_code import model_texts, name_after_package
from mllama_gguf.packing.save import Origin, SaveOptions, save
from mllama_gguf.packing.state_dict import Rename
from mllama_gguf.packing.unrounded import keep_before_cast


class Pretrained:
    """It goes first among a model's bases. The model has the methods `from_gguf` and `check_saved`."""

    origin: Origin | None = None  # Of a model that was loaded from a file.

    stored_name: Rename = staticmethod(str)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        name_after_package(cls)

    def _apply(self: Any, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Every cast or move of the model comes through here: `to`, `cuda`, `half`, `bfloat16` and `type`."""
        if (dtype := fn(torch.empty(0, dtype=torch.float32, device="cpu")).dtype).itemsize < 4:
            keep_before_cast(self, dtype)
        return super()._apply(partial(moved, fn, will_return=has_model_offload(self)), recurse)  # type: ignore[misc]

    @classmethod
    def from_pretrained(
        cls: Any,
        pretrained_model_name_or_path: SourceLike,
        *,
        gguf_file: str | None = None,
        subfolder: str | None = None,
        **options: Any,
    ) -> Any:
        """Load a GGUF file, such as one that `save_pretrained` wrote, from a folder or a Hub repository."""
        if "low_cpu_mem_usage" in options and options.get("device_map") not in STRATEGIES:
            options["max_memory"] = None  # It is the pipeline's, from which that chose a device.
        given = {name: value for name, value in options.items() if value is not None}
        return cls.from_gguf(in_repository(pretrained_model_name_or_path, gguf_file, subfolder), **given)

    @classmethod
    def from_single_file(cls: Any, source: SourceLike, *, subfolder: str | None = None, **options: Any) -> Any:
        return cls.from_gguf(single_file(source, subfolder), **options)

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], *, max_shard_size: int | str | None = None, **options: Any
    ) -> None:
        """Write the weights, still packed. The keywords are those of `MllamaPipeline.save_pretrained`."""
        options["max_shard_size"] = max_shard_size  # A pipeline passes only the keywords that the signature names.
        self.save_gguf(self.origin, save_directory, options, texts=model_texts(self, {}))

    def save_gguf(
        self: Any, origin: Origin | None, directory: str | os.PathLike[str], options: Any, **more: Any
    ) -> None:
        save(self, origin, directory, SaveOptions(**options), check=self.check_saved, rename=self.stored_name, **more)
