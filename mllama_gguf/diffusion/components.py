"""Gathers a pipeline's components. One that was given comes first, then the checkpoint's own, and last the base's."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, get_args, get_type_hints

import diffusers
import torch
import transformers
from torch import nn

from mllama_gguf.diffusion.base import Base
from mllama_gguf.diffusion.encoders import EncoderSpec, family_of
from mllama_gguf.diffusion.loader import checked_model, filled
from mllama_gguf.diffusion.recipes import Recipe
from mllama_gguf.diffusion.sources import load_folder, names_a_file, open_file
from mllama_gguf.diffusion.vae import latent_channels, load_vae, vae_fault, widen_attention
from mllama_gguf.diffusion.vae_decoder import speed_up_decoder
from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import ModelFile, SourceLike
from mllama_gguf.loaders.parts import VAE, parts_of
from mllama_gguf.loaders.sources import open_folder
from mllama_gguf.packing.offload import is_offloaded
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.transformers import keyless
from mllama_gguf.transformers.encoders import load_part
from mllama_gguf.transformers.model import processor_of

_DENOISERS = "transformer", "unet"
_ENCODER = re.compile(r"text_encoder(_\d)?")


class Components:
    """No weight is read, and nothing large is fetched, until every part is known to have a source."""

    def __init__(
        self, kind: Any, given: Mapping[str, Any], base: Base | None, recipe: Recipe | None, options: LoadOptions
    ) -> None:
        self._kind, self._base, self._recipe, self._options = kind, base, recipe, options
        parameters = inspect.signature(kind).parameters
        self._parameters = {name: each for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD}
        if unknown := sorted(given.keys() - self._parameters.keys()):
            own = ", ".join(self._parameters)
            raise TypeError(f"{kind.__name__} takes no {unknown[0]!r}. Its own arguments are: {own}.")
        if pair := next((name for name in given if _ENCODER.fullmatch(name) and isinstance(given[name], tuple)), None):
            raise TypeError(f"{pair}= takes the encoder alone, or its source, which brings the tokenizer too.")
        self._ready = {name: value for name, value in given.items() if not self._is_source(name, value)}
        self._loaders: dict[str, Callable[[], Any]] = {}
        self._encoder_files: dict[str, Callable[[], ModelFile]] = {}
        self._denoiser_config: dict[str, Any] = {}
        for name in [name for name in given if name not in self._ready]:
            self._take(name, given[name])

    def take_checkpoint(self, file: ModelFile, model: Any, tensors: Any) -> None:
        """The source's denoiser, which is checked and still empty, and whatever else is in its file."""
        name = next((each for each in _DENOISERS if each in self._parameters), None)
        if name is None or not issubclass(type(model), tuple(self._classes(name)) or object):
            raise ValueError(
                f"{file.metadata.path} is a {type(model).__name__}, which {self._kind.__name__} does not take."
            )
        if not self._is_free(name):
            raise ValueError(f"The source is the pipeline's {name}. Leave out {name}=.")
        self._loaders[name] = partial(filled, model, tensors, self._options)
        self._denoiser_config = {**model.config, "_class_name": type(model).__name__}
        encoders = {self._encoder_for(label): part for label, part in keyless.encoders_of(file).items() if label}
        for name, part in (encoders | {VAE: parts_of(file).get(VAE)}).items():
            if part and name in self._parameters and self._is_free(name):
                self._take(name, part)

    def pipeline(self, dtype: torch.dtype | None) -> Any:
        """`dtype` is for the models that were given as objects. With None they keep theirs."""
        for name, file in self._encoder_files.items():
            self._take_encoder(name, file)
        for name, part in self._ready.items():
            self._check(name, part)
        self._check_missing([name for name in self._parameters if self._is_free(name)])

        parts = dict(self._ready)
        for name in sorted(self._loaders, key=lambda name: name.startswith(_DENOISERS)):  # The largest come last.
            if (part := self._loaders[name]()) is None:
                self._check_missing([name])
            else:
                self._check(name, part)
                parts[name] = part
        parts |= {name: self._published(name) for name in self._parameters if name not in parts}
        if VAE not in self._ready and isinstance(vae := parts.get(VAE), nn.Module):
            widen_attention(vae)
            if self._options.precision != "full":
                speed_up_decoder(vae)

        for name, part in parts.items():
            if isinstance(part, nn.Module) and not is_offloaded(part):
                is_cast = name in self._ready and dtype not in (None, getattr(part, "dtype", None))
                parts[name] = (_sharing_weights(part).to(dtype) if is_cast else part).to(self._options.device)
        return self._kind(**parts)

    # What the pipeline takes.

    def _classes(self, name: str) -> list[type]:
        """Those that its signature names."""
        try:
            hint = get_type_hints(self._kind.__init__).get(name)
        except NameError:
            return []
        return [each for each in get_args(hint) or [hint] if isinstance(each, type) and each is not type(None)]

    def _class_name(self, name: str) -> str:
        if self._base and self._base.has(name):
            return self._base.index[name][1]
        return next((each.__name__ for each in self._classes(name)), "")

    def _is_source(self, name: str, value: object) -> bool:
        return isinstance(value, str | os.PathLike | ModelFile) and str not in self._classes(name)

    def _encoder_for(self, label: str) -> str:
        """Its name for a checkpoint's "clip_l", "clip_g", "t5xxl" or language model, or "" if it takes none."""

        def kind(name: str) -> str:
            return next((each for each in ("clip", "t5") if each in family_of(name)), "")

        names = [name for name in self._parameters if _ENCODER.fullmatch(name)]
        alike = [name for name in names if kind(self._class_name(name)) == kind(label)]
        return next(iter(alike[1:] if label == "clip_g" else alike), "")

    def _encoder_spec(self, name: str) -> EncoderSpec:
        if self._recipe:
            return self._recipe.encoder
        advice = f"Leave out {name}= to use that of {self._base.source}." if self._base else ""
        return EncoderSpec.of_config(self._class_name(name), self._base_config(name), advice)

    def _check(self, name: str, part: Any) -> None:
        if part is not None and _ENCODER.fullmatch(name):
            self._encoder_spec(name).check_model(name, part)
        elif part is not None and name == VAE:
            recipe = self._recipe
            channels = recipe.latent_channels if recipe else latent_channels(self._base_config(VAE))
            if fault := vae_fault(part, self._vae_class(), channels):
                raise ValueError(f"vae {fault}.{self._vae_advice()}")

    def _vae_class(self) -> str:
        return self._recipe.vae if self._recipe else self._class_name(VAE)

    def _vae_advice(self) -> str:
        return f" Use {self._recipe.sources[VAE]}." if self._recipe else ""

    # What was not given.

    def _is_free(self, name: str) -> bool:
        return not any(name in taken for taken in (self._ready, self._loaders, self._encoder_files))

    def _base_config(self, name: str) -> dict[str, Any]:
        return self._base.config(name) if self._base else {}

    def _settings(self) -> Mapping[str, Any]:
        return self._recipe.settings if self._recipe else self._base.settings if self._base else {}

    def _published(self, name: str) -> Any:
        if self._base and self._base.folder(name):
            return self._base.load(name)
        if name == "boundary_ratio" and self._ready.get("transformer_2", True) is None:
            return None  # Then Wan's one expert takes every step.
        default = self._parameters[name].default
        return self._settings().get(name, None if default is inspect.Parameter.empty else default)

    def _check_missing(self, absent: list[str]) -> None:
        sources = self._recipe.sources if self._recipe else {}

        def is_missing(name: str) -> bool:
            if name in self._settings() or (self._base and self._base.folder(name)):
                return False
            encoder = name.replace("tokenizer", "text_encoder")  # Its file brings a tokenizer, and None needs none.
            if encoder != name and (encoder in absent or self._ready.get(encoder, name) is None):
                return False
            return name in sources or self._parameters[name].default is inspect.Parameter.empty

        if missing := list(filter(is_missing, absent)):
            wanted = ", ".join(f"{name}= ({sources[name]})" if name in sources else f"{name}=" for name in missing)
            if self._recipe is None:
                raise ValueError(f"{self._kind.__name__} also needs {wanted}, which its base does not have.")
            in_base = set(missing) <= sources.keys() - {"processor"}
            other = f" Or pass base={self._recipe.repository!r}." * in_base
            raise ValueError(f"{self._kind.__name__} also needs {wanted}.{other}")

    # Loading.

    def _take(self, name: str, source: SourceLike | ModelFile) -> None:
        def file() -> ModelFile:
            return source if isinstance(source, ModelFile) else open_file(source, self._options.files)

        if not isinstance(source, ModelFile) and (load := self._folder_loader(name, source)):
            self._loaders[name] = load
        elif _ENCODER.fullmatch(name):
            self._encoder_files[name] = file
        elif name == VAE:
            self._loaders[name] = lambda: self._vae(file())
        elif name.startswith(_DENOISERS):  # A second expert has the first one's settings.
            self._loaders[name] = lambda: filled(
                *checked_model(file(), self._denoiser_config or self._base_config(name)), self._options
            )
        else:
            raise ValueError(f"{name}= takes an object, or a folder or repository that has one, and {source} is none.")

    def _folder_loader(self, name: str, source: SourceLike) -> Callable[[], Any] | None:
        """For a pipeline that has this component, or the component's own folder. None for one file of weights."""
        if names_a_file(source):
            return None
        if (base := Base.find(source, self._options, unless_gguf=True)) and base.has(name):
            return partial(base.load, name)
        folder = open_folder(source, None, self._options.files.hub)
        names = folder.names if folder else []
        if not folder or any(n.endswith(".gguf") for n in names) or not any(n.endswith("config.json") for n in names):
            return None
        config = folder.json("scheduler_config.json" if "scheduler" in name else "config.json")
        kind = getattr(diffusers, str(config.get("_class_name")), None) or next(iter(self._classes(name)), None)
        if name.startswith("tokenizer") and not self._is_processor(name):
            kind = transformers.AutoTokenizer
        elif kind in (None, transformers.PreTrainedModel) or _ENCODER.fullmatch(name):
            # The class that was saved, so that another family's weights are not forced into the pipeline's.
            own = getattr(getattr(kind, "config_class", None), "model_type", None) == config.get("model_type")
            kind = kind if own else transformers.AutoModel
        return partial(load_folder, kind, folder, self._options)

    def _is_processor(self, name: str) -> bool:
        return self._class_name(name).endswith("Processor")

    def _take_encoder(self, name: str, opened: Callable[[], ModelFile]) -> None:
        """With its tokenizer and its processor, whose loaders give None if the file has none."""

        @cache
        def file() -> ModelFile:
            whole = opened()
            own = [part for label, part in keyless.encoders_of(whole).items() if self._encoder_for(label) == name]
            part = whole if keyless.has_keys(whole) else own[0] if own else keyless.main_encoder(whole)
            return self._encoder_spec(name).encoder_in(name, part)

        both = cache(lambda: load_part(file(), self._options))
        self._loaders[name] = lambda: both()[0]
        is_mistral = family_of(self._class_name(name)) == "llama"  # Its tokenizer can stand for Flux 2's processor.
        for other in name.replace("text_encoder", "tokenizer"), "processor":
            if other in self._parameters and self._is_free(other):
                is_processor = other == "processor" or (self._is_processor(other) and not is_mistral)
                self._loaders[other] = (lambda: processor_of(file())) if is_processor else (lambda: both()[1])

    def _vae(self, file: ModelFile) -> Any:
        parts, config = parts_of(file), self._base_config(VAE)
        if not self._recipe and not config:
            raise ValueError("The base has no vae/config.json to go with the VAE's file. Pass vae= as an object.")
        try:
            return load_vae(parts.get(VAE) or parts.get("") or file, self._vae_class(), config, self._options.dtype)
        except GGUFError as error:
            raise GGUFError(f"{error}{self._vae_advice()}") from None


def _sharing_weights(model: nn.Module) -> nn.Module:
    """A copy that can be cast without rounding the weights of `model`, which another pipeline may use."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    floats = (weight for weight in model.parameters() if weight.is_floating_point())
    return copy.deepcopy(model, shared | {id(each): nn.Parameter(each.data, each.requires_grad) for each in floats})
