"""An image's encoding, in steps between which the engine serves other requests.

It computes what `Mllama.forward` does for `image_tokens`, with the same modules. In a compiled model each part is a
graph. A layer is an argument of its part, so all the layers of one kind share theirs.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.dynamo import generate_no_code, mark_dynamic
from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.engine.model import Encoding
from mllama_gguf.mllama import planner
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.mllama.vision import VisionTower
from mllama_gguf.packing.float16 import normed

Steps = Generator[int, None, Tensor]  # Each yields the number of tiles that it took through a layer.
Run = Callable[..., Any]  # Calls a part with its arguments.


def encoding_steps(
    network: Mllama, caller: Any, pixels: Tensor, aspect_id: Tensor, real_tiles: Tensor, tokens: int
) -> Encoding:
    """For the first `tokens` of one image, `[1, T, 3, size, size]`. `caller` is the network, or what wraps it."""
    first: Any = network.blk[0]
    is_native = pixels.is_cpu and first.attend.native

    def run(part: Callable[..., Any], *args: Any) -> Any:
        if not planner.is_compiled_whole(caller):
            return part(*args)
        return caller(part=partial(_natively, part, *args) if is_native else partial(part, *args))

    x = (yield from _tower(run, network.tower, pixels, aspect_id, real_tiles)).flatten(1, 2)[:, :tokens]
    if is_native and not planner.use_int8_linear(network, network.mm, x):
        tiles = list(x.split(network.tower.config.tile_tokens, dim=1))
        for index in range(len(tiles)):
            tiles[index] = run(network.project, _varying(tiles[index]))
            yield 1
        x = torch.cat(tiles, dim=1)
        del tiles
    else:
        x = run(network.project, _varying(x, 1))

    layers = []
    for layer in network.cross_layers:
        yield 0
        layers.append(layer.attend.compact(KeyValues(*run(layer.cross_attention_kv, _varying(x, 1)))))
    return layers


def _natively(part: Callable[..., Any], *args: Any) -> Any:
    generate_no_code()
    return part(*args)


def _varying(x: Tensor, *dims: int) -> Tensor:
    """The same values, with the strides of a new tensor and no base, since dynamo guards on both."""
    return mark_dynamic(x.flatten().view(x.shape).detach(), *dims)


def _tower(run: Run, tower: VisionTower, pixels: Tensor, aspect_id: Tensor, real_tiles: Tensor) -> Steps:
    x, biases = run(tower.embed, _varying(pixels, 1), aspect_id, _varying(real_tiles, 1))
    taps = []
    for index, layer in enumerate(tower.blk):
        if index in tower.config.taps:
            taps.append(x)
        x = yield from _layer(run, layer, x, *biases)
    if len(tower.blk) in tower.config.taps:
        taps.append(x)
    x = run(tower.embed_again, _varying(x, 1), aspect_id)
    for layer in tower.global_blk:
        x = yield from _layer(run, layer, x, *biases)
    return tower.join(x, taps, pixels.shape[1])


def _layer(run: Run, layer: Any, x: Tensor, *biases: Tensor) -> Steps:
    x = _varying(x, 1)
    if not planner.runs_by_tiles(layer, x):
        x = run(layer, x, *(_varying(bias, 0, 1) for bias in biases))
        yield x.shape[1]
        return x
    h, *projected = run(_normed_keys_and_values, layer, x)
    kv, tiles = KeyValues(*(_varying(each, 1) for each in projected)), []
    yield 0
    for own in (slice(tile, tile + 1) for tile in range(x.shape[1])):
        own_biases = (_varying(bias[own], 1) for bias in biases)
        tiles.append(run(layer.update, _varying(x[:, own]), _varying(h[:, own]), kv, *own_biases))
        yield 1
    return torch.cat(tiles, dim=1)


def _normed_keys_and_values(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    h = normed(layer.attn_norm, x)
    return h, layer.attn_k(h), layer.attn_v(h)
