"""`load_pipeline`: a diffusers pipeline from loose files, from one whole checkpoint, or from what was saved."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
from torch import nn

from mllama_gguf.diffusion.base import Base
from mllama_gguf.diffusion.components import Components
from mllama_gguf.diffusion.loader import Config, checked_model, read_config
from mllama_gguf.diffusion.recipes import RECIPES, Recipe
from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import ModelFile, SourceLike, in_repository, one_snapshot, open_model
from mllama_gguf.packing.options import LoadOptions, refuse_options
from mllama_gguf.pipeline import MllamaPipeline


@one_snapshot()
def load_pipeline(
    source: SourceLike,
    *,
    base: SourceLike | None = None,
    pipeline: type | str | None = None,
    config: Config | None = None,
    variant: str | None = None,
    **components_and_options: Any,
) -> Any:
    """A diffusers pipeline whose transformer and text encoders stay packed.

    Args:
        source: The transformer's GGUF file, which may be a whole checkpoint; or where a pipeline was saved.
        base: A diffusers folder or repository, from which only what was not given is fetched. Z-Image, Flux 2 Klein,
            Qwen-Image and Wan need none.
        pipeline: The class, where it is not that of `base`, or the family's text-to-image one.
        config: The transformer's, as for `load_transformer`. By default that in `base`.
        variant: Of the weights in `base`, such as "fp16".
        components_and_options: Components by the pipeline's own names, such as `text_encoder`, `vae` and
            `transformer_2`, as sources or as objects; the pipeline's other arguments; `projector`, for the text
            encoder; and the keywords of `load_transformer`, of which `device` and `dtype` apply to all of it.

    Raises:
        ValueError: A part is missing, or is another model's. The message says where to get the right one.
    """
    keywords = {name: value for name, value in components_and_options.items() if LoadOptions.takes(name)}
    given = {name: value for name, value in components_and_options.items() if name not in keywords}
    models = (each for each in given.values() if isinstance(each, nn.Module))
    if not {"dtype", "torch_dtype"} & keywords.keys() and (dtype := getattr(next(models, None), "dtype", None)):
        keywords["dtype"] = dtype
    refuse_options(keywords, "pipeline", takes_projector=True)
    options = LoadOptions.of_component(**keywords)
    elsewhere = replace(options, files=replace(options.files, hub=replace(options.files.hub, revision=None)))

    if saved := Base.find(source, options, unless_gguf=True):
        if base is not None or config is not None:
            raise ValueError(f"{source} is a whole pipeline, and takes no base= or config=. Name its parts instead.")
        if saved.class_name == MllamaPipeline.__name__:
            return MllamaPipeline.from_pretrained(source, **keywords | given)
        return Components(_pipeline_class(pipeline or saved.class_name), given, saved, None, elsewhere).pipeline(
            variant
        )
    stock = None if base is None else Base.find(base, elsewhere)
    if base is not None and stock is None:
        raise FileNotFoundError(f"base= takes a folder or repository with a model_index.json, and {base} is none.")

    file = open_model(in_repository(source, None, None), options.files)
    model, tensors = _denoiser(file, config, stock, elsewhere)
    recipe = None if stock else _recipe(model, file, given)
    kind = _pipeline_class(pipeline or (recipe.pipeline if recipe else stock and stock.class_name))
    parts = Components(kind, given, stock, recipe, elsewhere)
    parts.take_file(file, model, tensors)
    return parts.pipeline(variant)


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


def _recipe(model: Any, file: ModelFile, given: Mapping[str, Any]) -> Recipe:
    name, present = type(model).__name__, [name for name, part in given.items() if part is not None]
    if name not in RECIPES or not (recipe := RECIPES[name](model.config, file.metadata.path.name, present)):
        raise ValueError(
            f"{file.metadata.path} is a {name}, whose pipeline needs base=: the folder or repository of the "
            "model in diffusers' layout. Only what you do not give is fetched from it."
        )
    return recipe


def _pipeline_class(named: Any) -> Any:
    kind = getattr(diffusers, named, None) if isinstance(named, str) else named
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)):
        raise ValueError(f"{named!r:.80} is no pipeline of diffusers. Pass the class as pipeline=.")
    return kind
