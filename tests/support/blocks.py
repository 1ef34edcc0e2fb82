"""Random packed matrices, with `gguf`'s values for them."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Q

TYPES = [Q.F32, Q.F16, Q.BF16, Q.Q8_0, Q.Q4_K, Q.Q6_K]
SCALE_OFFSETS = {Q.Q8_0: [0], Q.Q4_K: [0, 2], Q.Q6_K: [208]}


def random_bytes(qtype, rows, length, seed=0):
    weights, size = gguf.GGML_QUANT_SIZES[qtype]
    return np.random.RandomState(seed).randint(0, 256, (rows, length // weights * size), dtype=np.uint8)


def with_scales(data, qtype, seed=0):
    """Block bytes with their half-precision scales made finite and small."""
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[qtype][1])
    for offset in SCALE_OFFSETS[qtype]:
        scales = np.random.RandomState(seed + offset).uniform(-0.01, 0.01, (len(blocks), 1))
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return data


def expanded(data, qtype):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(data, qtype).copy())


def random_matrix(qtype, rows, length, seed=0):
    """Packed bytes with finite values, and those values."""
    if qtype in SCALE_OFFSETS:
        data = with_scales(random_bytes(qtype, rows, length, seed), qtype, seed)
    else:
        values = np.random.RandomState(seed).randn(rows, length).astype(np.float32)
        data = gguf.quantize(values, qtype).view(np.uint8)
    return torch.from_numpy(data), expanded(data, qtype)
