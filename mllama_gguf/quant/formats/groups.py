"""What every block format comes down to."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mllama_gguf.quant.formats.bits import LANES, in_long_loop, materialized


class Groups(NamedTuple):
    """A block's weights, in groups of equal size that each have a scale. A weight is `scale * quant - min`."""

    quants: Tensor  # Small integers, in the order of the weights. A block's may take several axes.
    scales: Tensor  # float32 [..., groups].
    mins: Tensor | None = None  # Like the scales.

    def weights(self, dtype: torch.dtype) -> Tensor:
        """`[..., groups, m, lanes]`, computed in float32 and rounded once."""
        size = math.prod(self.quants.shape[self.scales.ndim - 1 :]) // self.scales.shape[-1]
        lanes = min(self.quants.shape[-1], LANES)
        quants = self.quants.reshape(*self.scales.shape, size // lanes, lanes)
        scales, mins = _for_each_lane(self.scales), None if self.mins is None else _for_each_lane(self.mins)
        if quants.is_cpu or torch.compiler.is_compiling():
            weights = quants.float().mul_(scales)
            return (weights if mins is None else weights.sub_(mins)).to(dtype)
        # A GPU converts types as it loads and stores, so this is one pass. Where there are mins, the product is exact.
        out = torch.empty_like(quants, dtype=dtype, memory_format=torch.contiguous_format)
        return torch.mul(quants, scales, out=out) if mins is None else torch.addcmul(-mins, quants, scales, out=out)


def _for_each_lane(values: Tensor) -> Tensor:
    """Computing scales ahead takes another pass through the matrix, and fresh memory, so it is only for short loops."""
    return (values if values.shape[-1] == 1 or in_long_loop(values) else materialized(values))[..., None, None]
