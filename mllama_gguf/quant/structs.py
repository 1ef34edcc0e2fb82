"""The structures of `csrc/interface.h`, which documents their fields."""

import ctypes
from typing import Any, TypeVar, dataclass_transform

from torch import Tensor

INTERFACE_VERSION = 4

S = TypeVar("S", bound="Struct")


class Pointer:
    """To another structure, which it keeps alive."""

    def __init__(self, target: "Struct") -> None:
        self.target = target

    def data_ptr(self) -> int:
        return ctypes.addressof(self.target)


_C_TYPES: dict[Any, Any] = {
    int: ctypes.c_int64,
    float: ctypes.c_double,
    Tensor: ctypes.c_void_p,
    Tensor | None: ctypes.c_void_p,
    Pointer | None: ctypes.c_void_p,
}


class Struct(ctypes.Structure):
    """A tensor becomes a pointer to its data. `given` keeps it alive for as long as the structure is."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*[value.data_ptr() if hasattr(value, "data_ptr") else value for value in given])
        self.given = given


@dataclass_transform()
def struct(cls: type[S]) -> type[S]:
    """Its annotations become its C fields, in their order. Give their values by position."""
    fields: list[Any] = [(name, _C_TYPES.get(kind, kind)) for name, kind in cls.__annotations__.items()]
    cls._fields_ = fields
    return cls


@struct
class Matmul(Struct):
    threads: int
    type: int
    packed: Tensor
    x: Tensor | None
    out: Tensor
    rows: int
    length: int
    tokens: int
    gemv: int
    transposed: int


@struct
class Heads(Struct):
    data: Tensor
    batch_stride: int
    slot_stride: int
    head_stride: int


def heads(x: Tensor, slot_axis: int) -> Heads:
    """Of `[batch, slots, heads, size]` or `[batch, heads, slots, size]`. A batch of 1 serves every row."""
    if x.stride(3) != 1:
        x = x.contiguous()
    strides, size = x.stride(), x.element_size()
    return Heads(x, strides[0] * size * (x.shape[0] > 1), strides[slot_axis] * size, strides[3 - slot_axis] * size)


@struct
class KVCache(Struct):
    keys: Heads
    values: Heads
    type: int
    slots: Tensor | None
    visible: Tensor | None
    window: int
    key_heads: int


@struct
class Attention(Struct):
    threads: int
    q: Heads
    cache: KVCache
    bias: Tensor | None
    out: Tensor
    batch: int
    queries: int
    heads: int
    size: int


@struct
class Lora(Struct):
    down: Tensor
    up: Tensor
    rank: int
    scale: float
    next: Pointer | None


@struct
class Matrix(Struct):
    type: int
    packed: Tensor | None
    lora: Pointer | None


@struct
class Norm(Struct):
    weight: Tensor | None
    epsilon: float


@struct
class Residual(Struct):
    threads: int
    x: Tensor
    hidden: Tensor
    q: Tensor
    attended: Tensor
    gate: Tensor
    up: Tensor
    batch: int
    queries: int
    width: int
    ffn_width: int
    heads: int
    size: int


@struct
class DecoderLayer(Struct):
    attention_norm: Norm
    ffn_norm: Norm
    q: Matrix
    output: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix


@struct
class SelfAttentionLayer(Struct):
    residual: Residual
    cache: KVCache
    layer: DecoderLayer
    k: Matrix
    v: Matrix
    positions: Tensor
    rotation: Tensor
    new_keys: Tensor
    new_values: Tensor


@struct
class CrossAttentionLayer(Struct):
    residual: Residual
    cache: KVCache
    layer: DecoderLayer
    q_norm: Norm
    attention_gate: Tensor
    ffn_gate: Tensor


@struct
class Projection(Struct):
    matrix: Matrix
    bias: Tensor | None
    rows: int


@struct
class Int8Linear(Struct):
    threads: int
    x: Tensor
    out: Tensor
    tokens: int
    length: int
    norm: Norm
    norm_bias: Tensor | None
    up: Projection
    down: Projection
    gate: Tensor | None
    residual: Tensor | None


@struct
class Int8Attention(Struct):
    threads: int
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    group_of: Tensor
    out: Tensor
    queries: int
    keys: int
    heads: int
    size: int
    groups: int


@struct
class Search(Struct):
    threads: int
    x: Tensor
    blocks: int
    weights: int
    group: int
    lowest_level: int
    highest_level: int
    lowest_scale: int
    highest_scale: int
    ends: Tensor
    tries: int
    refinements: int
    emphasis: float
    d: Tensor
    dmin: Tensor
    scales: Tensor
    mins: Tensor
    levels: Tensor


@struct
class Reading(Struct):
    threads: int
    bytes: Tensor
    count: int
    streams: int


FUNCTIONS: dict[str, type[Struct]] = {
    "mllama_linear": Matmul,
    "mllama_expand": Matmul,
    "mllama_attend": Attention,
    "mllama_self_attention_layer": SelfAttentionLayer,
    "mllama_cross_attention_layer": CrossAttentionLayer,
    "mllama_quantize": Search,
    "mllama_int8_linear": Int8Linear,
    "mllama_int8_attention": Int8Attention,
    "mllama_read": Reading,
}
