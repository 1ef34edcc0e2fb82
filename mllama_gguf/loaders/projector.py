"""Pairs the text file of a two-file model with its projector, the file that holds the vision tower."""

from mllama_gguf.errors import GGUFError, warn_once
from mllama_gguf.loaders.files import GGUFFile, open_gguf
from mllama_gguf.loaders.sources import Source
from mllama_gguf.loaders.sources.names import model_name

_PUBLISHED = "leafspark/Llama-3.2-11B-Vision-Instruct-GGUF/Llama-3.2-11B-Vision-Instruct-mmproj.f16.gguf"
_WITHOUT = "To go without images, pass projector=False or --no-projector."


class _OtherArchitecture(GGUFError):
    """Such as LLaVA's projector, whose stock name fits any model."""


def is_vision(tensor_name: str) -> bool:
    return tensor_name.startswith(("v.", "mm."))


def open_projector(source: Source, text: GGUFFile, *, disable_mmap: bool) -> GGUFFile:
    file = open_gguf(source, disable_mmap=disable_mmap)
    keys, model = file.metadata, text.metadata.path.name
    if (architecture := keys.get("general.architecture", str)) != "mllama":
        raise _OtherArchitecture(f"{keys.path}: this is no projector for MLlama, but for {architecture!r:.80}.")
    if other := next((name for name in file.tensors if not is_vision(name)), None):
        raise keys.error(f"the tensor {other} has no place in a projector")
    if "mm.0.weight" not in file.tensors:
        raise keys.error("the tensor mm.0.weight is missing")
    width, wanted = file.tensors["mm.0.weight"].shape[0], text.metadata.size("mllama.embedding_length")
    if width != wanted:
        raise keys.error(f"this projector is for another model: it gives a width of {width}, and {model} has {wanted}")
    return file


def find_projector(source: Source, text: GGUFFile, *, disable_mmap: bool) -> GGUFFile | str:
    """The projector that goes with `source`, or else what to tell someone who asks about an image.

    One that is absent or another model's does not stop the text from loading. A failure to fetch one does, and so
    does damage to the model's own.
    """
    try:
        return _find(source, text, disable_mmap)
    except OSError as error:
        raise type(error)(f"Cannot get the model's projector. {str(error).rstrip('.')}. {_WITHOUT}") from error


def _find(source: Source, text: GGUFFile, disable_mmap: bool) -> GGUFFile | str:
    candidates, reasons, fault = source.projectors(), [], None
    for index, (name, own, fetch) in enumerate(candidates):
        if fetch is None or (fault and not own):
            break
        fetched = None
        try:
            file = open_projector(fetched := fetch(), text, disable_mmap=disable_mmap)
        except (GGUFError, OSError) as error:
            absent = isinstance(error, FileNotFoundError | IsADirectoryError) and not isinstance(error, ConnectionError)
            if isinstance(error, OSError) and not absent and (own or fetched is None):
                raise
            reasons.append(f" Passed over {name} ({error})")
            if own and isinstance(error, GGUFError) and not isinstance(error, _OtherArchitecture):
                fault = fault or error
            continue
        if fault or (not own and any(model_name(other.name) != model_name(name) for other in candidates[index:])):
            warn_once(f"Using {name}, of several projectors with {source.path}. projector= names another.")
        return file
    if fault:
        raise GGUFError(f"{fault} {_WITHOUT}")
    return (
        f"{source.path} is the text half of a two-file model, and images need its projector: the *mmproj*.gguf "
        f"file. Put that beside it, or name it with projector= or --projector. The 11B Instruct's is on the Hub, "
        f"as {_PUBLISHED}.{''.join(reasons[:3])}"
    )
