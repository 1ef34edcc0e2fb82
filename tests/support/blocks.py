"""Random packed matrices, with an outside reference's values for them."""

import functools

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant.ggml_types import BLOCK_SIZES, ExtraType

# Where each block format has its half-precision scales.
_HALVES = {
    **{Q[name]: [0] for name in ("Q1_0", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS")},
    **{Q[name]: [0] for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")},
    **{Q[name]: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    ExtraType.Q2_0: [0],
    Q.Q2_K: [80, 82],
    Q.Q3_K: [108],
    Q.Q6_K: [208],
    Q.TQ1_0: [52],
    Q.TQ2_0: [64],
    Q.IQ1_M: [],
    Q.MXFP4: [],
    Q.NVFP4: [],
}
BLOCK_TYPES = sorted(_HALVES)
NATIVE_TYPES = [Q.F16, Q.BF16, ExtraType.F8_E4M3, *BLOCK_TYPES]
TYPES = [Q.F32, *NATIVE_TYPES]


def random_bytes(qtype, rows, length, seed=0):
    weights, size = BLOCK_SIZES[qtype]
    return np.random.RandomState(seed).randint(0, 256, (rows, length // weights * size), dtype=np.uint8)


def with_scales(data, qtype, seed=0):
    """Block bytes with their scales made finite and small."""
    blocks = data.reshape(-1, BLOCK_SIZES[qtype][1])
    if qtype == Q.IQ1_M:  # The top nibble of its scale.
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x10
    if qtype == Q.MXFP4:
        blocks[:, 0] = blocks[:, 0] % 8 + 118
    for offset in _HALVES[qtype]:
        scales = np.random.RandomState(seed + offset).uniform(-0.01, 0.01, (len(blocks), 1))
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return data


def _in_order(data, levels):
    """Blocks of a float16 scale and 16 bytes of fields, each of which picks one of the `levels`."""
    blocks, bits = data.reshape(-1, 18), len(levels).bit_length() - 1
    digits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(len(blocks), -1, bits)
    values = np.float32(levels)[digits @ 2 ** np.arange(bits)] * blocks[:, :2].copy().view(np.float16)
    return torch.from_numpy(values.reshape(*data.shape[:-1], -1))


# `gguf` cannot expand these. `test_formats.py` holds each function to ggml's own results.
BEYOND_GGUF = {
    Q.Q1_0: functools.partial(_in_order, levels=[-1, 1]),
    ExtraType.Q2_0: functools.partial(_in_order, levels=[-1, 0, 1, 2]),
    ExtraType.F8_E4M3: lambda data: torch.tensor(data).view(torch.float8_e4m3fn).float(),
}


def expanded(data, qtype):
    with np.errstate(all="ignore"):
        if qtype in BEYOND_GGUF:
            return BEYOND_GGUF[qtype](data)
        return torch.from_numpy(gguf.dequantize(data, qtype).copy())


@functools.lru_cache(maxsize=256)
def _random_matrix(qtype, rows, length, seed):
    if qtype in BLOCK_TYPES:
        data = with_scales(random_bytes(qtype, rows, length, seed), qtype, seed)
    else:
        values = np.random.RandomState(seed).randn(rows, length).astype(np.float32)
        if qtype == ExtraType.F8_E4M3:
            data = torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        else:
            data = gguf.quantize(values, qtype).view(np.uint8)
    return torch.from_numpy(data), expanded(data, qtype)


def random_matrix(qtype, rows, length, seed=0):
    """Packed bytes with finite values, and those values."""
    return tuple(tensor.clone() for tensor in _random_matrix(qtype, rows, length, seed))
