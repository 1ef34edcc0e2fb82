"""A folder or repository in diffusers' layout, whose components are fetched one at a time. None of its code runs."""

from dataclasses import dataclass
from typing import Any, Self

import diffusers
import transformers

from mllama_gguf import saved_names
from mllama_gguf.diffusion.sources import load_folder
from mllama_gguf.loaders import SourceLike
from mllama_gguf.loaders.sources import open_folder
from mllama_gguf.loaders.sources.folder import Folder
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.packing.remote_code import PACKAGE

INDEX = "model_index.json"
_RENAMED = {"CLIPFeatureExtractor": "CLIPImageProcessor"}  # Stable Diffusion's repositories have the former name.


@dataclass(frozen=True)
class Base:
    source: SourceLike
    index: dict[str, Any]
    options: LoadOptions
    variant: str | None

    @classmethod
    def find(
        cls, source: SourceLike, options: LoadOptions, variant: str | None = None, *, unless_gguf: bool = False
    ) -> Self | None:
        """Some publishers of GGUF files put a copy of the base's index beside them."""
        folder = open_folder(source, None, options.files.hub)
        if not folder or INDEX not in folder.names or (unless_gguf and any(n.endswith(".gguf") for n in folder.names)):
            return None
        return cls(source, folder.json(INDEX), options, variant)

    @property
    def settings(self) -> dict[str, Any]:
        """The pipeline's arguments that are no components, and None for each component that it does without."""
        rest = {name: value for name, value in self.index.items() if not self.has(name)}
        return {name: None if value == [None, None] else value for name, value in rest.items()}

    @property
    def class_name(self) -> str:
        name = self.index.get("_class_name")
        return str(name[-1] if isinstance(name, list) and name else name)

    def has(self, name: str) -> bool:
        entry = self.index.get(name)
        return isinstance(entry, list) and len(entry) == 2 and all(isinstance(each, str) for each in entry)

    def folder(self, name: str) -> Folder | None:
        """An index may list a component that is published elsewhere, as HiDream's does its Llama."""
        folder = open_folder(self.source, name, self.options.files.hub) if self.has(name) else None
        return folder if folder and folder.names else None

    def config(self, name: str) -> dict[str, Any]:
        """Empty if it has none."""
        return folder.json("config.json") if (folder := self.folder(name)) else {}

    def load(self, name: str) -> Any:
        library, class_name = self.index[name]
        if library.partition(".")[0] == PACKAGE:
            kind = saved_names.find_class(class_name)
        else:
            libraries = {"diffusers": diffusers, "transformers": transformers}
            home = libraries.get(library) or getattr(diffusers.pipelines, library, None)
            kind = getattr(home, class_name, None) or getattr(home, _RENAMED.get(class_name, ""), None)
        if not hasattr(kind, "from_pretrained"):
            raise ValueError(
                f"{self.source} has a {name} of the class {library:.80}.{class_name:.80}, which is none of diffusers' "
                f"or transformers'. Load it yourself, and pass it as {name}=."
            )
        if not (folder := self.folder(name)):
            raise FileNotFoundError(f"{self.source} lacks the folder {name}/, which its {INDEX} lists. Pass {name}=.")
        return load_folder(kind, folder, self.options, self.variant)
