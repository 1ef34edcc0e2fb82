"""Whole decoder layers on the CPU kernels, as operators. `mllama/backends/cpu.py` gives the reasons.

A layer's matrices come in the order q, output, gate, up, down, and then k and v for self-attention. Its norms are
those before attention and before the feed-forward network, and then that of the queries for cross-attention. `slots`
and `visible` are as for `slot_attention`. Native code trusts its arguments, so every one is checked here.

The `adapted_` operators also take LoRAs, as `native.matrix_structs` does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mllama_gguf.quant import library, structs
from mllama_gguf.quant.attention import KV_TYPES, check_slots
from mllama_gguf.quant.native import expect, matrix_structs
from mllama_gguf.quant.tensor_keys import Layouts, borrowed, layouts

_WEIGHTS = "Tensor[] matrices, int[] qtypes, Tensor[] norms, float[] epsilons"
_LORAS = "Tensor[] loras, int[] targets, float[] scales"
_SELF = f"Tensor x, Tensor positions, Tensor rotation, Tensor visible, Tensor? slots, Tensor(a!)[] cache, {_WEIGHTS}"
_CROSS = f"Tensor x, Tensor visible, Tensor? slots, Tensor[] cache, {_WEIGHTS}, Tensor[] gates"
_STEP = f"Tensor x, Tensor positions, Tensor rotation, Tensor visible, Tensor(a!)[] cache, {_WEIGHTS}"
_CALLS_REMEMBERED = 128  # A step of the 90B makes 41.


class _Weights(NamedTuple):
    """Checked against each other and against the cache. They point to memory that they do not keep alive."""

    layers: list[tuple[Any, ...]]  # Each is a `DecoderLayer`, and then k and v, or the queries' norm.
    width: int
    ffn_width: int
    heads: int


# Checking the weights and building their structures at every step would cost a small model a fifth of its time.
@functools.lru_cache(_CALLS_REMEMBERED)
def _weights(
    tensors: Layouts,
    qtypes: tuple[int, ...],
    epsilons: tuple[float, ...],
    targets: tuple[int, ...],
    scales: tuple[float, ...],
    layers: int,
    key_heads: int,
    size: int,
) -> _Weights:
    """`tensors` are the matrices, the norms and the LoRAs, all contiguous."""
    given, first_norm, first_lora = borrowed(tensors), len(qtypes), len(qtypes) + len(epsilons)
    matrices, shapes = matrix_structs(given[:first_norm], qtypes, given[first_lora:], targets, scales)
    (q, width), kv, inner, count = shapes[0], key_heads * size, shapes[2][0], len(shapes) // layers
    fitting = [(q, width), (width, q), (inner, width), (inner, width), (width, inner), (kv, width), (kv, width)][:count]
    if shapes != fitting * layers or q % kv or size % 2:
        raise ValueError(f"The matrices must be {fitting} in every layer, with whole and even heads of {size}.")
    norms = given[first_norm:first_lora]
    expect("A norm", norms[: 2 * layers], (width,))
    expect("The queries' norm", norms[2 * layers :], (size,))

    normed = [structs.Norm(*fields) for fields in zip(norms, epsilons, strict=True)]
    built = []
    for index in range(layers):
        own = matrices[count * index : count * (index + 1)]
        layer = structs.DecoderLayer(normed[2 * index], normed[2 * index + 1], *own[:5])
        built.append((layer, *own[5:], *normed[2 * layers :]))
    return _Weights(built, width, inner, q // size)


@functools.lru_cache(_CALLS_REMEMBERED)
def _keys_and_values(tensors: Layouts, batch: int) -> list[tuple[structs.Heads, structs.Heads]]:
    cache = borrowed(tensors)
    expect("The cache", cache, (batch, *cache[0].shape[1:]), cache[0].dtype)
    if cache[0].ndim != 4 or not cache[0].numel() or any(tensor.stride(3) != 1 for tensor in cache):
        raise ValueError(f"The cache must be [rows, heads, slots, size] with dense heads, got {tuple(cache[0].shape)}.")
    heads = [structs.heads(tensor, 2) for tensor in cache]
    return list(zip(heads[::2], heads[1::2], strict=True))


class _Pass:
    """What the layers of one call share: a copy of `x` that they change in place, and their work space."""

    def __init__(
        self,
        x: Tensor,
        visible: Tensor,
        slots: Tensor | None,
        cache: list[Tensor],
        weights: list[Tensor],
        *numbers: Sequence[float],
    ) -> None:
        """`weights` and `numbers` are as for `_weights`."""
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError("x must be detached, since whole layers have no gradient.")
        batch, queries, _ = x.shape
        keys_and_values = _keys_and_values(layouts(cache), batch if slots is None else 1)
        (_, self.key_heads, capacity, self.size), self.window = cache[0].shape, visible.shape[-1]
        self._alive = list(map(Tensor.contiguous, weights))
        sizes = len(keys_and_values), self.key_heads, self.size
        self.layers, width, inner, heads = _weights(layouts(self._alive), *map(tuple, numbers), *sizes)
        expect("x", [x], (max(batch, 1), max(queries, 1), width))
        expect("visible", [visible], (batch, queries, self.window), torch.bool)
        if slots is not None:
            check_slots(slots, visible, capacity)
        elif self.window > capacity:
            raise ValueError(f"A window of {self.window} keys must be within the cache's {capacity} slots.")

        self.x, q = x.clone(memory_format=torch.contiguous_format), heads * self.size
        hidden, queried, attended, gate, up = (x.new_empty(batch, queries, n) for n in (width, q, q, inner, inner))
        self.residual = structs.Residual(
            *(torch.get_num_threads(), self.x, hidden, queried, attended, gate, up),
            *(batch, queries, width, inner, heads, self.size),
        )
        view = None if slots is None else slots.contiguous(), visible.contiguous(), self.window, self.key_heads
        qtype = KV_TYPES[cache[0].dtype]
        self.caches = [structs.KVCache(keys, values, qtype, *view) for keys, values in keys_and_values]


def _self_attention_layers(
    x: Tensor,
    positions: Tensor,
    rotation: Tensor,
    visible: Tensor,
    slots: Tensor | None,
    cache: list[Tensor],
    matrices: list[Tensor],
    qtypes: list[int],
    norms: list[Tensor],
    epsilons: list[float],
    loras: Sequence[Tensor] = (),
    targets: Sequence[int] = (),
    scales: Sequence[float] = (),
) -> Tensor:
    layers = len(cache) // 2
    if not layers or [len(each) / layers for each in (cache, norms, epsilons, matrices, qtypes)] != [2, 2, 2, 7, 7]:
        raise ValueError("Each of one or more layers needs keys, values, 2 norms, and 7 matrices with their types.")
    expect("The cache", cache[:1], cache[0].shape)
    shared = _Pass(x, visible, slots, cache, [*matrices, *norms, *loras], qtypes, epsilons, targets, scales)
    batch, queries, _ = x.shape
    expect("positions", [positions], (batch, queries), torch.int64)
    expect("rotation", [rotation], (batch, queries, 2, shared.size // 2, 2))
    if not all(0 <= position < shared.window for row in positions.tolist() for position in row):
        raise ValueError(f"Some positions do not fit a window of {shared.window} keys.")

    new_keys, new_values = x.new_empty(2, batch, queries, shared.key_heads * shared.size)
    tokens = positions.contiguous(), rotation.contiguous(), new_keys, new_values
    # All are built first, since a layer's weights push the interpreter out of the processor's caches.
    calls = [
        structs.SelfAttentionLayer(shared.residual, own, layer, k, v, *tokens)
        for own, (layer, k, v) in zip(shared.caches, shared.layers, strict=True)
    ]
    for call in calls:  # One for each layer, so that Ctrl-C need not wait for them all.
        library.run("mllama_self_attention_layer", call)
    return shared.x


def _cross_attention_layer(
    x: Tensor,
    visible: Tensor,
    slots: Tensor | None,
    cache: list[Tensor],
    matrices: list[Tensor],
    qtypes: list[int],
    norms: list[Tensor],
    epsilons: list[float],
    gates: list[Tensor],
    loras: Sequence[Tensor] = (),
    targets: Sequence[int] = (),
    scales: Sequence[float] = (),
) -> Tensor:
    counts = [len(each) for each in (cache, norms, epsilons, matrices, qtypes, gates)]
    if counts != [2, 3, 3, 5, 5, 2] or cache[0].dtype not in KV_TYPES:
        raise ValueError(
            "The layer needs keys and values of floats, 3 norms, 5 matrices with their types, and 2 gates."
        )
    shared = _Pass(x, visible, slots, cache, [*matrices, *norms, *loras], qtypes, epsilons, targets, scales)
    expect("A gate", gates, (1,))
    whole = structs.CrossAttentionLayer(shared.residual, shared.caches[0], *shared.layers[0], *gates)
    library.run("mllama_cross_attention_layer", whole)
    return shared.x


def _step(x: Tensor, positions: Tensor, rotation: Tensor, visible: Tensor, cache: Any, *weights: Any) -> Tensor:
    """Only stored exports call this. Its matrices are q, k, v, output, gate, up and down."""
    matrices, qtypes, norms, epsilons = weights
    order = [7 * layer + place for layer in range(len(matrices) // 7) for place in (0, 3, 4, 5, 6, 1, 2)]
    matrices, qtypes = [matrices[index] for index in order], [qtypes[index] for index in order]
    return _self_attention_layers(x, positions, rotation, visible, None, cache, matrices, qtypes, norms, epsilons)


def _like_x(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


_OPERATORS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "self_attention_layers": (_SELF, _self_attention_layers),
    "cross_attention_layer": (_CROSS, _cross_attention_layer),
    "adapted_self_attention_layers": (f"{_SELF}, {_LORAS}", _self_attention_layers),
    "adapted_cross_attention_layer": (f"{_CROSS}, {_LORAS}", _cross_attention_layer),
    "step": (_STEP, _step),
}
for _name, (_schema, _run) in _OPERATORS.items():
    torch.library.define(f"mllama_gguf::{_name}", f"({_schema}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"mllama_gguf::{_name}", "cpu", _run)
    torch.library.register_fake(f"mllama_gguf::{_name}", _like_x)

self_attention_layers = torch.ops.mllama_gguf.self_attention_layers.default
cross_attention_layer = torch.ops.mllama_gguf.cross_attention_layer.default
adapted_self_attention_layers = torch.ops.mllama_gguf.adapted_self_attention_layers.default
adapted_cross_attention_layer = torch.ops.mllama_gguf.adapted_cross_attention_layer.default
