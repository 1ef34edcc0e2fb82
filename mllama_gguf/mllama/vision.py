"""The vision tower: tiles of pixels to features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mllama_gguf.dynamo import generate_no_code, mark_dynamic
from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.internals import is_compiled
from mllama_gguf.mllama.attention import Attention, attend_to_tiles
from mllama_gguf.mllama.backends import int8
from mllama_gguf.mllama.config import VisionConfig
from mllama_gguf.mllama.planner import region, use_int8
from mllama_gguf.mllama.training import Checkpointing
from mllama_gguf.packing.float16 import affine, normed, widened


class PositionEmbedding(nn.Module):
    """A gated embedding of each token's place in its tile."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.table = nn.Embedding(config.tile_tokens, config.width)
        self.gate = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate * self.table(torch.arange(x.shape[2], device=x.device))


class TileEmbedding(nn.Module):
    """A gated embedding of each tile's place in its grid: one vector a tile, or one for each of its tokens."""

    def __init__(self, config: VisionConfig, vectors: int = 1) -> None:
        super().__init__()
        self.shape = (config.max_tiles, vectors, config.width)
        self.table = nn.Embedding(len(config.grids) + 1, math.prod(self.shape))
        self.gate = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor, aspect_ids: Tensor) -> Tensor:
        # Indexing, since a slice would compile anew when it takes every tile.
        tiles = torch.arange(x.shape[1], device=x.device)
        return x + self.gate * self.table(aspect_ids).unflatten(-1, self.shape)[:, tiles]

    def empty_tiles_are_alike(self, grids: list[tuple[int, int]]) -> bool:
        for aspect_id, (rows, columns) in enumerate(grids, start=1):
            if self.shape[0] - rows * columns > 1:
                empty = self.table(torch.tensor(aspect_id)).view(self.shape)[rows * columns :]
                if not all(torch.equal(tile, empty[0]) for tile in empty[1:]):
                    return False
        return True


class VisionLayer(nn.Module):
    allows_int8 = False  # For the planner.

    def __init__(self, config: VisionConfig, *, gated: bool) -> None:
        super().__init__()
        self.heads, self.tile_tokens, self.gated = config.heads, config.tile_tokens, gated
        self.max_tiles = config.max_tiles
        self.attend = Attention()
        self.attn_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.attn_q = nn.Linear(config.width, config.width, bias=False)
        self.attn_k = nn.Linear(config.width, config.width, bias=False)
        self.attn_v = nn.Linear(config.width, config.width, bias=False)
        self.attn_output = nn.Linear(config.width, config.width, bias=False)
        self.ffn_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.ffn_up = nn.Linear(config.width, config.ffn_width)
        self.ffn_down = nn.Linear(config.ffn_width, config.width)
        # An ungated layer has gates of 1, so that one compiled layer serves both encoders.
        self.attn_gate = nn.Parameter(torch.ones(1))
        self.ffn_gate = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor, tile_bias: Tensor, padding_bias: Tensor) -> Tensor:
        """`x` is `[N, T, P, D]`, and float32 in a float16 model. The biases are those of `attention_biases`."""
        if is_compiled(self) and x.is_cpu and self.attend.native and not torch.is_grad_enabled():
            generate_no_code()
        return self.all_tiles(x, tile_bias, padding_bias)

    @region
    def all_tiles(self, x: Tensor, tile_bias: Tensor, padding_bias: Tensor) -> Tensor:
        if use_int8(self, x):
            return int8.vision_layer(self, x, tile_bias, padding_bias)
        h = normed(self.attn_norm, x)
        return self.update(x, h, KeyValues(self.attn_k(h), self.attn_v(h)), tile_bias, padding_bias)

    def update(self, x: Tensor, h: Tensor, kv: KeyValues, tile_bias: Tensor, padding_bias: Tensor) -> Tensor:
        """Some tiles of `x`, with their normed values `h`, attend to the `kv` of all, and pass the feed-forward."""
        q, kv = self.split_heads(self.attn_q(h)), kv.map(self.split_heads)
        attended = attend_to_tiles(self.attend, q, kv, tile_bias, padding_bias, self.tile_tokens, self.max_tiles)
        x = torch.addcmul(x, self.attn_gate, self.attn_output(attended))
        hidden = F.gelu(self.ffn_up(normed(self.ffn_norm, x)))
        return torch.addcmul(x, self.ffn_gate, affine(self.ffn_down, hidden, self.ffn_gate.dtype))

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))


