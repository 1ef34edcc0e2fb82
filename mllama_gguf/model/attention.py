"""Attention, for text and for vision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mllama_gguf.model.cache import KeyValues
from mllama_gguf.quant.attention import attention, takes


class Attention(nn.Module):
    native = False  # Whether the CPU kernels may be used.

    def forward(
        self, q: Tensor, memory: KeyValues, visible: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """`[B, S, H * E]` for `q` `[B, S, H, E]`.

        It takes one of two masks: bool `visible` `[B, S, slots]`, or a `bias` `[B, slots]` to add to the scores.
        """
        if self._is_native(memory) and takes(q) and (bias is None or takes(bias)):
            return attention(q, *memory, visible, bias).flatten(2)
        mask = visible[:, None] if visible is not None else bias[:, None, None] if bias is not None else None
        if q.shape[1] == 1:
            # The queries that share a key head are the rows of one product, so its keys are read once.
            rows = q[:, 0].unflatten(1, (memory.keys.shape[1], -1))
            return F.scaled_dot_product_attention(rows, *memory, mask).flatten(1).unsqueeze(1)
        out = F.scaled_dot_product_attention(q.transpose(1, 2), *memory, mask, enable_gqa=True)
        return out.transpose(1, 2).flatten(2)

    def compact(self, memory: KeyValues) -> KeyValues:
        """In 16 bits where the kernels read that as it is, which halves what each step reads."""
        return memory.map(Tensor.half) if self._is_native(memory) and memory.keys.dtype == torch.float32 else memory

    def _is_native(self, memory: KeyValues) -> bool:
        return self.native and takes(*memory) and memory.keys.dtype == memory.values.dtype
