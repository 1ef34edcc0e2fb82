"""Whole decoder layers on the CPU kernels, as operators. `model/fused.py` gives the reasons.

A layer's matrices come in the order q, output, gate, up, down, and then k and v for self-attention. Its norms are
those before attention and before the feed-forward network, and then that of the queries for cross-attention. `slots`
and `visible` are as for `slot_attention`. Native code trusts its arguments, so every one is checked here.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mllama_gguf.quant import library, native, structs
from mllama_gguf.quant.attention import KV_TYPES, check_slots

_WEIGHTS = "Tensor[] matrices, int[] qtypes, Tensor[] norms, float[] epsilons"
_SCHEMAS = {
    "self_attention_layers": (
        f"Tensor x, Tensor positions, Tensor rotation, Tensor visible, Tensor? slots, Tensor(a!)[] cache, {_WEIGHTS}"
    ),
    "cross_attention_layer": f"Tensor x, Tensor visible, Tensor? slots, Tensor[] cache, {_WEIGHTS}, Tensor[] gates",
    "step": f"Tensor x, Tensor positions, Tensor rotation, Tensor visible, Tensor(a!)[] cache, {_WEIGHTS}",
}


def _expect(name: str, tensors: list[Tensor], shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> None:
    for tensor in tensors:
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(f"{name} must be {dtype} of shape {shape}, got {tensor.dtype} {tuple(tensor.shape)}.")


class _Pass:
    """What the layers of one call share: a copy of `x` that they change in place, and their work space."""

    def __init__(
        self,
        x: Tensor,
        visible: Tensor,
        slots: Tensor | None,
        cache: list[Tensor],
        matrices: list[Tensor],
        qtypes: list[int],
    ) -> None:
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError("x must be detached, since whole layers have no gradient.")
        (batch, queries, width), (_, self.key_heads, capacity, self.size) = x.shape, cache[0].shape
        self.window, layers = visible.shape[-1], len(cache) // 2
        _expect("x", [x], (batch, queries, width))
        _expect("visible", [visible], (batch, queries, self.window), torch.bool)
        _expect("The cache", cache, (batch if slots is None else 1, *cache[0].shape[1:]), cache[0].dtype)
        if slots is not None:
            check_slots(slots, visible, capacity)
        elif self.window > capacity:
            raise ValueError(f"A window of {self.window} keys must be within the cache's {capacity} slots.")

        shapes = [native.matrix_shape(matrix, qtype) for matrix, qtype in zip(matrices, qtypes, strict=True)]
        q, kv, inner = shapes[0][0], self.key_heads * self.size, shapes[2][0]
        fitting = [(q, width), (width, q), (inner, width), (inner, width), (width, inner), (kv, width), (kv, width)]
        fitting = fitting[: len(shapes) // layers]
        dense = all(tensor.stride(3) == 1 for tensor in cache)
        if shapes != fitting * layers or not (kv and x.numel() and dense) or q % kv or self.size % 2:
            raise ValueError(
                f"The matrices must be {fitting} in every layer, with whole, even and dense heads of {self.size}."
            )

        self.x = x.clone(memory_format=torch.contiguous_format)
        self._visible, self._slots = visible.contiguous(), None if slots is None else slots.contiguous()
        hidden, queried, attended, gate, up = (x.new_empty(batch, queries, n) for n in (width, q, q, inner, inner))
        self.residual = structs.Residual(
            *(torch.get_num_threads(), self.x, hidden, queried, attended, gate, up),
            *(batch, queries, width, inner, q // self.size, self.size),
        )

    def cache(self, keys: Tensor, values: Tensor) -> structs.KVCache:
        keys_values = structs.heads(keys, 2), structs.heads(values, 2)
        return structs.KVCache(
            *keys_values, KV_TYPES[keys.dtype], self._slots, self._visible, self.window, self.key_heads
        )


def _weights(
    matrices: list[Tensor], qtypes: list[int], norms: list[Tensor], epsilons: list[float]
) -> tuple[list[structs.Matrix], list[structs.Norm]]:
    return (
        [structs.Matrix(qtype, matrix.contiguous()) for matrix, qtype in zip(matrices, qtypes, strict=True)],
        [structs.Norm(norm.contiguous(), epsilon) for norm, epsilon in zip(norms, epsilons, strict=True)],
    )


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
) -> Tensor:
    layers = len(cache) // 2
    if not layers or [len(each) / layers for each in (cache, norms, epsilons, matrices, qtypes)] != [2, 2, 2, 7, 7]:
        raise ValueError("Each of one or more layers needs keys, values, 2 norms, and 7 matrices with their types.")
    shared, (batch, queries, width) = _Pass(x, visible, slots, cache, matrices, qtypes), x.shape
    _expect("The cache", cache[:1], cache[0].shape)
    _expect("positions", [positions], (batch, queries), torch.int64)
    _expect("rotation", [rotation], (batch, queries, 2, shared.size // 2, 2))
    _expect("A norm", norms, (width,))
    if not all(0 <= position < shared.window for row in positions.tolist() for position in row):
        raise ValueError(f"Some positions do not fit a window of {shared.window} keys.")

    packed, normed = _weights(matrices, qtypes, norms, epsilons)
    places = positions.contiguous(), rotation.contiguous()
    new_keys, new_values = x.new_empty(2, batch, queries, shared.key_heads * shared.size)
    calls = []  # All built first, since a layer's weights push the interpreter out of the processor's caches.
    for index in range(layers):
        q, output, gate, up, down, k, v = packed[7 * index : 7 * index + 7]
        layer = structs.DecoderLayer(normed[2 * index], normed[2 * index + 1], q, output, gate, up, down)
        own = shared.cache(cache[2 * index], cache[2 * index + 1])
        calls.append(structs.SelfAttentionLayer(shared.residual, own, layer, k, v, *places, new_keys, new_values))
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
) -> Tensor:
    counts = [len(each) for each in (cache, norms, epsilons, matrices, qtypes, gates)]
    if counts != [2, 3, 3, 5, 5, 2] or cache[0].dtype not in KV_TYPES:
        raise ValueError(
            "The layer needs keys and values of floats, 3 norms, 5 matrices with their types, and 2 gates."
        )
    shared = _Pass(x, visible, slots, cache, matrices, qtypes)
    _expect("A norm", norms[:2], (x.shape[2],))
    _expect("The queries' norm", norms[2:], (shared.size,))
    _expect("A gate", gates, (1,))

    (q, output, gate, up, down), (attention_norm, ffn_norm, q_norm) = _weights(matrices, qtypes, norms, epsilons)
    layer = structs.DecoderLayer(attention_norm, ffn_norm, q, output, gate, up, down)
    whole = structs.CrossAttentionLayer(shared.residual, shared.cache(*cache), layer, q_norm, *gates)
    library.run("mllama_cross_attention_layer", whole)
    return shared.x


def _step(
    x: Tensor,
    positions: Tensor,
    rotation: Tensor,
    visible: Tensor,
    cache: list[Tensor],
    matrices: list[Tensor],
    qtypes: list[int],
    norms: list[Tensor],
    epsilons: list[float],
) -> Tensor:
    """The operator that the first release's exports call. Its matrices are q, k, v, output, gate, up and down."""
    order = [7 * layer + place for layer in range(len(matrices) // 7) for place in (0, 3, 4, 5, 6, 1, 2)]
    matrices, qtypes = [matrices[index] for index in order], [qtypes[index] for index in order]
    return _self_attention_layers(x, positions, rotation, visible, None, cache, matrices, qtypes, norms, epsilons)


def _like_x(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


_RUNS: list[Callable[..., Tensor]] = [_self_attention_layers, _cross_attention_layer, _step]
for _name, _run in zip(_SCHEMAS, _RUNS, strict=True):
    torch.library.define(f"mllama_gguf::{_name}", f"({_SCHEMAS[_name]}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"mllama_gguf::{_name}", "cpu", _run)
    torch.library.register_fake(f"mllama_gguf::{_name}", _like_x)

self_attention_layers = torch.ops.mllama_gguf.self_attention_layers.default
cross_attention_layer = torch.ops.mllama_gguf.cross_attention_layer.default
