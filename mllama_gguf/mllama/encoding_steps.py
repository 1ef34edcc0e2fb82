"""An image's encoding, in steps between which the engine serves other requests.

It computes what `Mllama.forward` does for `image_tokens`, with the same modules.
"""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.dynamo import mark_dynamic
from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.engine.model import Encoding
from mllama_gguf.mllama import planner
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.mllama.vision import VisionTower
from mllama_gguf.packing.float16 import normed

Steps = Generator[int, None, Tensor]  # Each yields the number of tiles that it took through a layer.


def encoding_steps(network: Mllama, pixels: Tensor, aspect_id: Tensor, real_tiles: Tensor, tokens: int) -> Encoding:
    """For the first `tokens` of one image, `[1, T, 3, size, size]`."""
    x = (yield from _tower(network.tower, pixels, aspect_id, real_tiles)).flatten(1, 2)[:, :tokens]
    first: Any = network.blk[0]
    if x.is_cpu and first.attend.native and not planner.use_int8_linear(network, network.mm, x):
        tiles = list(x.split(network.tower.config.tile_tokens, dim=1))
        for index in range(len(tiles)):
            tiles[index] = network.project(tiles[index])
            yield 1
        x = torch.cat(tiles, dim=1)
        del tiles
    else:
        x = network.project(x)

    layers = []
    for layer in network.cross_layers:
        yield 0
        layers.append(layer.attend.compact(KeyValues(*layer.cross_attention_kv(x))))
    return layers


def _tower(tower: VisionTower, pixels: Tensor, aspect_id: Tensor, real_tiles: Tensor) -> Steps:
    (x, biases), taps = tower.embed(pixels, aspect_id, real_tiles), []
    for index, layer in enumerate(tower.blk):
        if index in tower.config.taps:
            taps.append(x)
        x = yield from _layer(layer, x, *biases)
    if len(tower.blk) in tower.config.taps:
        taps.append(x)
    x = tower.embed_again(x, aspect_id)
    for layer in tower.global_blk:
        x = yield from _layer(layer, x, *biases)
    return tower.join(x, taps, pixels.shape[1])


def _layer(layer: Any, x: Tensor, tile_bias: Tensor, padding_bias: Tensor) -> Steps:
    if not planner.runs_by_tiles(layer, x):
        x = layer(mark_dynamic(x, 1), tile_bias, padding_bias)
        yield x.shape[1]
        return x
    h, tiles = normed(layer.attn_norm, x), []
    kv = KeyValues(layer.attn_k(h), layer.attn_v(h))
    yield 0
    for own in (slice(tile, tile + 1) for tile in range(x.shape[1])):
        tiles.append(layer.update(x[:, own], h[:, own], kv, tile_bias[own], padding_bias[own]))
        yield 1
    return torch.cat(tiles, dim=1)
