"""Gives a model that was built on the meta device a file's tensors, and takes them back.

`rename` maps each name in the model's state dict to the name of its tensor in the file.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from gguf import GGMLQuantizationType
from torch import Tensor, nn

from mllama_gguf.errors import warn_once
from mllama_gguf.loaders import StoredTensor
from mllama_gguf.packing.unrounded import copied, is_rounded, keep, unrounded
from mllama_gguf.quant.formats import row_length
from mllama_gguf.quant.ggml_types import BLOCK_SIZES, QuantType
from mllama_gguf.quant.layers import Kernels, QuantEmbedding, QuantLinear, use_kernels
from mllama_gguf.quant.quantizing import FLOATS

Rename = Callable[[str], str]
MakeLinear = Callable[[Tensor, QuantType, Tensor | None, Kernels, torch.dtype], nn.Module]
MakeUnaligned = Callable[[Tensor, QuantType, Tensor | None, Kernels, torch.dtype, int], nn.Module]  # And in_features.

_LARGE = 1 << 28  # Bytes of expanded matrices that are worth a warning.


def state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that a file must hold. A tied parameter is listed once, under its first name."""
    names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def key_errors(
    model: nn.Module, tensors: Mapping[str, StoredTensor], rename: Rename = str
) -> Iterator[tuple[str, str]]:
    """The name and the fault of each tensor that is missing, unexpected or of another shape. No weight is read."""
    shapes = {rename(name): tuple(tensor.shape) for name, tensor in state_dict(model).items()}
    for name, shape in shapes.items():
        if name not in tensors:
            yield name, "is missing"
        elif squeezed(tensors[name].shape) != squeezed(shape):  # Converters drop and add sizes of 1.
            yield name, f"has the shape {tensors[name].shape}, but the configuration implies {shape}"
    for name in sorted(tensors.keys() - shapes.keys()):
        yield name, "has no place in the model"


def squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def with_whole_rows(matrix: StoredTensor) -> StoredTensor:
    """The same bytes, with the fewest rows as one that end where a block does."""
    rows, length = matrix.shape
    joined = math.lcm(length, BLOCK_SIZES[matrix.qtype][0])
    return replace(matrix, shape=(rows * length // joined, joined))


def quant_linear(
    packed: Tensor, qtype: QuantType, bias: Tensor | None, kernels: Kernels, dtype: torch.dtype
) -> QuantLinear:
    use_kernels(layer := QuantLinear(packed, qtype, bias, "torch"), kernels)
    return layer


def fill(
    model: nn.Module,
    tensors: Mapping[str, StoredTensor],
    kernels: Kernels,
    *,
    rename: Rename = str,
    dtype_of: Callable[[str], torch.dtype] = lambda _: torch.float32,
    is_dense: Callable[[str], bool] = lambda _: False,
    make_linear: MakeLinear = quant_linear,
    make_unaligned: MakeUnaligned | None = None,
) -> None:
    """Give an empty model its `tensors`, which have no `key_errors`. They are frozen, and tied ones stay tied.

    Each `nn.Linear` and `nn.Embedding` becomes a packed layer on the file's map, unless it is stored in F32, is of a
    subclass, or `is_dense(path)`. Everything else is expanded to `dtype_of(name)`. So is a matrix whose blocks cross
    its rows, unless it is a linear layer's and there is `make_unaligned`.
    """
    stored = {
        empty: replace(tensors[rename(name)], shape=tuple(empty.shape)) for name, empty in state_dict(model).items()
    }
    loaded: dict[Tensor, Tensor] = {}
    sources: dict[Tensor, StoredTensor] = {}
    expanded = 0

    def floats(name: str, empty: Tensor) -> Tensor:
        if empty not in loaded:
            exact, dtype = stored[empty].floats(), dtype_of(name) if empty.is_floating_point() else empty.dtype
            # A later cast would have to keep a quantized one in float32, at several times the size.
            if stored[empty].qtype not in FLOATS or is_rounded(exact, dtype):
                sources[empty] = copied(stored[empty])
            values = exact.to(dtype)
            loaded[empty] = nn.Parameter(values, requires_grad=False) if isinstance(empty, nn.Parameter) else values
        return loaded[empty]

    def keep_sources(module: nn.Module, own: Mapping[str, Tensor]) -> None:
        keep(module, {name: sources[empty] for name, empty in own.items() if empty in sources})

    for path, module in list(model.named_modules(remove_duplicate=False)):
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        own = {name: empty for name, empty in own.items() if empty in stored}
        if type(module) in (nn.Linear, nn.Embedding) and "weight" in own and not is_dense(path):
            weight, dtype = stored[own["weight"]], dtype_of(f"{path}.weight")
            if not (weight.has_whole_rows or (make_unaligned and isinstance(module, nn.Linear))):
                expanded += math.prod(weight.shape) * dtype.itemsize
            elif weight.qtype != GGMLQuantizationType.F32:
                packed = loaded[own["weight"]].data if own["weight"] in loaded else with_whole_rows(weight).packed()
                if isinstance(module, nn.Linear):
                    bias = floats(f"{path}.bias", own["bias"]) if "bias" in own else None
                    if make_unaligned and not weight.has_whole_rows:
                        layer = make_unaligned(packed, weight.qtype, bias, kernels, dtype, module.in_features)
                    else:
                        layer = make_linear(packed, weight.qtype, bias, kernels, dtype)
                else:
                    layer = QuantEmbedding(packed, weight.qtype).to(dtype)
                    layer.kernels = kernels
                layer.weight = loaded.setdefault(own["weight"], layer.get_parameter("weight"))
                model.set_submodule(path, layer)
                keep_sources(layer, own)
                continue
        for name, empty in own.items():
            setattr(module, name, floats(f"{path}.{name}".lstrip("."), empty))
        keep_sources(module, own)
    if expanded > _LARGE:
        warn_once(f"The file's blocks cross the rows of some matrices, which are expanded to {expanded / 1e9:.1f} GB.")
    model.eval()


def stored_tensors(model: nn.Module, rename: Rename = str) -> dict[str, StoredTensor]:
    """The way back from `fill`. Each tensor is brought to the CPU only when it is read.

    The types and shapes hold for offloaded weights too, though those cannot be read.
    """
    return {rename(name): _stored(model, name, tensor.detach()) for name, tensor in state_dict(model).items()}


def _stored(model: nn.Module, name: str, tensor: Tensor) -> StoredTensor:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(owner, QuantLinear | QuantEmbedding) and tensor.dtype == torch.uint8:
        return StoredTensor(lambda: tensor.cpu().flatten(), owner.qtype, (len(tensor), row_length(tensor, owner.qtype)))
    return StoredTensor.computed(partial(unrounded, owner, attribute, tensor), tuple(tensor.shape) or (1,))
