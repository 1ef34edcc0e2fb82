"""Gives a model built on the meta device the tensors of a checkpoint, and takes them back."""

from collections.abc import Callable, Iterator

import torch
from gguf import GGMLQuantizationType
from torch import Tensor, nn

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import StoredTensor
from mllama_gguf.mllama.attention import Attention
from mllama_gguf.mllama.checkpoint import Checkpoint
from mllama_gguf.mllama.names import file_name
from mllama_gguf.mllama.vision import VisionLayer
from mllama_gguf.packing.offload import has_weights_away
from mllama_gguf.quant.formats import row_length
from mllama_gguf.quant.layers import Kernels, QuantEmbedding, QuantLinear, use_kernels, use_native


def _tensors_for(model: nn.Module, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name != "rope_freqs.weight"}
    one = StoredTensor.computed(lambda: torch.ones(1, dtype=torch.float32), (1,))
    for path, module in model.named_modules():
        if isinstance(module, VisionLayer) and not module.gated:
            tensors |= {f"{path}.{gate}": one for gate in ("attn_gate", "ffn_gate")}
    return tensors


def misfits(model: nn.Module, checkpoint: Checkpoint) -> Iterator[GGUFError]:
    """An error for each tensor that is missing, surplus or of the wrong shape."""
    tensors = _tensors_for(model, checkpoint)
    shapes = {file_name(name): tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for name, shape in shapes.items():
        if name not in tensors:
            yield checkpoint.tensor_error(name, "is missing")
        elif tensors[name].shape != shape:
            yield checkpoint.tensor_error(name, f"has the shape {tensors[name].shape}, but the keys imply {shape}")
    for name in sorted(tensors.keys() - shapes.keys()):
        yield checkpoint.tensor_error(name, "has no place in the model")


def stored_tensors(model: nn.Module) -> dict[str, StoredTensor]:
    """The way back from `assign_weights`. Each tensor is brought to the CPU only when it is read."""
    if has_weights_away(model):
        raise ValueError("Cannot save a model whose weights are offloaded. Load it with device='cpu', and save that.")
    return described_tensors(model)


def described_tensors(model: nn.Module, named: Callable[[str], str] = file_name) -> dict[str, StoredTensor]:
    """The types and shapes hold for offloaded weights too, though those cannot be read."""
    tensors = {}
    for name, parameter in model.named_parameters():
        tensors[named(name)] = _stored(parameter.detach(), model.get_submodule(name.rpartition(".")[0]))
    return tensors


def _stored(tensor: Tensor, owner: nn.Module) -> StoredTensor:
    if isinstance(owner, QuantLinear | QuantEmbedding) and tensor.dtype == torch.uint8:
        return StoredTensor(lambda: tensor.cpu().flatten(), owner.qtype, (len(tensor), row_length(tensor, owner.qtype)))
    return StoredTensor.computed(lambda: tensor.to("cpu", torch.float32), tuple(tensor.shape))


def assign_weights(model: nn.Module, checkpoint: Checkpoint, kernels: Kernels) -> None:
    """Matrices stay as the file has them, on its map. Vectors become float32. Tied weights stay one parameter."""
    tensors = _tensors_for(model, checkpoint)
    # A tied parameter is listed once, under its first name.
    stored = {parameter: tensors[file_name(name)] for name, parameter in model.named_parameters()}
    loaded: dict[nn.Parameter, nn.Parameter] = {}

    def load(parameter: nn.Parameter, *, packed: bool = False) -> nn.Parameter:
        if parameter not in loaded:
            tensor = stored[parameter]
            loaded[parameter] = nn.Parameter(tensor.packed() if packed else tensor.floats(), requires_grad=False)
        return loaded[parameter]

    for path, module in list(model.named_modules()):
        own = dict(module.named_parameters(recurse=False))
        if isinstance(module, nn.Linear | nn.Embedding) and stored[own["weight"]].qtype != GGMLQuantizationType.F32:
            weight, qtype = load(own["weight"], packed=True), stored[own["weight"]].qtype
            layer: nn.Module
            if isinstance(module, nn.Embedding):
                layer = QuantEmbedding(weight, qtype)
                layer.kernels = kernels
            else:
                layer = QuantLinear(weight, qtype, load(own["bias"]) if "bias" in own else None, "torch")
                use_kernels(layer, kernels)
            layer.weight = weight
            model.set_submodule(path, layer)
        elif isinstance(module, Attention):
            module.kernels, module.native = kernels, use_native(kernels)
        else:
            for name, parameter in own.items():
                setattr(module, name, load(parameter))
