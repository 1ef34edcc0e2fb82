"""Pairs the text file of a two-file model with its projector, the file that holds the vision tower."""

from collections.abc import Callable

from mllama_gguf.errors import GGUFError, warn_of_loss
from mllama_gguf.loaders.files import GGUFFile, open_gguf
from mllama_gguf.loaders.model_file import ModelFile, is_vision
from mllama_gguf.loaders.sources import Source
from mllama_gguf.loaders.sources.names import model_name

Check = Callable[[GGUFFile], object]  # Raises `GGUFError` for a projector that does not fit the model.

_WITHOUT = "To go without images, pass projector=False or --no-projector."


class OtherArchitecture(GGUFError):
    """For a check to raise. Such a projector is passed over whatever its name, since a stock name fits any model."""


def open_projector(text: ModelFile, check: Check, where: str = "") -> GGUFFile | str:
    """The projector that was named or lies beside `text`, or else what to tell someone who asks about an image.

    One that is absent, or found and another model's, does not stop the text from loading. A failure to fetch one does,
    and so does damage to the model's own. `where` is a sentence on where to get one.
    """
    path = text.metadata.path
    if text.is_saved:
        if text.named_projector:
            raise text.metadata.error("a saved model takes no projector. Load the files that it came from")
        return f"{path} was saved without its projector, so it takes no images."
    if text.named_projector:
        return _open(text.named_projector, text, check)
    if text.options.projector is False:
        return f"{path} was loaded without its projector, so it takes no images."
    try:
        return _find(text, check, where)
    except OSError as error:
        raise type(error)(f"Cannot get the model's projector. {str(error).rstrip('.')}. {_WITHOUT}") from error


def check_width(projector: GGUFFile, output: str, text: GGUFFile, axis: int = 0) -> None:
    """For a `Check`: along `axis`, the matrix named `output` must have the text model's width."""
    keys, model = projector.metadata, text.metadata
    if output not in projector.tensors:
        raise keys.tensor_error(output, "is missing")
    width, wanted = projector.tensors[output].shape[axis], model.size(f"{model.architecture}.embedding_length")
    if width != wanted:
        raise keys.error(
            f"this projector is for another model: it gives a width of {width}, and {model.path.name} has {wanted}"
        )


def _open(source: Source, text: ModelFile, check: Check) -> GGUFFile:
    check(file := open_gguf(source, disable_mmap=text.options.disable_mmap))
    if other := next((name for name in file.tensors if not is_vision(name)), None):
        raise file.metadata.tensor_error(other, "has no place in a projector")
    return file


def _find(text: ModelFile, check: Check, where: str) -> GGUFFile | str:
    source = text.source
    candidates, reasons, fault = source.projectors(), [], None
    for index, (name, own, fetch) in enumerate(candidates):
        if fetch is None or (fault and not own):
            break
        fetched = None
        try:
            file = _open(fetched := fetch(), text, check)
        except (GGUFError, OSError) as error:
            absent = isinstance(error, FileNotFoundError | IsADirectoryError) and not isinstance(error, ConnectionError)
            if isinstance(error, OSError) and not absent and (own or fetched is None):
                raise
            reasons.append(f" Passed over {name} ({error})")
            if own and isinstance(error, GGUFError) and not isinstance(error, OtherArchitecture):
                fault = fault or error
            continue
        if fault or (not own and any(model_name(other.name) != model_name(name) for other in candidates[index:])):
            warn_of_loss(f"Using {name}, of several projectors with {source.path}. projector= names another.")
        return file
    if fault:
        raise GGUFError(f"{fault} {_WITHOUT}")
    return (
        f"{source.path} is the text half of a two-file model, and images need its projector: the *mmproj*.gguf "
        f"file. Put that beside it, or name it with projector= or --projector. {where}".rstrip()
        + "".join(reasons[:3])
    )
