"""For each of diffusers' model classes, a subclass of the same name that saves and loads its weights packed.

diffusers records this module's path in the `model_index.json` of a pipeline that it saves, and looks here for the class
and for `ModelMixin`. So they are kept for good.
"""

import functools
import os
from typing import Any

import diffusers
from diffusers import ModelMixin

from mllama_gguf.diffusion import packed
from mllama_gguf.loaders import SourceLike, in_repository
from mllama_gguf.packing.options import component_options

CONFIG_KEY = "mllama-gguf.diffusers_config"


class PackedModel:
    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: SourceLike, *, subfolder: str | None = None, **options: Any
    ) -> Any:
        """Load what `save_pretrained` wrote."""
        from mllama_gguf.diffusion.loader import load_transformer

        source = in_repository(pretrained_model_name_or_path, None, subfolder)
        return load_transformer(source, **component_options(options))

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write the weights, still packed. The keywords are those of `MllamaPipeline.save_pretrained`."""
        from mllama_gguf.diffusion.loader import check_saved

        config = self.to_json_string()
        keys = {"general.architecture": "diffusers", CONFIG_KEY: config}
        packed.save(self, keys, save_directory, options, check_saved, {"config.json": config})


@functools.cache
def packed_class(kind: type) -> Any:
    return type(kind.__name__, (PackedModel, kind), {"__module__": __name__, "__doc__": kind.__doc__})


def __getattr__(name: str) -> Any:
    kind = getattr(diffusers, name, None) if name[:1].isupper() else None
    if isinstance(kind, type) and issubclass(kind, ModelMixin):
        return packed_class(kind)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
