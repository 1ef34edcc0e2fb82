"""The structures of `csrc/interface.h` for ctypes. They are read from that header, which documents their fields."""

import ctypes
import re
from pathlib import Path
from typing import Any

from torch import Tensor

_HEADER = re.sub(r"//.*", "", (Path(__file__).parent / "csrc" / "interface.h").read_text(encoding="utf-8"))
_TYPES: dict[str, Any] = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}

(INTERFACE_VERSION,) = map(int, re.findall(r"kInterfaceVersion = (\d+)", _HEADER))


class Pointer:
    """To another structure, which it keeps alive."""

    def __init__(self, target: "Struct") -> None:
        self.target = target

    def data_ptr(self) -> int:
        return ctypes.addressof(self.target)


class Struct(ctypes.Structure):
    """Give every field, by position. A tensor becomes a pointer to its data, which `given` keeps alive."""

    def __init__(self, *given: Any) -> None:
        if len(given) != len(self._fields_):
            raise TypeError(f"{type(self).__name__} has {len(self._fields_)} fields, got {len(given)}.")
        super().__init__(*[value.data_ptr() if hasattr(value, "data_ptr") else value for value in given])
        self.given = given


def _struct(name: str) -> Any:
    """Its fields end at the first empty line, and are pointers, or of the types that came before it."""
    (body,) = re.findall(rf"struct {name} {{\n(.*?)\n(?:\n|}};)", _HEADER, re.DOTALL)
    fields = [
        (field.strip(" *"), ctypes.c_void_p if "*" in field else _TYPES[kind])
        for kind, declared in re.findall(r"(?:const )?(\w+)([^;]+);", body)
        for field in declared.split(",")
    ]
    return _TYPES.setdefault(name, type(name, (Struct,), {"_fields_": fields}))


Matmul = _struct("Matmul")
Heads = _struct("Heads")
KVCache = _struct("KVCache")
Attention = _struct("Attention")
Lora = _struct("Lora")
Matrix = _struct("Matrix")
Norm = _struct("Norm")
Residual = _struct("Residual")
DecoderLayer = _struct("DecoderLayer")
SelfAttentionLayer = _struct("SelfAttentionLayer")
CrossAttentionLayer = _struct("CrossAttentionLayer")
Projection = _struct("Projection")
Int8Linear = _struct("Int8Linear")
Int8Attention = _struct("Int8Attention")
Search = _struct("Search")
Reading = _struct("Reading")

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


def heads(x: Tensor, slot_axis: int) -> Struct:
    """Of `[batch, slots, heads, size]` or `[batch, heads, slots, size]`. A batch of 1 serves every row."""
    if x.stride(3) != 1:
        x = x.contiguous()
    strides, size = x.stride(), x.element_size()
    return Heads(x, strides[0] * size * (x.shape[0] > 1), strides[slot_axis] * size, strides[3 - slot_axis] * size)
