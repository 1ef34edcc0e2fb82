"""Gives a model built on the meta device the tensors of a checkpoint."""

import torch
from gguf import GGMLQuantizationType
from torch import nn

from mllama_gguf.loaders import Checkpoint, StoredTensor
from mllama_gguf.model.vision import VisionLayer
from mllama_gguf.quant.layers import Kernels, QuantEmbedding, QuantLinear


def _file_name(parameter: str) -> str:
    return parameter.replace("global_blk", "global.blk").replace(".table.", ".").replace("mm.", "mm.0.")


def assign_weights(model: nn.Module, checkpoint: Checkpoint, kernels: Kernels) -> None:
    """Matrices stay as the file has them, on its map. Vectors become float32."""
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name != "rope_freqs.weight"}
    for path, module in model.named_modules():
        if isinstance(module, VisionLayer) and not module.gated:
            tensors |= {f"{path}.{gate}": StoredTensor.of(torch.ones(1)) for gate in ("attn_gate", "ffn_gate")}
    _check_fit(model, tensors, checkpoint)

    for path, module in list(model.named_modules()):
        own = {name: tensors[_file_name(f"{path}.{name}")] for name, _ in module.named_parameters(recurse=False)}
        if isinstance(module, nn.Linear | nn.Embedding) and own["weight"].qtype != GGMLQuantizationType.F32:
            packed, qtype = own["weight"].packed(), own["weight"].qtype
            if isinstance(module, nn.Embedding):
                model.set_submodule(path, QuantEmbedding(packed, qtype))
            else:
                bias = own["bias"].floats() if "bias" in own else None
                model.set_submodule(path, QuantLinear(packed, qtype, bias, kernels))
        else:
            for name, tensor in own.items():
                setattr(module, name, nn.Parameter(tensor.floats(), requires_grad=False))


def _check_fit(model: nn.Module, tensors: dict[str, StoredTensor], checkpoint: Checkpoint) -> None:
    error = checkpoint.metadata.error
    shapes = {_file_name(name): tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for name, shape in shapes.items():
        if name not in tensors:
            raise error(f"the tensor {name} is missing")
        if tensors[name].shape != shape:
            raise error(f"{name} has the shape {tensors[name].shape}, but the file's keys imply {shape}")
    if surplus := sorted(tensors.keys() - shapes.keys()):
        raise error(f"the tensor {surplus[0]} has no place in the model")
