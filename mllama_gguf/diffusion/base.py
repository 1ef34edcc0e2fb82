"""A folder or repository in diffusers' layout, whose components are fetched one at a time. None of its code runs."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import diffusers
import transformers
from torch import nn

from mllama_gguf import saved_names
from mllama_gguf.loaders import SourceLike
from mllama_gguf.loaders.sources import open_folder
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.packing.pretrained import Pretrained
from mllama_gguf.packing.remote_code import PACKAGE
from mllama_gguf.paths import typed_path

INDEX = "model_index.json"


@dataclass(frozen=True)
class Base:
    source: SourceLike
    index: dict[str, Any]
    options: LoadOptions

    @classmethod
    def find(cls, source: SourceLike, options: LoadOptions, *, unless_gguf: bool = False) -> Self | None:
        """Some publishers of GGUF files put a copy of the base's index beside them."""
        folder = open_folder(source, None, options.files.hub)
        if not folder or INDEX not in folder.names or (unless_gguf and any(n.endswith(".gguf") for n in folder.names)):
            return None
        return cls(source, folder.json(INDEX), options)

    @property
    def settings(self) -> dict[str, Any]:
        """The pipeline's arguments that are no components."""
        return {name: value for name, value in self.index.items() if not self.has(name) and value != [None, None]}

    @property
    def class_name(self) -> str:
        name = self.index.get("_class_name")
        return str(name[-1] if isinstance(name, list) and name else name)

    def has(self, name: str) -> bool:
        entry = self.index.get(name)
        return isinstance(entry, list) and len(entry) == 2 and all(isinstance(each, str) for each in entry)

    def config(self, name: str) -> dict[str, Any] | None:
        folder = self.has(name) and open_folder(self.source, name, self.options.files.hub)
        return (folder and folder.json("config.json")) or None

    def load(self, name: str, variant: str | None) -> Any:
        library, class_name = self.index[name]
        if library.partition(".")[0] == PACKAGE:
            kind = saved_names.find_class(class_name)
        else:
            libraries = {"diffusers": diffusers, "transformers": transformers}
            kind = getattr(libraries.get(library) or getattr(diffusers.pipelines, library, None), class_name, None)
        if not hasattr(kind, "from_pretrained"):
            raise ValueError(
                f"{self.source} has a {name} of the class {library:.80}.{class_name:.80}, which is none of diffusers' "
                f"or transformers'. Load it yourself, and pass it as {name}=."
            )
        folder = variant and open_folder(self.source, name, self.options.files.hub)
        has_variant = folder and any(f".{variant}" in file for file in folder.names)
        return from_folder(kind, self.source, name, self.options, variant if has_variant else None)


def from_folder(kind: Any, source: SourceLike, subfolder: str, options: LoadOptions, variant: str | None = None) -> Any:
    keywords: dict[str, Any] = {name: value for name, value in asdict(options.files.hub).items() if value}
    if issubclass(kind, Pretrained):
        keywords |= {"kernels": options.kernels, "disable_mmap": options.files.disable_mmap, "device": options.device}
    if issubclass(kind, nn.Module) or kind is transformers.AutoModel:
        keywords |= {"dtype": options.dtype} | ({"variant": variant} if variant else {})
    if (local := typed_path(source) / subfolder).is_dir():
        return kind.from_pretrained(str(local), **keywords)
    return kind.from_pretrained(str(source), subfolder=subfolder, **keywords)
