"""Dequantization in plain operators: the reference, and the path for any device.

Each format's function maps uint8 blocks `[..., bytes]` to their `Groups`, or for a float type to float32 `[..., 1]`.
"""

from collections.abc import Callable

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.quant.formats import bits, codebooks, k_quants, uniform
from mllama_gguf.quant.formats.groups import Groups
from mllama_gguf.quant.ggml_types import BLOCK_SIZES, ExtraType, QuantType, quant_type

FORMATS: dict[QuantType, Callable[[Tensor], Groups | Tensor]] = {
    GGMLQuantizationType.F32: bits.f32,
    GGMLQuantizationType.F16: bits.f16,
    GGMLQuantizationType.BF16: bits.bf16,
    ExtraType.F8_E4M3: bits.f8_e4m3,
    GGMLQuantizationType.Q1_0: uniform.q1_0,
    ExtraType.Q2_0: uniform.q2_0,
    GGMLQuantizationType.Q4_0: uniform.q4_0,
    GGMLQuantizationType.Q4_1: uniform.q4_1,
    GGMLQuantizationType.Q5_0: uniform.q5_0,
    GGMLQuantizationType.Q5_1: uniform.q5_1,
    GGMLQuantizationType.Q8_0: uniform.q8_0,
    GGMLQuantizationType.TQ1_0: uniform.tq1_0,
    GGMLQuantizationType.TQ2_0: uniform.tq2_0,
    GGMLQuantizationType.Q2_K: k_quants.q2_k,
    GGMLQuantizationType.Q3_K: k_quants.q3_k,
    GGMLQuantizationType.Q4_K: k_quants.q4_k,
    GGMLQuantizationType.Q5_K: k_quants.q5_k,
    GGMLQuantizationType.Q6_K: k_quants.q6_k,
    GGMLQuantizationType.IQ1_S: codebooks.iq1_s,
    GGMLQuantizationType.IQ1_M: codebooks.iq1_m,
    GGMLQuantizationType.IQ2_XXS: codebooks.iq2_xxs,
    GGMLQuantizationType.IQ2_XS: codebooks.iq2_xs,
    GGMLQuantizationType.IQ2_S: codebooks.iq2_s,
    GGMLQuantizationType.IQ3_XXS: codebooks.iq3_xxs,
    GGMLQuantizationType.IQ3_S: codebooks.iq3_s,
    GGMLQuantizationType.IQ4_NL: codebooks.iq4_nl,
    GGMLQuantizationType.IQ4_XS: codebooks.iq4_xs,
    GGMLQuantizationType.MXFP4: codebooks.mxfp4,
    GGMLQuantizationType.NVFP4: codebooks.nvfp4,
}
_FROM_WORDS: dict[QuantType, Callable[[Tensor], Tensor]] = {
    GGMLQuantizationType.F16: bits.computed_half,
    GGMLQuantizationType.BF16: bits.computed_bfloat,
}


def row_length(packed: Tensor, qtype: QuantType) -> int:
    """How many weights a row of `packed` holds. Raises if it is not whole blocks of a supported type."""
    if qtype not in FORMATS:
        supported = ", ".join(known.name for known in FORMATS)
        raise ValueError(f"Cannot dequantize the type {getattr(qtype, 'name', qtype)}. Supported: {supported}.")
    weights, size = BLOCK_SIZES[qtype]
    if packed.dtype != torch.uint8 or packed.ndim == 0 or packed.shape[-1] % size:
        raise ValueError(
            f"Packed {quant_type(qtype).name} weights are uint8 rows of {size}-byte blocks, "
            f"got {packed.dtype} of shape {tuple(packed.shape)}."
        )
    return packed.shape[-1] // size * weights


def matrix_shape(packed: Tensor, qtype: QuantType) -> tuple[int, int]:
    """The rows of a packed matrix, and the weights in each."""
    if packed.ndim != 2 or 0 in packed.shape:
        raise ValueError(f"Packed weights have the shape [rows, bytes per row], got {tuple(packed.shape)}.")
    return packed.shape[0], row_length(packed, qtype)


def expand(packed: Tensor, qtype: QuantType, dtype: torch.dtype) -> Tensor:
    """`dequantize`, with a row's weights still on the several axes along which they were unpacked."""
    length = row_length(packed, qtype)
    weights, size = BLOCK_SIZES[qtype]
    blocks = FORMATS[qtype](packed.unflatten(-1, (length // weights, size)))
    return blocks.weights(dtype) if isinstance(blocks, Groups) else blocks.to(dtype)


def dequantize(packed: Tensor, qtype: QuantType, dtype: torch.dtype = torch.float32) -> Tensor:
    """Expand uint8 `[..., bytes per row]`, in the file's layout, to `[..., weights per row]`.

    In float32 the result equals ggml's bit for bit. Other types are that result, rounded once.
    """
    return expand(packed, qtype, dtype).flatten(packed.ndim - 1)


def operands(x: Tensor, packed: Tensor, qtype: QuantType) -> tuple[Tensor, Tensor]:
    """For a compiled sum of products: a matrix's float32 weights `[rows, ...]`, and `x` `[tokens, n]` in their order.

    A CPU's loop would look floats up one by one, so there they are computed.
    """
    if bits.in_long_loop(packed):
        if qtype == ExtraType.F8_E4M3:
            return bits.computed_e4m3(packed.int()), x
        if qtype in _FROM_WORDS and x.shape[1] % 16 == 0:
            return _FROM_WORDS[qtype](bits.interleaved_words(packed)), x.unflatten(1, (-1, 2, 8)).mT.flatten(1)
    return expand(packed, qtype, torch.float32), x
