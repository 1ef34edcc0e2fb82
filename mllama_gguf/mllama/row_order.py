"""Reads the order of the cross-attention's q and k rows from the weights.

Training ties a channel's norm weight to the length of the rows that compute it. Ollama's converter leaves the norms as
trained whatever it does to the rows, so the two correlate only once they are in the same order.
"""

import math
from collections.abc import Iterator, Mapping

import torch.nn.functional as F
from torch import Tensor

from mllama_gguf.loaders.decoder import deinterleaved
from mllama_gguf.loaders.tensors import StoredTensor
from mllama_gguf.quant.formats import dequantize
from mllama_gguf.quant.ggml_types import BLOCK_SIZES

_HEADS, _COLUMNS = 8, 1024  # The corner of each matrix that is read: a tenth of the 11B's q and k.
_MAX_HEAD_SIZE = 512
_CLEAR = 4.0  # Standard errors. Chance gives such a lead to about 2 in 100,000 random models.


def rows_are_interleaved(tensors: Mapping[str, StoredTensor]) -> bool | None:
    """None unless one order fits clearly better, over all layers. `tensors` are as Ollama wrote them."""
    plain = interleaved = variance = 0.0
    for norm, matrix in _pairs(tensors):
        weights, lengths = _ranks(norm.floats().abs()), _ranks(_channel_lengths(matrix, size := norm.shape[0]))
        plain += float(weights @ lengths)
        interleaved += float(weights @ deinterleaved(lengths, size))
        variance += 1 / (size - 1)  # Of Spearman's correlation between unrelated vectors.
    lead = abs(interleaved) - abs(plain)
    return lead > 0 if abs(lead) > _CLEAR * math.sqrt(variance) else None


def _pairs(tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[StoredTensor, StoredTensor]]:
    """Each norm with its projection. Those that do not fit are left for the check of the shapes to name."""
    for name, norm in tensors.items():
        is_norm = name.endswith(("cross_attn_q_norm.weight", "cross_attn_k_norm.weight"))
        if is_norm and (matrix := tensors.get(name.replace("_norm.", "_proj."))) and matrix.nbytes:
            match norm.shape, matrix.shape:
                case (size,), (rows, _) if size in range(2, _MAX_HEAD_SIZE + 1, 2) and rows % size == 0:
                    yield norm, matrix


def _channel_lengths(matrix: StoredTensor, head_size: int) -> Tensor:
    """`[head_size]`: the mean length of each channel's rows."""
    weights, size = BLOCK_SIZES[matrix.qtype]
    corner = matrix.packed()[: _HEADS * head_size, : _COLUMNS // weights * size]
    return dequantize(corner, matrix.qtype).norm(dim=1).view(-1, head_size).mean(0)


def _ranks(values: Tensor) -> Tensor:
    """Centred and of length 1, so that a dot product is a correlation. Equal values have equal ranks."""
    return F.normalize((values[:, None] - values).sign().sum(1), dim=0)
