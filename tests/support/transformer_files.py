"""Each family's small model as a GGUF file, laid out as ComfyUI's converter does, and hollow files of any size."""

import diffusers
import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Q

from support.diffusion import bf16
from support.families import FAMILIES
from support.files import write


def _is_quantized(name, tensor):
    return name.endswith("weight") and tensor.ndim == 2 and tensor.shape[1] % 32 == 0


@torch.no_grad()
def dense(name):
    """Its weights are those that `write_model` stores exactly. None is zero, as some are at the start."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(diffusers, name)(**FAMILIES[name].config).eval().requires_grad_(False)
        for key, weight in model.state_dict().items():
            if weight.is_floating_point():
                weight.add_(torch.randn_like(weight) * 0.02)
                if _is_quantized(key, weight):
                    weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), Q.Q8_0), Q.Q8_0)))
                else:
                    weight.copy_(weight.bfloat16())
    return model


def write_model(path, state, *, comfy=False, tensors=None):
    """With `comfy`, names have its prefix, leading sizes of 1 are dropped, and convolutions are rows of 256."""
    keys, stored = {"general.architecture": "test"}, {}
    for key, weight in state.items():
        name, weight = "model.diffusion_model." * comfy + key, weight.float().contiguous()
        if _is_quantized(key, weight):
            stored[name] = gguf.quantize(weight.numpy(), Q.Q8_0), Q.Q8_0
            continue
        if comfy and weight.ndim == 4 and weight.numel() % 256 == 0:
            keys[f"comfy.gguf.orig_shape.{name}"], weight = list(weight.shape), weight.reshape(-1, 256)
        while comfy and weight.ndim in (2, 3) and len(weight) == 1 and not key.endswith("weight"):
            weight = weight[0]
        stored[name] = bf16(torch.atleast_1d(weight))
    return write(path, keys, stored | (tensors or {}))


def config_of(name):
    return {"_class_name": name, **FAMILIES[name].config}


def output(model, name, **options):
    """All of it, flat."""
    parts = torch.utils._pytree.tree_leaves(model(**FAMILIES[name].inputs(), **options))
    return torch.cat([part.flatten() for part in parts if isinstance(part, torch.Tensor)])


def write_hollow(path, shapes):
    """Only the header is written. The rest of the file is a hole."""
    writer = gguf.GGUFWriter(path, "test")
    size = 0
    for name, shape in shapes.items():
        qtype = Q.Q4_0 if len(shape) == 2 and shape[1] % 32 == 0 else Q.F16
        weights, block = gguf.GGML_QUANT_SIZES[qtype]
        count = int(np.prod(shape)) // weights * block
        writer.add_tensor_info(name, shape, None, count, qtype)
        size += -(-count // 32) * 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + 32 + size)
    return path
