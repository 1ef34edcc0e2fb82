"""Attention, for text and for vision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mllama_gguf.engine.batch import KeyValues, is_mask
from mllama_gguf.quant import gpu
from mllama_gguf.quant.attention import attention, slot_attention, takes
from mllama_gguf.quant.layers import Kernels


class Attention(nn.Module):
    """Like a packed layer, it has the fastest kernel for its device. It has no weights."""

    kernels: Kernels = "torch"
    native = False  # Whether the CPU kernels may be used.
    causal = False  # Whether, given lengths, each token of a prefill sees the keys up to its own, and not all.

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
        if visible is not None and slots is not None and not is_mask(visible):
            if q.shape[1] > 1:
                return gpu.prefill_attention(q, *kv, slots, self.causal).flatten(2)
            if self.kernels == "auto" and gpu.has_kernels(q.device):
                return torch.ops.mllama_gguf.triton_attention(q, *kv, visible, slots, None, 0.0).flatten(2)
            visible = torch.arange(slots.shape[1], device=q.device) < visible.clamp(min=1)[..., None]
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


def attend_to_tiles(
    attend: nn.Module,
    q: Tensor,
    kv: KeyValues,
    tile_bias: Tensor,
    padding_bias: Tensor,
    tile_tokens: int,
    max_tiles: int,
) -> Tensor:
    """`[N, T, P, H * E]`, for the queries `[N, T, P, H, E]` of some tiles and the keys and values of all."""
    if gpu.is_gpu(q.device):
        biases = grouped_biases(tile_bias, padding_bias, q, tile_tokens)
        keys, values = kv.map(lambda x: x.flatten(1, 2))
        out = _attend_without_mask(q.flatten(1, 2), keys, values, *biases, max_tiles + 1)
        return out.reshape(*q.shape[:3], -1)
    # Each tile is a batch entry that queries the keys of its whole image, so a bias needs no query axis.
    kv = kv.map(lambda x: x.flatten(1, 2).unsqueeze(1).expand(-1, q.shape[1], -1, -1, -1).flatten(0, 1).transpose(1, 2))
    rows = q.flatten(0, 1)
    tiles = attend(rows[:, :tile_tokens], kv, bias=tile_bias)
    padding = attend(rows[:, tile_tokens:], kv, bias=padding_bias)
    return torch.cat([tiles, padding], dim=1).unflatten(0, q.shape[:2])


def grouped_biases(tile_bias: Tensor, padding_bias: Tensor, x: Tensor, tile_tokens: int) -> tuple[Tensor, Tensor]:
    """For a vision layer's `x` `[N, T, P, D]`: the biases `[N, T + 1, M]`, and which of them each query adds, `[M]`.

    Each tile's tokens have a bias of their own, and the padding of all tiles shares one more.
    """
    images, tiles, tokens = x.shape[:3]
    bias = torch.cat([tile_bias.unflatten(0, (images, tiles)), padding_bias.unflatten(0, (images, tiles))[:, :1]], 1)
    is_padding = torch.arange(tokens, device=x.device) >= tile_tokens
    return bias, torch.arange(tiles, device=x.device)[:, None].where(~is_padding, tiles).flatten()


def _attend_without_mask(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, group_of: Tensor, most_groups: int) -> Tensor:
    """Attention of `[N, M, H, E]` each with `grouped_biases`, in the form that a GPU's flash kernel takes.

    That kernel takes no bias, so it goes in a few more features: a key's hold its biases, and a query's pick one. They
    are free for the 11B, whose heads of 80 the kernel pads to 96.
    """
    size = q.shape[-1]
    more = (size + most_groups + 7) // 8 * 8 - size
    picks = (group_of[:, None] == torch.arange(more, device=q.device)).to(q.dtype)
    held = F.pad((bias.mT * size**0.5).clamp(min=torch.finfo(torch.float16).min), (0, more - bias.shape[1]))
    q, k = (torch.cat([x, own[..., None, :].expand(*x.shape[:3], -1)], dim=-1) for x, own in ((q, picks), (k, held)))
    dtype, wide = q.dtype, gpu.attention_dtype(q.dtype, q.device)
    q, k, v = (x.transpose(1, 2).to(wide) for x in (q, k, F.pad(v, (0, more))))
    return F.scaled_dot_product_attention(q, k, v, scale=size**-0.5)[..., :size].transpose(1, 2).to(dtype)
