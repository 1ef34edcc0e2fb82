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
        # The queries that share a key head are the rows of one product, so its keys are read once. Of a GPU's fused
        # kernels, those that take a mask also need as many query heads as key heads.
        rows = q.unflatten(2, (memory.keys.shape[1], -1)).transpose(1, 2)  # [B, K, S, H / K, E]
        mask = None if bias is None else bias[:, None, None]
        if visible is not None:
            mask = visible[:, None] if q.shape[1] == 1 else visible.repeat_interleave(rows.shape[3], dim=1)[:, None]
        out = F.scaled_dot_product_attention(rows.flatten(2, 3), *memory, mask)
        return out.unflatten(2, rows.shape[2:4]).transpose(1, 2).flatten(2)

    def compact(self, memory: KeyValues) -> KeyValues:
        """In 16 bits where the kernels read that as it is, which halves what each step reads."""
        return memory.map(Tensor.half) if self._is_native(memory) and memory.keys.dtype == torch.float32 else memory

    def _is_native(self, memory: KeyValues) -> bool:
        return self.native and takes(*memory) and memory.keys.dtype == memory.values.dtype
