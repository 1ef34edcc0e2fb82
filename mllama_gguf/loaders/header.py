"""Reads the header of a GGUF file.

`gguf.GGUFReader` makes a NumPy array of every string, which takes 20 s and 660 MB for Llama 3's vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from mllama_gguf.errors import GGUFError

Buffer = bytes | bytearray | mmap.mmap

MAX_ENTRIES = 1 << 16  # Of keys, and of tensors. The 90B has 1,500 tensors.
MAX_ARRAY_LENGTH = 1 << 22  # Llama 3 has 280,147 merges.

_SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_CUT_SHORT = "the file is cut short. Download it again"


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # In torch's order, the reverse of the file's.
    qtype: GGMLQuantizationType
    offset: int  # From the start of the file.
    nbytes: int


class _Cursor:
    def __init__(self, data: Buffer, at: int) -> None:
        self.data, self.at = data, at

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self.data, self.at)
        self.at += layout.size
        return values

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count = self.number(code)
        if count > limit:
            raise GGUFError(f"the header claims {count} {what}, and the limit is {limit}")
        return count

    def strings(self, count: int) -> list[str]:
        data, at, end, read_length = self.data, self.at, len(self.data), struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            at = start + read_length(data, at)[0]
            if at > end or at - start > 1 << 26:
                raise GGUFError(f"a string in the header has an impossible length, or {_CUT_SHORT}")
            strings.append(data[start:at].decode())
        self.at = at
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind not in _SCALARS:
            raise GGUFError(f"the header holds a value of the unsupported type {kind}")
        return list(self.numbers(_SCALARS[GGUFValueType(kind)], count))

    def value(self) -> Any:
        kind = self.number("I")
        if kind != GGUFValueType.ARRAY:
            return self.values(kind, 1)[0]
        kind = self.number("I")
        return self.values(kind, self.count("Q", MAX_ARRAY_LENGTH, "items in an array"))


def read_header(data: Buffer) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """The metadata, and where each tensor lies. Every tensor is checked to lie inside `data`."""
    if data[:4] != b"GGUF":
        raise GGUFError(_describe_foreign(bytes(data[:64])))
    try:
        return _parse(_Cursor(data, 4))
    except struct.error:
        raise GGUFError(_CUT_SHORT) from None
    except UnicodeDecodeError:
        raise GGUFError("the header is damaged: it holds text that is not UTF-8") from None


def _parse(cursor: _Cursor) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    version = cursor.number("I")
    if version not in (2, 3):
        raise GGUFError(f"GGUF version {version} is not supported, only little-endian versions 2 and 3")
    tensor_count, key_count = cursor.count("Q", MAX_ENTRIES, "tensors"), cursor.count("Q", MAX_ENTRIES, "keys")
    metadata = {cursor.strings(1)[0]: cursor.value() for _ in range(key_count)}

    entries = []
    for _ in range(tensor_count):
        (name,) = cursor.strings(1)
        shape = cursor.numbers("Q", cursor.count("I", 4, f"dimensions for {name}"))[::-1]
        entries.append((name, shape, cursor.number("I"), cursor.number("Q")))

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0:
        raise GGUFError(f"general.alignment is {alignment!r}, not a positive integer")
    start = cursor.at + -cursor.at % alignment
    tensors = {}
    for name, shape, type_number, offset in entries:
        if name in tensors:
            raise GGUFError(f"the tensor {name} is listed twice")
        tensors[name] = info = _locate(name, shape, type_number, start + offset)
        if info.offset + info.nbytes > len(cursor.data):
            raise GGUFError(f"{name} ends at byte {info.offset + info.nbytes} of {len(cursor.data)}: {_CUT_SHORT}")
    return metadata, tensors


def _locate(name: str, shape: tuple[int, ...], type_number: int, offset: int) -> TensorInfo:
    if type_number not in GGML_QUANT_SIZES:
        raise GGUFError(f"{name} has the unknown type {type_number}")
    qtype = GGMLQuantizationType(type_number)
    weights, size = GGML_QUANT_SIZES[qtype]
    if not shape or 0 in shape or shape[-1] % weights:
        raise GGUFError(f"{name} has the shape {shape}, which is impossible for {qtype.name}")
    return TensorInfo(shape, qtype, offset, math.prod(shape) // weights * size)


def _describe_foreign(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model. Run `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "this is an HTML page, not the model. Download the file itself"
    if start[8:10] == b'{"':
        return "this is a safetensors file, not a GGUF file"
    return "this is not a GGUF file"
