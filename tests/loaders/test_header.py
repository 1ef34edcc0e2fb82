import io
import struct

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mllama_gguf import GGUFError
from mllama_gguf.loaders.header import read_header
from support import tiny

DATA = tiny.Q4_K_M.read_bytes()
READER = gguf.GGUFReader(tiny.Q4_K_M)


def test_equals_the_gguf_package():
    metadata, tensors = read_header(io.BytesIO(DATA))
    assert metadata == {key: field.contents() for key, field in READER.fields.items() if not key.startswith("GGUF.")}
    assert {name: (info.shape, info.qtype, info.offset, info.nbytes) for name, info in tensors.items()} == {
        t.name: (tuple(t.shape[::-1]), t.tensor_type, t.data_offset, t.n_bytes) for t in READER.tensors
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (DATA[:1000], "cut short"),
        (DATA[:-100], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (struct.pack("<Q", 20) + b'{"weight": {}}', "safetensors"),
        (b"\x89PNG", "not a GGUF"),
        (b"GGUF" + struct.pack("<I", 9), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_and_cut_files_are_named(data, message):
    with pytest.raises(GGUFError, match=message):
        read_header(io.BytesIO(data))


@given(st.integers(0, READER.data_offset), st.binary(min_size=1, max_size=8))
def test_damage_never_puts_a_tensor_outside_the_file(at, junk):
    try:
        _, tensors = read_header(io.BytesIO(DATA[:at] + junk + DATA[at + len(junk) :]))
    except GGUFError:
        return
    assert all(0 < info.offset < info.offset + info.nbytes <= len(DATA) for info in tensors.values())
