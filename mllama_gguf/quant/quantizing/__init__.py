"""From floats to a block format: a search for each block's numbers, and then their packing."""

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from mllama_gguf.errors import warn_once
from mllama_gguf.quant import library
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import QuantType
from mllama_gguf.quant.quantizing import search
from mllama_gguf.quant.quantizing.packing import ENCODINGS

FLOATS: dict[QuantType, torch.dtype] = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
WRITABLE = (*FLOATS, *ENCODINGS)
_SEARCHABLE = 1e12  # Past any block format, and short of overflowing the sums of the search.
_SLICE = 1 << 20  # Weights at a time, so that what is made from them stays in the processor's cache.


def as_floats(packed: Tensor, qtype: QuantType) -> Tensor:
    """Like `dequantize`, but `FLOATS` are only viewed, in their own type. That is free, and must not be traced."""
    return packed.view(FLOATS[qtype]) if qtype in FLOATS else dequantize(packed, qtype)


@torch.no_grad()
def quantize(weight: Tensor, qtype: QuantType) -> Tensor:
    """Pack floats `[..., weights per row]` as uint8 `[..., bytes per row]`, in the file's layout.

    Each block's scales are searched for the least squared error, in which large weights count for more. The work is
    done on the CPU, and the result is on the device of `weight`.

    Raises:
        ValueError: The type cannot be written, its blocks do not divide the rows, or a weight is not finite or is
            too large for it.
    """
    if qtype not in WRITABLE:
        names = ", ".join(known.name for known in WRITABLE)
        raise ValueError(f"Cannot quantize to the type {getattr(qtype, 'name', qtype)}. Supported: {names}.")
    qtype = GGMLQuantizationType(qtype)
    weights, size = GGML_QUANT_SIZES[qtype]
    if not weight.is_floating_point() or weight.ndim == 0 or weight.shape[-1] % weights:
        raise ValueError(
            f"{qtype.name} takes floats in rows that {weights} divides, got {weight.dtype} of shape "
            f"{tuple(weight.shape)}."
        )
    blocks, step = weight.reshape(-1, weights), _SLICE // weights
    out = torch.empty(len(blocks), size, dtype=torch.uint8, device="cpu")
    for start in range(0, len(blocks), step):
        out[start : start + step] = _packed(blocks[start : start + step].cpu(), qtype)
    return out.view(*weight.shape[:-1], weight.shape[-1] // weights * size).to(weight.device)


def _packed(blocks: Tensor, qtype: GGMLQuantizationType) -> Tensor:
    blocks = blocks.float().contiguous()
    least, greatest = blocks.aminmax()
    if not (peak := torch.maximum(-least, greatest)).isfinite():
        raise ValueError("A weight is NaN or infinite.")
    too_large = ValueError(f"A weight of size {float(peak):.3g} is too large for {qtype.name}.")
    if qtype in FLOATS:
        if not peak.to(FLOATS[qtype]).isfinite():
            raise too_large
        return blocks.to(FLOATS[qtype]).view(torch.uint8)
    if reason := library.why_unavailable():
        warn_once(f"mllama_gguf is quantizing with plain PyTorch operators, slower than its CPU kernels: {reason}.")
    grid, pack = ENCODINGS[qtype]
    found = (search.plain if reason else search.native)(blocks, grid)
    if peak > _SEARCHABLE or not torch.maximum(found.d.abs(), found.dmin.abs()).max().half().isfinite():
        raise too_large
    return pack(found)
