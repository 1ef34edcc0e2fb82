"""Runs diffusers' key converters on stand-ins, and keeps what they did, so that no weight is read or copied for it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.parts import HIGH_NOISE, TRANSFORMER, parts_of
from mllama_gguf.packing.state_dict import squeezed, with_whole_rows

Tensors = dict[str, StoredTensor]

_PREFIX = "model.diffusion_model."  # ComfyUI's.
# If these leave a matrix's row length alone, they move whole rows, and so can move packed ones.
_BY_ROWS = {"chunk", "split", "split_with_sizes", "cat", "concat", "clone", "contiguous", "__getitem__"}
_MARKER = re.compile(r"__\w+__")  # An empty tensor, which names a variant. It may be on either side of the prefix.
# The name in the file, and in the model, of what diffusers' converters miss.
_OVERLOOKED = {
    "img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
    "prompt_adaln_single.": "prompt_adaln.",
}
# ComfyUI calls these a norm's weight, and the converters for Flux and Chroma know them only as its scale.
_NORM_WEIGHT = re.compile(r"(\.norm\.(?:query|key)_norm|^distilled_guidance_layer\.norms\.\d+)\.weight$")


def tensors_of(file: GGUFFile) -> Tensors:
    """The transformer's. Of a file that gives them a prefix, all else but a marker is some other model's."""
    parts = parts_of(file)
    found = [parts[name].tensors if name in parts else {} for name in (TRANSFORMER, HIGH_NOISE, "")]
    markers = {name: each for part in found for name, each in part.items() if _MARKER.fullmatch(name)}
    own, high_noise, bare = ({name: part[name] for name in part if name not in markers} for part in found)
    if own.keys() & bare.keys():
        raise file.metadata.error(f"some tensors are stored twice, with and without the prefix {_PREFIX}")
    return {_respelled(name): each for name, each in (own or high_noise or bare).items()} | markers


def _respelled(name: str) -> str:
    for theirs, ours in _OVERLOOKED.items():
        name = name.replace(theirs, ours)
    return name


def unfolded(tensors: Tensors, wanted: Mapping[str, Tensor]) -> Tensors:
    """In the model's shapes, where the file could not hold those.

    stable-diffusion.cpp stores at most four dimensions, and so makes one of the first two of five. A matrix whose
    blocks cross its rows is saved with several rows as one.
    """

    def unfold(tensor: StoredTensor, shape: torch.Size) -> StoredTensor:
        whole = replace(tensor, shape=tuple(shape))
        if len(shape) == 5:
            folded: tuple[int, ...] = (shape[0] * shape[1], *shape[2:])
        elif len(shape) == 2 and whole.nbytes == tensor.nbytes and not whole.has_whole_rows:
            folded = with_whole_rows(whole).shape
        else:
            return tensor
        return whole if squeezed(tensor.shape) == squeezed(folded) else tensor

    return {name: unfold(tensor, wanted[name].shape) if name in wanted else tensor for name, tensor in tensors.items()}


def namings(class_name: str, tensors: Tensors, config: Mapping[str, Any]) -> Iterator[Tensors | Exception]:
    """The ways to read the file for this class: as it is, and through diffusers' converter, or else why that failed."""
    yield tensors
    if convert := SINGLE_FILE_LOADABLE_CLASSES.get(class_name, {}).get("checkpoint_mapping_fn"):
        prefix = _PREFIX if class_name.startswith("UNet") else ""  # That converter takes only what has it.
        if class_name.startswith(("Flux", "Chroma")):
            tensors = {_NORM_WEIGHT.sub(r"\1.scale", name): each for name, each in tensors.items()}
        prefixed = {prefix + name: each for name, each in tensors.items()}
        try:
            yield _converted(partial(convert, config=dict(config)), prefixed)
        except Exception as error:  # A converter that meets another model fails in any way.
            yield error


@dataclass(frozen=True)
class _Recipe:
    """How a stand-in came about."""

    make: Callable[[Callable[[StoredTensor], Tensor]], Tensor]  # From a way to load each source.
    sources: dict[str, StoredTensor]
    by_rows: bool = True

    def stored(self, shape: tuple[int, ...]) -> StoredTensor:
        first, *others = self.sources.values()
        is_packed = len(first.shape) == 2 and first.has_whole_rows
        if self.by_rows and is_packed and all(other.qtype == first.qtype for other in others):
            # One storage each: views of a shared one would look aliased to the compiler and to savers.
            return StoredTensor(
                lambda: torch.from_numpy(self.make(StoredTensor.packed).numpy()).flatten(), first.qtype, shape
            )
        return StoredTensor.computed(lambda: self.make(StoredTensor.floats).float().contiguous(), shape)


class _Tracing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.recipes: dict[Tensor, _Recipe] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("cat", "concat") and len(args[0]) == 1:  # It would only copy.
            return args[0][0]
        if name == "split" and isinstance(args[1], list | tuple):
            dim = args[2] if len(args) > 2 else kwargs.get("dim", 0)
            args = args[0], _scaled(args[1], args[0].shape[dim]), *args[2:]
        result = func(*args, **kwargs)
        given = [each for arg in (*args, *kwargs.values()) for each in _items(arg) if isinstance(each, Tensor)]
        if not (inputs := [self.recipes[each] for each in given if each in self.recipes]):
            return result

        def make(index: int, load: Callable[[StoredTensor], Tensor]) -> Tensor:
            def real(arg: Any) -> Any:
                if isinstance(arg, list | tuple):
                    return type(arg)(map(real, arg))
                return self.recipes[arg].make(load) if isinstance(arg, Tensor) and arg in self.recipes else arg

            return _items(func(*real(args), **{key: real(value) for key, value in kwargs.items()}))[index]

        moves_rows = name in _BY_ROWS and (name != "__getitem__" or isinstance(args[1], slice))
        moves_rows &= len(inputs) == len(given) and all(each.by_rows for each in inputs)
        sources = {key: source for each in inputs for key, source in each.sources.items()}
        for index, out in enumerate(_items(result)):
            if isinstance(out, Tensor) and out not in self.recipes:
                by_rows = moves_rows and all(each.shape[1:] == out.shape[1:] for each in given)
                self.recipes[out] = _Recipe(partial(make, index), sources, by_rows)
        return result


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _scaled(sizes: Any, total: int) -> Any:
    """Some converters split by the published model's sizes. Another width has the same proportions."""
    whole = sum(sizes)
    return sizes if any(size * total % whole for size in sizes) else [size * total // whole for size in sizes]


def _converted(convert: Callable[..., dict[str, Tensor]], tensors: Tensors) -> Tensors:
    tracing = _Tracing()
    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    originals = {stand_ins[name]: tensor for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        shared = replace(tensor, read=cache(tensor.read))  # Without a map, each piece would keep a copy of the whole.
        tracing.recipes[stand_ins[name]] = _Recipe(partial(_load, shared), {name: tensor})
    with tracing:
        results = convert(checkpoint=stand_ins)

    converted, used = {}, set[str]()
    for name, result in results.items():
        if recipe := tracing.recipes.get(result):
            converted[name] = originals.get(result) or recipe.stored(tuple(result.shape))
            used.update(recipe.sources)
        else:  # A constant of the converter's own.
            converted[name] = StoredTensor.computed(result.float, tuple(result.shape))
    # What a converter takes out and drops is not needed. What it never looks at is surplus.
    return converted | {name: tensors[name] for name in stand_ins.keys() & tensors.keys() - used - converted.keys()}


def _load(tensor: StoredTensor, load: Callable[[StoredTensor], Tensor]) -> Tensor:
    return load(tensor)