def attention_biases(x: Tensor, real_tiles: Tensor, config: VisionConfig) -> tuple[Tensor, Tensor]:
    """What each tile's tokens, and the padding after them, add to their scores: `[N * T, T * P]` each.

    Meta blocks a pair only when both are padding, so real tokens do attend to empty tiles. Those are all
    alike, so the last tile also stands for any that were left out: n equal keys weigh as one whose score is
    higher by log n.
    """
    _, tiles, tokens, _ = x.shape
    real = real_tiles[:, :, None] & (torch.arange(tokens, device=x.device) < config.tile_tokens)
    only_real = torch.zeros_like(real, dtype=x.dtype).masked_fill(~real, -torch.inf).flatten(1)

    index = torch.arange(tiles, device=x.device)
    copies = torch.where(index == tiles - 1, config.max_tiles - index, 1)
    everything = copies.float().log().to(x.dtype)[:, None].expand(-1, tokens).flatten()

    tile_bias = torch.where(real_tiles[:, :, None], everything, only_real[:, None])
    return tile_bias.flatten(0, 1), only_real[:, None].repeat(1, tiles, 1).flatten(0, 1)


class VisionTower(Checkpointing):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_embd = nn.Linear(3 * config.patch_size**2, config.width, bias=False)
        self.class_embd = nn.Parameter(torch.zeros(config.width))
        self.pre_tile_position_embd = TileEmbedding(config)
        self.position_embd = PositionEmbedding(config)
        self.tile_position_embd = TileEmbedding(config, config.tile_tokens)
        self.pre_ln = nn.LayerNorm(config.width, config.norm_eps)
        self.blk = nn.ModuleList(VisionLayer(config, gated=False) for _ in range(config.layers))
        self.post_ln = nn.LayerNorm(config.width, config.norm_eps)
        self.post_tile_position_embd = TileEmbedding(config)
        self.global_blk = nn.ModuleList(VisionLayer(config, gated=True) for _ in range(config.global_layers))

    def forward(self, pixels: Tensor, aspect_ids: Tensor, real_tiles: Tensor) -> Tensor:
        """Features `[N, T, P, D * (1 + taps)]` of `pixels` `[N, T, 3, size, size]`.

        `aspect_ids` is `[N]` and `real_tiles` `[N, T]`. If T is under the most tiles that the model takes,
        the last tile of every image must be empty.
        """
        (x, biases), taps = self.embed(pixels, aspect_ids, real_tiles), []
        for index, layer in enumerate(self.blk):
            if index in self.config.taps:
                taps.append(x)
            x = self.checkpointed(layer, mark_dynamic(x, 1), *biases)
        if len(self.blk) in self.config.taps:
            taps.append(x)
        x = self.embed_again(x, aspect_ids)
        for layer in self.global_blk:
            x = self.checkpointed(layer, mark_dynamic(x, 1), *biases)
        return self.join(x, taps, pixels.shape[1])

    def embed(self, pixels: Tensor, aspect_ids: Tensor, real_tiles: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The first layer's input, and every layer's `attention_biases`."""
        config, size = self.config, self.config.patch_size
        # A place without an image counts as one real tile, so that its attention has keys. No text attends to it.
        real_tiles = real_tiles.bool() | (torch.arange(pixels.shape[1], device=pixels.device) == 0)
        if not config.alike_empty_tiles:
            real_tiles = F.pad(real_tiles, (0, config.max_tiles - pixels.shape[1]))
            pixels = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, config.max_tiles - pixels.shape[1]))

        patches = pixels.to(self.class_embd.dtype).unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
        patches = patches.permute(0, 1, 3, 5, 2, 4, 6).flatten(4).flatten(2, 3)
        x = self.pre_tile_position_embd(self.patch_embd(patches), aspect_ids)
        x = torch.cat([self.class_embd.expand(*x.shape[:2], 1, -1), x], dim=2)
        x = self.pre_ln(self.tile_position_embd(self.position_embd(x), aspect_ids))
        x = F.pad(x, (0, 0, 0, -config.tile_tokens % 8))  # Real tokens attend to this padding too.
        return widened(x), [mark_dynamic(bias, 0, 1) for bias in attention_biases(x, real_tiles, config)]

    def embed_again(self, x: Tensor, aspect_ids: Tensor) -> Tensor:
        """The first global layer's input, from the last local one's output."""
        return widened(self.post_tile_position_embd(normed(self.post_ln, x), aspect_ids))

    def join(self, x: Tensor, taps: list[Tensor], tiles: int) -> Tensor:
        """The last layer's output, then the taps interleaved channel by channel. Filling them in place saves a copy."""
        tokens, width = self.config.tile_tokens, self.config.width
        features = x.new_empty(x.shape[0], tiles, tokens, width * (1 + len(taps)))
        features[..., :width] = x[:, :tiles, :tokens]
        for index, tap in enumerate(taps):
            features[..., width + index :: len(taps)] = tap[:, :tiles, :tokens]
        return features

    def empty_tiles_are_alike(self) -> bool:
        """True of Meta's checkpoints, whose empty tiles have no embedding. A fine-tune may have changed that."""
        tables = self.pre_tile_position_embd, self.tile_position_embd, self.post_tile_position_embd
        return all(table.empty_tiles_are_alike(self.config.grids) for table in tables)
