"""The decoder's two kinds of layer."""

import functools
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mllama_gguf.engine.batch import KeyValues, is_mask
from mllama_gguf.internals import is_fake
from mllama_gguf.mllama.attention import Attention
from mllama_gguf.mllama.config import TextConfig
from mllama_gguf.mllama.planner import image_linear, region
from mllama_gguf.packing.float16 import normed, projected


def rotations(positions: Tensor, config: TextConfig) -> Tensor:
    """float32 `[B, S, 2, E / 2, 2]`: for each pair of features, (cos, cos) and then (-sin, sin) of its angle."""
    make = _signed if torch.compiler.is_compiling() or is_fake(positions) else _kept_signed
    angles = positions[..., None, None] * make(tuple(config.rope_frequencies), positions.device)
    return torch.stack([angles.cos(), angles.sin()], dim=2)


def _signed(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor([[-each, each] for each in frequencies], dtype=torch.float32, device=device)


@functools.cache
def _kept_signed(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    """A CUDA graph can hold no copy from the host."""
    with torch.inference_mode(False):
        return _signed(frequencies, device)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotary embedding of `[B, S, heads, E]`, on adjacent pairs as the file's rows are ordered."""
    pairs, (cos, sin) = x.unflatten(-1, (-1, 2)), rotation.chunk(2, dim=2)
    # Not `addcmul`, which torch fuses on Linux and not on Windows. That last bit changes greedy answers.
    return (pairs * cos + pairs.flip(-1) * sin).flatten(-2).to(x.dtype)


class DecoderLayer(nn.Module):
    """What both kinds have: a norm before attention, and a feed-forward network after it."""

    is_cross: ClassVar[bool] = False

    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.attend = Attention()
        self.attn_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.ffn_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.ffn_gate = nn.Linear(config.width, config.ffn_width, bias=False)
        self.ffn_up = nn.Linear(config.width, config.ffn_width, bias=False)
        self.ffn_down = nn.Linear(config.ffn_width, config.width, bias=False)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))

    def feed_forward(self, x: Tensor) -> Tensor:
        x = normed(self.ffn_norm, x)
        return projected(self.ffn_down, F.silu(self.ffn_gate(x)), self.ffn_up(x))


class SelfAttentionLayer(DecoderLayer):
    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        self.attend.causal = True
        self.attn_q = nn.Linear(config.width, config.heads * config.head_size, bias=False)
        self.attn_k = nn.Linear(config.width, config.kv_heads * config.head_size, bias=False)
        self.attn_v = nn.Linear(config.width, config.kv_heads * config.head_size, bias=False)
        self.attn_output = nn.Linear(config.heads * config.head_size, config.width, bias=False)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        rotation: Tensor,
        visible: Tensor,
        cache: KeyValues | None,
        slots: Tensor | None = None,
    ) -> Tensor:
        q, k, v = self.project(x, rotation)
        if cache is None:
            kv = KeyValues(k.transpose(1, 2), v.transpose(1, 2))
        else:
            rows = torch.arange(x.shape[0], device=x.device)[:, None]
            rows, places = (rows, positions) if slots is None else (torch.zeros_like(rows), slots[rows, positions])
            cache.keys[rows, :, places] = k
            cache.values[rows, :, places] = v
            kv = cache.map(lambda tensor: tensor.narrow(2, 0, visible.shape[-1])) if slots is None else cache
        return self.update(x, q, kv, visible, slots)

    @region
    def project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        h = normed(self.attn_norm, x)
        q, k, v = (self.split_heads(project(h)) for project in (self.attn_q, self.attn_k, self.attn_v))
        if torch.compiler.is_compiling():  # A region's results may not share memory.
            return rotate(q, rotation), rotate(k, rotation), v
        q, k = rotate(torch.cat([q, k], dim=2), rotation).split([q.shape[2], k.shape[2]], dim=2)
        return q, k, v

    @region
    def update(self, x: Tensor, q: Tensor, kv: KeyValues, visible: Tensor, slots: Tensor | None) -> Tensor:
        x = x + self.attn_output(self.attend(q, kv, visible, slots))
        return x + self.feed_forward(x)


class CrossAttentionLayer(DecoderLayer):
    is_cross = True
    allows_int8 = False  # For the planner, on an image's keys and values.

    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        self.cross_attn_q_proj = nn.Linear(config.width, config.heads * config.head_size, bias=False)
        self.cross_attn_k_proj = nn.Linear(config.width, config.kv_heads * config.head_size, bias=False)
        self.cross_attn_v_proj = nn.Linear(config.width, config.kv_heads * config.head_size, bias=False)
        self.cross_attn_o_proj = nn.Linear(config.heads * config.head_size, config.width, bias=False)
        self.cross_attn_q_norm = nn.RMSNorm(config.head_size, config.norm_eps)
        self.cross_attn_k_norm = nn.RMSNorm(config.head_size, config.norm_eps)
        self.cross_attn_attn_gate = nn.Parameter(torch.zeros(1))
        self.cross_attn_mlp_gate = nn.Parameter(torch.zeros(1))

    @region
    def cross_attention_kv(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """This layer's keys and values for the image features `[B, M, D]`."""
        keys = self.cross_attn_k_norm(self.split_heads(image_linear(self, self.cross_attn_k_proj, features)))
        values = self.split_heads(image_linear(self, self.cross_attn_v_proj, features))
        return keys.transpose(1, 2).contiguous(), values.transpose(1, 2).contiguous()

    def forward(self, x: Tensor, images: KeyValues, visible: Tensor, slots: Tensor | None = None) -> Tensor:
        return self.update(x, images, visible, slots)

    @region
    def update(self, x: Tensor, images: KeyValues, visible: Tensor, slots: Tensor | None) -> Tensor:
        # A token whose row is fully masked passes unchanged. It attends to some keys, since to none would give NaN.
        masked = ~visible.any(-1, keepdim=True) if is_mask(visible) else visible[..., None] == 0
        visible = visible | masked if is_mask(visible) else visible
        q = self.cross_attn_q_norm(self.split_heads(self.cross_attn_q_proj(normed(self.attn_norm, x))))
        h = x + self.cross_attn_attn_gate * self.cross_attn_o_proj(self.attend(q, images, visible, slots))
        return torch.where(masked, x, h + self.cross_attn_mlp_gate * self.feed_forward(h))
