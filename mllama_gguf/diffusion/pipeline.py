"""`load_pipeline`: a diffusers pipeline from loose files, from one whole checkpoint, or from what was saved."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
from torch import nn

from mllama_gguf.diffusion.base import Base
from mllama_gguf.diffusion.components import Components
from mllama_gguf.diffusion.loader import Config, checked_model, read_config, source_name
from mllama_gguf.diffusion.recipes import RECIPES, Recipe, expert_of
from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import ModelFile, SourceLike, in_repository, one_snapshot, open_model
from mllama_gguf.loaders.parts import HIGH_NOISE, TRANSFORMER, VAE, parts_of
from mllama_gguf.loaders.sources import resolve
from mllama_gguf.packing.offload import is_offloaded
from mllama_gguf.packing.options import LoadOptions, refuse_keywords, refuse_options
from mllama_gguf.pipeline import MllamaPipeline

_DTYPE_KEYWORDS = "dtype", "torch_dtype", "quantization_config"


@one_snapshot()
def load(
    source: SourceLike,
    base: SourceLike | None,
    pipeline: type | str | None,
    config: Config | None,
    variant: str | None,
    components_and_options: Mapping[str, Any],
) -> Any:
    keywords = {name: value for name, value in components_and_options.items() if LoadOptions.takes(name)}
    given = {name: value for name, value in components_and_options.items() if name not in keywords}
    refuse_keywords({"subfolder": given.pop("subfolder", None) or None}, "pipeline", "subfolder")
    options = LoadOptions.of_component(**_with_defaults_of(given, keywords))
    dtype = options.dtype if _is_asked(keywords, *_DTYPE_KEYWORDS) else None
    elsewhere = replace(options, files=replace(options.files, hub=replace(options.files.hub, revision=None)))

    saved = Base.find(source, options, variant, unless_gguf=True)
    if saved:
        refuse_keywords({"base": base, "config": config}, "source that is a whole pipeline", "base", "config")
    if saved and saved.class_name == MllamaPipeline.__name__:
        kind: Any = _pipeline_class(pipeline or MllamaPipeline, MllamaPipeline)
        return kind.from_pretrained(source, variant=variant, **components_and_options)
    refuse_options(keywords, "pipeline", takes_projector=True)
    if saved:
        return Components(_pipeline_class(pipeline or saved.class_name), given, saved, None, elsewhere).pipeline(dtype)

    stock = None if base is None else Base.find(base, elsewhere, variant)
    if base is None:
        refuse_keywords({"variant": variant}, "pipeline that has no base=", "variant")
    elif stock is None:
        raise FileNotFoundError(f"base= takes a folder or repository with a model_index.json, and {base} is none.")
    named = pipeline and _pipeline_class(pipeline)  # A mistake in it is found before a long download.

    file = _open(source, options, elsewhere)
    if (parts := parts_of(file)).keys() >= {HIGH_NOISE, TRANSFORMER}:
        given.setdefault("transformer_2", parts[TRANSFORMER])
    model, tensors = _denoiser(parts.get(HIGH_NOISE, file), config, stock, elsewhere)
    _check_experts(file, given, stock)
    recipe = None if stock else _recipe(model, file, given)
    kind = named or _pipeline_class(recipe.pipeline if recipe else stock and stock.class_name)
    components = Components(kind, given, stock, recipe, elsewhere)
    components.take_checkpoint(file, model, tensors)
    return components.pipeline(dtype)


def _is_asked(keywords: Mapping[str, Any], *names: str) -> bool:
    return any(keywords.get(name) is not None for name in names)


def _with_defaults_of(given: Mapping[str, Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The rest follows a model that was given as an object. A VAE comes last, since many keep that in float32."""
    models = [given[name] for name in sorted(given, key=VAE.__eq__) if isinstance(given[name], nn.Module)]
    chosen = {name: value for name, value in keywords.items() if value is not None}
    if models and not _is_asked(keywords, *_DTYPE_KEYWORDS):
        chosen["dtype"] = getattr(models[0], "dtype", None)
    if not _is_asked(keywords, "device", "device_map", "max_memory"):
        chosen["device"] = next((getattr(each, "device", None) for each in models if not is_offloaded(each)), None)
    return chosen


def _open(source: SourceLike, options: LoadOptions, elsewhere: LoadOptions) -> ModelFile:
    """The projector, which an encoder in the file may need, is not at the source's revision."""
    named = elsewhere.files.projector
    projector = resolve(named, elsewhere.files.hub, projector=True) if named else None
    file = open_model(in_repository(source, None, None), replace(options.files, projector=None))
    return replace(file, options=elsewhere.files, named_projector=projector)


def _denoiser(file: ModelFile, config: Config | None, base: Base | None, options: LoadOptions) -> tuple[Any, Any]:
    """The empty transformer or UNet, and its tensors."""
    if config is not None:
        return checked_model(file, read_config(config, None, options.files.hub))
    if not (published := base and (base.config("transformer") or base.config("unet"))):
        return checked_model(file)
    try:
        return checked_model(file, published)
    except GGUFError as error:  # It may be a relative of the base, as Flux schnell is of Flux dev.
        try:
            model, tensors = checked_model(file)
        except GGUFError:
            raise error from None
        if type(model).__name__ != published.get("_class_name"):
            raise
        return model, tensors


def _check_experts(file: ModelFile, given: Mapping[str, Any], base: Base | None) -> None:
    """Wan 2.2's two have the same shapes, so only their names can show that they are swapped."""
    has_second = given.get("transformer_2", base and base.has("transformer_2"))
    if has_second and expert_of(name := source_name(file.metadata)) == "low":
        raise ValueError(
            f"{name} is the low-noise expert. Give it as transformer_2=, and the high-noise one as source."
        )
    if isinstance(second := given.get("transformer_2"), str | Path) and expert_of(name := Path(second).name) == "high":
        raise ValueError(
            f"{name} is the high-noise expert. Give it as source, and the low-noise one as transformer_2=."
        )


def _recipe(model: Any, file: ModelFile, given: Mapping[str, Any]) -> Recipe:
    name = type(model).__name__
    if name not in RECIPES or not (recipe := RECIPES[name](model.config, source_name(file.metadata), given)):
        raise ValueError(
            f"{file.metadata.path} is a {name}, whose pipeline needs base=: the folder or repository of the "
            "model in diffusers' layout. Only what you do not give is fetched from it."
        )
    return recipe


def _pipeline_class(named: Any, parent: type = diffusers.DiffusionPipeline) -> Any:
    kind = getattr(diffusers, named, None) if isinstance(named, str) else named
    if not (isinstance(kind, type) and issubclass(kind, parent)):
        raise ValueError(f"{named!r:.80} is no {parent.__name__} that is known here. Pass the class as pipeline=.")
    return kind
