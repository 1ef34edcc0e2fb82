import io
import struct

import gguf
import pytest

from mllama_gguf import GGUFError
from mllama_gguf.loaders.header import MAX_ITEMS, read_header
from support import tiny

DATA = tiny.Q4_K_M.read_bytes()
READER = gguf.GGUFReader(tiny.Q4_K_M)


def test_equals_the_gguf_package():
    metadata, tensors = read_header(io.BytesIO(DATA))
    assert metadata == {key: field.contents() for key, field in READER.fields.items() if not key.startswith("GGUF.")}
    assert {name: (info.shape, info.qtype, info.offset, info.nbytes) for name, info in tensors.items()} == {
        t.name: (tuple(t.shape[::-1]), t.tensor_type, t.data_offset, t.n_bytes) for t in READER.tensors
    }


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(keys=(), tensors=()):
    """A key is its bytes. A tensor is a name, the file's dimensions, a type number and an offset."""
    data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join(keys)
    for name, shape, qtype, offset in tensors:
        data += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, qtype, offset)
    return data + bytes(1024)


def key(name, layout, *values):
    return text(name) + struct.pack(f"<I{layout}", *values)


BAD = {
    "empty": b"",
    "cut short.": DATA[:3],
    "cut short": DATA[:1000],
    "ends at byte .*cut short": DATA[:-100],
    "unfinished download": bytes(4096),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "HTML": b"\n<!DOCTYPE html><html>",
    "safetensors": struct.pack("<Q", 20) + b'{"weight": {}}',
    "PyTorch checkpoint": b"PK\x03\x04",
    "GGML file": b"tjgg\x03",
    "not a GGUF file: it begins b'Entry not found'": b"Entry not found",
    "version 9": b"GGUF" + struct.pack("<I", 9),
    "big-endian": b"GGUF" + struct.pack(">I", 3),
    f"claims {2**60} tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    f"claims {2**60} keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "items in arrays": header([key(b"a", "IQ", 9, 6, 2**40)]),
    "more text than the limit": header([key(b"a", "Q", 8, 2**63)]),
    "unsupported type 13": header([key(b"a", "IQ", 9, 13, 1)]),
    "key a is listed twice": header([key(b"a", "I", 4, 1)] * 2),
    "not UTF-8": header([key(b"\xff", "I", 4, 1)]),
    "no name": header([key(b"\x1b[2J", "I", 4, 1)]),
    "alignment is 0": header([key(b"general.alignment", "I", 4, 0)]),
    "alignment is True": header([key(b"general.alignment", "?", 7, True)]),
    "tensor t is listed twice": header(tensors=[(b"t", [8], 0, 0), (b"t", [8], 0, 32)]),
    "7 dimensions": header(tensors=[(b"t", [1] * 7, 0, 0)]),
    "unknown type 99": header(tensors=[(b"t", [8], 99, 0)]),
    "impossible for Q4_K": header(tensors=[(b"t", [100], 12, 0)]),
    "impossible for F32": header(tensors=[(b"t", [4, 0], 0, 0)]),
    "t ends at byte": header(tensors=[(b"t", [2**63] * 4, 0, 0)]),
    "u ends at byte": header(tensors=[(b"u", [1], 0, 2**64 - 32)]),
    "offset 4": header(tensors=[(b"t", [8], 0, 4)]),
    "overlaps u": header(tensors=[(b"t", [9], 0, 0), (b"u", [8], 0, 32)]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named_with_the_cause(load, tmp_path, message):
    (path := tmp_path / "odd.gguf").write_bytes(BAD[message])
    with pytest.raises(GGUFError, match=f"odd.gguf: .*{message}"):
        load(path)


def test_the_limit_on_items_covers_all_arrays_together():
    arrays = [key(name, "IQ", 9, 0, MAX_ITEMS // 2) + bytes(MAX_ITEMS // 2) for name in (b"a", b"b", b"c")]
    assert len(read_header(io.BytesIO(header(arrays[:2])))[0]) == 2
    with pytest.raises(GGUFError, match="items in arrays"):
        read_header(io.BytesIO(header(arrays)))
