"""Diffusion models from GGUF: loading them packed, and making those that diffusers itself loads compile whole."""

from typing import Any

from mllama_gguf.diffusion.patches import incompatible
from mllama_gguf.loaders import SourceLike
from mllama_gguf.transformers import require_transformers

try:
    from mllama_gguf.diffusion.compilable import make_compilable
    from mllama_gguf.diffusion.loader import Config, load_transformer
except ImportError as error:
    raise incompatible(str(error)) from error

__all__ = ["load_pipeline", "load_transformer", "make_compilable"]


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
            encoder; `kernels`, `disable_mmap` and the Hub's keywords, of which `revision` is that of `source`; and
            `device` and `dtype`. Those two apply to all of it. By default the models that are given as objects keep
            their types and the rest follow them, or else both are as for `load_transformer`.

    Raises:
        ValueError: A part is missing, or is another model's. The message says where to get the right one.
    """
    require_transformers("load_pipeline", extra="diffusion")
    from mllama_gguf.diffusion.pipeline import load

    return load(source, base, pipeline, config, variant, components_and_options)
