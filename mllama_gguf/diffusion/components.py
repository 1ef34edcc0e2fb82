"""Gathers a pipeline's components. One that was given comes first, then the checkpoint's own, and last the base's."""

import inspect
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, get_args, get_type_hints

import diffusers
import transformers
from torch import nn

from mllama_gguf.diffusion.base import Base, from_folder
from mllama_gguf.diffusion.loader import checked_model, filled
from mllama_gguf.diffusion.recipes import Recipe
from mllama_gguf.diffusion.vae import load_vae
from mllama_gguf.loaders import FileOptions, Metadata, ModelFile, SourceLike, in_repository, open_model
from mllama_gguf.loaders.parts import TRANSFORMER, VAE, parts_of
from mllama_gguf.loaders.safetensors import open_tensors
from mllama_gguf.loaders.sources import Source, open_folder
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.transformers.encoders import load_part
from mllama_gguf.transformers.model import processor_of

_DENOISERS = "transformer", "unet"
_ENCODER = re.compile(r"text_encoder(_\d)?")


class Components:
    """Nothing large is read or fetched from the base until every part is known to have a source."""

    def __init__(
        self,
        kind: Any,
        given: Mapping[str, Any],
        base: Base | None,
        recipe: Recipe | None,
        options: LoadOptions,
    ) -> None:
        self._kind, self._base, self._recipe, self._options = kind, base, recipe, options
        self._parameters, self._denoiser = inspect.signature(kind).parameters, None
        if unknown := sorted(given.keys() - self._parameters.keys()):
            own = ", ".join(self._parameters)
            raise TypeError(f"{kind.__name__} takes no {unknown[0]!r}. Its own arguments are: {own}.")
        published = {"scheduler": recipe.scheduler, **recipe.options} if recipe else base.settings if base else {}
        # What is ready, and the ways to load the rest.
        self._settings = {name: value for name, value in published.items() if name in self._parameters} | dict(given)
        self._ways: dict[str, Callable[[], Any]] = {}
        sources = {name: source for name, source in given.items() if self._is_source(name, source)}
        for name, source in sources.items():
            del self._settings[name]
            self._ways[name] = partial(self._from_source, name, source)
        for name, source in sources.items():
            if _ENCODER.fullmatch(name) and not self._dense_folder(name, source):
                self._take_encoder(name, _open(source, self._options.files))

    def take_file(self, file: ModelFile, model: Any, tensors: Any) -> None:
        """The source's denoiser, and the other parts of a whole checkpoint."""
        name = next((each for each in _DENOISERS if each in self._parameters), None)
        if name is None or not any(isinstance(model, each) for each in self._classes(name) or [object]):
            raise ValueError(
                f"{file.metadata.path} is a {type(model).__name__}, which {self._kind.__name__} does not take."
            )
        if not self._is_free(name):
            raise ValueError(f"The source is the pipeline's {name}. Leave out {name}=.")
        self._ways[name], self._denoiser = partial(filled, model, tensors, self._options), model
        for part, own in parts_of(file).items():
            if part == VAE and self._is_free(VAE):
                self._ways[VAE] = partial(self._vae, own)
            elif part not in (TRANSFORMER, VAE, "") and (encoder := self._encoder_for(part)) and self._is_free(encoder):
                self._take_encoder(encoder, own)

    def pipeline(self, variant: str | None) -> Any:
        absent = [name for name in self._parameters if self._is_free(name) and not self._in_base(name)]
        self._check_missing([name for name in absent if self._is_needed(name) and not self._is_null_in_base(name)])
        parts = {name: load() for name, load in self._ways.items()}
        parts = {name: part for name, part in parts.items() if part is not None}
        rest = [name for name in self._parameters if name not in parts and name not in self._settings]
        self._check_missing([name for name in rest if name in self._ways and not self._in_base(name)])
        parts |= self._settings
        if self._recipe:
            self._recipe.check(parts)
        for name in rest:
            if self._base and self._base.has(name):
                parts[name] = self._base.load(name, variant)
            elif self._is_needed(name):
                parts[name] = None
        for name, part in self._settings.items():
            if isinstance(part, nn.Module) and getattr(part, "dtype", None) != self._options.dtype:
                parts[name] = part.to(self._options.dtype)
        return self._kind(**parts).to(self._options.device)

    # What is there.

    def _is_source(self, name: str, value: object) -> bool:
        return isinstance(value, str | os.PathLike) and str not in self._classes(name)

    def _is_free(self, name: str) -> bool:
        return name not in self._ways and name not in self._settings

    def _in_base(self, name: str) -> bool:
        return bool(self._base and self._base.has(name))

    def _is_null_in_base(self, name: str) -> bool:
        return bool(self._base and name in self._base.index)

    def _is_needed(self, name: str) -> bool:
        is_required = self._parameters[name].default is inspect.Parameter.empty
        return is_required or bool(self._recipe and name in self._recipe.sources)

    def _check_missing(self, names: list[str]) -> None:
        if not names:
            return
        recipe, encoders = self._recipe, [name for name in names if _ENCODER.fullmatch(name)]
        sources = {
            "processor": "it comes with a text_encoder whose mmproj file is beside it, or is named by projector=",
            **(recipe.sources if recipe else {}),
        }
        # An encoder's file brings its tokenizer.
        listed = [
            name for name in names if name.replace("tokenizer", "text_encoder") not in encoders or name in encoders
        ]
        wanted = ", ".join(f"{name}= ({sources[name]})" if name in sources else f"{name}=" for name in listed)
        other = f"Or pass base={recipe.repository!r}." if recipe else "The base does not have them."
        raise ValueError(f"{self._kind.__name__} also needs {wanted}. {other}")

    def _classes(self, name: str) -> list[type]:
        """Those that the pipeline's signature names for it."""
        try:
            hint = get_type_hints(self._kind.__init__).get(name)
        except NameError:
            return []
        return [each for each in get_args(hint) or [hint] if isinstance(each, type) and each is not type(None)]

    def _class_name(self, name: str) -> str:
        if self._base and self._base.has(name):
            return self._base.index[name][1]
        return next((each.__name__ for each in self._classes(name)), "")

    def _encoder_for(self, part: str) -> str | None:
        """The pipeline's name for a checkpoint's "clip_l", "clip_g", "t5xxl" or language model."""

        def family(name: str) -> str:
            return next((each for each in ("clip", "t5") if each in name.lower()), "")

        names = [name for name in self._parameters if _ENCODER.fullmatch(name)]
        alike = [name for name in names if family(self._class_name(name)) == family(part)]
        return next(iter(alike[part == "clip_g" :]), None)

    # Loading.

    def _take_encoder(self, name: str, file: ModelFile) -> None:
        """With its tokenizer and its processor, which are None if the file has none."""
        both = cache(partial(load_part, file, self._options))
        self._ways[name] = lambda: both()[0]
        tokenizer = name.replace("text_encoder", "tokenizer")
        for other in tokenizer, "processor":
            if other in self._parameters and self._is_free(other):
                is_processor = other == "processor" or self._class_name(other).endswith("Processor")
                self._ways[other] = partial(processor_of, file) if is_processor else lambda: both()[1]

    def _dense_folder(self, name: str, source: SourceLike) -> str | None:
        """Where in `source` a component of diffusers or transformers lies: "." or its name. None for our files."""
        for inside in (name, None) if not str(source).endswith(".safetensors") else ():
            folder = open_folder(source, inside, self._options.files.hub)
            names = folder.names if folder else []
            if any(each.endswith("config.json") for each in names):
                return None if any(each.endswith(".gguf") for each in names) else inside or "."
        return None

    def _from_source(self, name: str, source: SourceLike) -> Any:
        if inside := self._dense_folder(name, source):
            kind = getattr(diffusers, self._class_name(name), None) or next(iter(self._classes(name)), None)
            if name.startswith("tokenizer") or kind in (None, transformers.PreTrainedModel):
                kind = transformers.AutoTokenizer if name.startswith("tokenizer") else transformers.AutoModel
            return from_folder(kind, source, inside.strip("."), self._options)
        if name == VAE:
            found = parts_of(_open(source, self._options.files))
            return self._vae(found.get(VAE) or found.get("") or next(iter(found.values())))
        if name.startswith(_DENOISERS):  # A second expert has the first one's settings.
            config = self._base.config(name) if self._base else None
            if config is None and (first := self._denoiser) is not None:
                config = {**first.config, "_class_name": type(first).__name__}
            return filled(*checked_model(_open(source, self._options.files), config), self._options)
        raise ValueError(f"{name}= takes an object, or a folder or repository that has one, and {source} is none.")

    def _vae(self, file: ModelFile) -> Any:
        config = self._base.config(VAE) if self._base else None
        return load_vae(file, self._recipe.vae if self._recipe else self._class_name(VAE), config, self._options.dtype)


def _open(source: SourceLike, options: FileOptions) -> ModelFile:
    """A GGUF file, or a safetensors file as if it were one with no keys."""
    if not (text := os.fspath(source)).endswith(".safetensors"):
        return open_model(in_repository(source, None, None), options, encoder=True)
    parent, name = os.path.split(text)
    if os.path.isdir(parent or "."):  # noqa: PTH112
        folder = open_folder(parent or ".", None, options.hub)
    elif "://" in text:
        folder = open_folder(re.sub("/(?:blob|resolve)/", "/tree/", parent, count=1), None, options.hub)
    else:
        words = parent.split("/")
        folder = open_folder("/".join(words[:2]), posixpath.join("", *words[2:]), options.hub)
    if folder is None or name not in folder.names:
        raise FileNotFoundError(f"{source} is no file, here or on the Hub.")
    path, tensors = folder.fetch(name), open_tensors(folder, [name], mapped=True, unused=("_tracked", "position_ids"))
    return ModelFile([path], Metadata(path, {}), tensors, Source(path), options, None, False)
