"""Reads the header of a GGUF file, trusting none of it.

`gguf.GGUFReader` makes a NumPy array of every string, which takes 20 s and 660 MB for Llama 3's vocabulary.
"""

import io
import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from mllama_gguf.errors import GGUFError
from mllama_gguf.quant.ggml_types import BLOCK_SIZES, TYPES, QuantType

MAX_ENTRIES = 1 << 14  # Of keys, and of tensors. The 90B has 1,500 tensors.
MAX_ITEMS = 1 << 21  # In all arrays together. Llama 3 has 665,000.
MAX_TEXT_BYTES = 1 << 26  # In all strings together. Llama 3 has 4 million.
MAX_NAME_LENGTH = 65535  # The specification's, for a key.
MAX_DIMENSIONS = 6  # GGML has 4. Files of video models add the weights of 3-D convolutions.
MAX_NESTING = 32  # Of arrays within arrays.

_SCALARS: dict[int, str] = {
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
_ONE = {code: struct.Struct(f"<{code}") for code in _SCALARS.values()}
_CUT_SHORT = "the file is cut short. Download it again"


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # In torch's order, the reverse of the file's.
    qtype: QuantType
    offset: int  # From the start of the file.
    nbytes: int


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self._items_left, self._text_left = file, MAX_ITEMS, MAX_TEXT_BYTES
        start = file.read(64)
        if not start.startswith(b"GGUF"):
            raise GGUFError(_describe_foreign(start))
        file.seek(4)
        if (version := self.number("I")) not in (2, 3):
            what = "a big-endian file" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise GGUFError(f"{what} is not supported, only little-endian versions 2 and 3")
        self._tensor_count = self.count("Q", MAX_ENTRIES, "tensors")
        self._key_count = self.count("Q", MAX_ENTRIES, "keys")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.file.read(struct.calcsize(layout)))

    def number(self, code: str) -> int:
        layout = _ONE[code]
        return layout.unpack(self.file.read(layout.size))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count = self.number(code)
        if count > limit:
            raise GGUFError(f"the header claims {count} {what}, and the limit is {limit}")
        return count

    def strings(self, count: int) -> list[str]:
        read, unpack, left = self.file.read, struct.Struct("<Q").unpack, self._text_left
        strings = []
        for _ in range(count):
            (length,) = unpack(read(8))
            if (left := left - length) < 0:
                raise GGUFError(f"the header claims more text than the limit of {MAX_TEXT_BYTES >> 20} MiB")
            if len(data := read(length)) < length:
                raise GGUFError(_CUT_SHORT)
            strings.append(data.decode())
        self._text_left = left
        return strings

    def name(self) -> str:
        """A key's or a tensor's name, which is fit to show in a message."""
        (name,) = self.strings(1)
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise GGUFError(f"the header is damaged: {name[:40]!r} is no name for a key or a tensor")
        return name

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind == GGUFValueType.ARRAY:
            return [self.array(depth + 1) for _ in range(count)]
        if kind not in _SCALARS:
            raise GGUFError(f"the header holds a value of the unsupported type {kind}")
        return list(self.numbers(_SCALARS[kind], count))

    def array(self, depth: int) -> list[Any]:
        if depth > MAX_NESTING:
            raise GGUFError(f"the header nests arrays deeper than the limit of {MAX_NESTING}")
        kind, count = self.number("I"), self.count("Q", self._items_left, "more items in arrays")
        self._items_left -= count
        return self.values(kind, count, depth)

    def value(self) -> Any:
        return self.values(self.number("I"), 1)[0]

    def keys_and_values(self) -> Iterator[tuple[str, Any]]:
        return ((self.name(), self.value()) for _ in range(self._key_count))

    def tensors(self) -> Iterator[tuple[str, tuple[tuple[int, ...], int, int]]]:
        """Each name, with its shape, type number and offset."""
        for _ in range(self._tensor_count):
            name = self.name()
            shape = self.numbers("Q", self.count("I", MAX_DIMENSIONS, f"dimensions for {name}"))[::-1]
            yield name, (shape, self.number("I"), self.number("Q"))


@contextmanager
def _reading(file: BinaryIO) -> Iterator[_Reader]:
    try:
        yield _Reader(file)
    except struct.error:
        raise GGUFError(_CUT_SHORT) from None
    except UnicodeDecodeError:
        raise GGUFError("the header is damaged: it holds text that is not UTF-8") from None


def read_key(file: BinaryIO, key: str) -> Any:
    """One key's value or None, without reading what follows it."""
    with _reading(file) as reader:
        return next((value for name, value in reader.keys_and_values() if name == key), None)


def read_header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """The metadata, and where each tensor lies: inside the file, and apart from the others."""
    with _reading(file) as reader:
        metadata, entries = _unique(reader.keys_and_values(), "key"), _unique(reader.tensors(), "tensor")
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise GGUFError(f"general.alignment is {alignment!r:.40}, not a positive integer")
    start = file.tell() + -file.tell() % alignment
    size = file.seek(0, io.SEEK_END)

    tensors = {}
    for name, (shape, type_number, offset) in entries.items():
        if offset % alignment:
            raise GGUFError(f"{name} has the offset {offset}, which the alignment of {alignment} does not divide")
        tensors[name] = _locate(name, shape, type_number, start + offset)
    in_order = sorted(tensors.items(), key=lambda item: item[1].offset)
    for (name, info), (next_name, next_info) in itertools.pairwise(in_order):
        if info.offset + info.nbytes > next_info.offset:
            raise GGUFError(f"the header is damaged: {name}, of shape {info.shape}, overlaps {next_name}")
    for name, info in in_order[-1:]:
        if (end := info.offset + info.nbytes) > size:
            raise GGUFError(f"{name} ends at byte {end} of {size}: its offset or shape is damaged, or {_CUT_SHORT}")
    return metadata, tensors


def _unique(pairs: Iterator[tuple[str, Any]], what: str) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise GGUFError(f"the {what} {name:.200} is listed twice")
        found[name] = value
    return found


def _locate(name: str, shape: tuple[int, ...], type_number: int, offset: int) -> TensorInfo:
    if type_number not in TYPES:
        raise GGUFError(f"{name} has the unknown type {type_number}")
    qtype = TYPES[type_number]
    weights, size = BLOCK_SIZES[qtype]
    is_marker = shape == (0,) and name.endswith("__")  # By such an empty tensor, ComfyUI tells variants apart.
    if not shape or (0 in shape and not is_marker) or shape[-1] % weights:
        raise GGUFError(f"{name} has the shape {shape}, which is impossible for {qtype.name}")
    return TensorInfo(shape, qtype, offset, math.prod(shape) // weights * size)


def _describe_foreign(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if b"GGUF".startswith(start):
        return _CUT_SHORT
    if not any(start):
        return "the file begins with zeros, as an unfinished download does"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model. Run `git lfs pull`"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body")):
        return "this is an HTML page, not the model. Download the file itself"
    if start[8:9] == b"{" and not any(start[4:8]):
        return (
            "this is a safetensors file, not a GGUF file. `mllama-gguf convert FOLDER OUT.gguf --type Q4_K_M` makes one"
        )
    if start.startswith(b"PK\x03\x04"):
        return "this is a zip archive or a PyTorch checkpoint, not a GGUF file"
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return "this is a GGML file, the format before GGUF"
    return f"this is not a GGUF file: it begins {start[:32]!r}"
