"""Pairs the text file of a two-file model with its projector, the file that holds the vision tower."""

from mllama_gguf.errors import GGUFError, warn_once
from mllama_gguf.loaders.files import GGUFFile, open_gguf
from mllama_gguf.loaders.sources import Source

_PUBLISHED = "leafspark/Llama-3.2-11B-Vision-Instruct-GGUF/Llama-3.2-11B-Vision-Instruct-mmproj.f16.gguf"


def is_vision(tensor_name: str) -> bool:
    return tensor_name.startswith(("v.", "mm."))


def open_projector(source: Source, text: GGUFFile, *, disable_mmap: bool) -> GGUFFile:
    file = open_gguf(source, disable_mmap=disable_mmap)
    keys, model = file.metadata, text.metadata.path.name
    if (architecture := keys.get("general.architecture", str)) != "mllama":
        raise keys.error(f"this is no projector for {model}: its architecture is {architecture!r:.80}, not 'mllama'")
    if other := next((name for name in file.tensors if not is_vision(name)), None):
        raise keys.error(f"the tensor {other} has no place in a projector")
    if "mm.0.weight" not in file.tensors:
        raise keys.error("the tensor mm.0.weight is missing")
    width, wanted = file.tensors["mm.0.weight"].shape[0], text.metadata.size("mllama.embedding_length")
    if width != wanted:
        raise keys.error(f"this projector is for another model: it gives a width of {width}, and {model} has {wanted}")
    return file


def find_projector(source: Source, text: GGUFFile, *, disable_mmap: bool) -> GGUFFile | str:
    """The projector that goes with `source`, or else what to tell someone who asks about a picture."""
    if own := source.own_projector():
        return open_projector(own, text, disable_mmap=disable_mmap)

    # A folder of downloads holds other models' projectors too, which must not stop this one from loading.
    fitting, reasons = [], []
    for candidate in source.other_projectors():
        try:
            fitting.append(open_projector(candidate, text, disable_mmap=disable_mmap))
        except (GGUFError, OSError) as error:
            reasons.append(f" Passed over {error}")
    if len(fitting) > 1:
        warn_once(f"Several projectors fit {source.path}. Using {fitting[0].paths[0].name}; projector= picks another.")
    if fitting:
        return fitting[0]
    return (
        f"{source.path} is the text half of a two-file model, and pictures need its projector: the *mmproj*.gguf "
        f"file. Put that beside it, or name it with projector= or --projector. The 11B Instruct's is on the Hub, "
        f"as {_PUBLISHED}.{''.join(reasons[:3])}"
    )
