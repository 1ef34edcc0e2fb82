"""Attention, for text and for vision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mllama_gguf.model.batch import KeyValues
from mllama_gguf.quant.attention import attention, slot_attention, takes


class Attention(nn.Module):
    native = False  # Whether the CPU kernels may be used.

    def forward(
        self,
        q: Tensor,
        kv: KeyValues,
        visible: Tensor | None = None,
        slots: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """`[B, S, H * E]` for `q` `[B, S, H, E]`.

        It takes `visible` and `slots` as a `KVView` has them, or else a `bias` `[B, W]` to add to the scores.
        """
        if self._is_native(kv) and takes(q) and (bias is None or takes(bias)):
            out = attention(q, *kv, visible, bias) if slots is None else slot_attention(q, *kv, visible, slots)
            return out.flatten(2)
        if slots is not None:  # torch's attention takes no index, so this layer's keys are gathered for it.
            kv = kv.map(lambda pool: pool[0][:, slots].transpose(0, 1))
        # The queries that share a key head are the rows of one matmul, so its keys are read once. Of a GPU's fused
        # kernels, those that take a mask also need as many query heads as key heads.
        rows = q.unflatten(2, (kv.keys.shape[1], -1)).transpose(1, 2)  # [B, K, S, H / K, E]
        mask = None if bias is None else bias[:, None, None]
        if visible is not None:
            mask = visible[:, None] if q.shape[1] == 1 else visible.repeat_interleave(rows.shape[3], dim=1)[:, None]
        out = F.scaled_dot_product_attention(rows.flatten(2, 3), *kv, mask)
        return out.unflatten(2, rows.shape[2:4]).transpose(1, 2).flatten(2)

    def compact(self, kv: KeyValues) -> KeyValues:
        """float16 if the CPU kernels will read it, which halves the bytes of an image that each decoding step reads."""
        return kv.map(Tensor.half) if self._is_native(kv) and kv.keys.dtype == torch.float32 else kv

    def _is_native(self, kv: KeyValues) -> bool:
        return self.native and takes(*kv) and kv.keys.dtype == kv.values.dtype
