"""Whatever happens to a header, loading gives a model that runs, or a `GGUFError` that names the file."""

import struct

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mllama_gguf import GGUFError
from mllama_gguf.apps.inspect import describe, render
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.packing.options import LoadOptions
from support import noise_for, tiny
from support.files import rewrite
from support.system import remove

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATA, READER = tiny.F16.read_bytes(), gguf.GGUFReader(tiny.F16)
KEYS = [name for name in READER.fields if not name.startswith("GGUF.")]
KEYS += ["split.count", "mllama.attention.key_length", "mllama.rope.scaling.factor", "mllama.rope.scaling.type"]


def numbers_in(field):
    """The offset and size of the first few numbers of a key or a tensor's entry: lengths, types, shapes, offsets."""
    at = field.offset
    for part in field.parts[:8]:
        if part.nbytes in (4, 8):
            yield at, part.nbytes
        at += part.nbytes


FIELDS = [*READER.fields.values(), *(tensor.field for tensor in READER.tensors[::8])]
NUMBERS = [place for field in FIELDS for place in numbers_in(field)]
EDGES = st.sampled_from([0, 1, 2, 3, 7, 31, 32, 64, 256, 2**16, 2**20, 2**31 - 1])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "damaged.gguf"


def check(load, path):
    try:
        check_loading(load, path)
        check_inspecting(path)
    finally:
        remove(path)  # Windows would not let the next example write over a file that is still mapped.


def check_loading(load, path):
    try:
        pipe = load(path)
    except GGUFError as error:
        assert str(error).startswith(f"{path}: ")
    else:
        logits = pipe.model(**pipe.processor(text="<|image|>Hi", images=noise_for(1, 1))).logits
        assert logits.shape[-1] == pipe.model.text_config.vocab_size


def check_inspecting(path):
    try:
        report = describe(load_checkpoint(path), LoadOptions.parse(device="cpu"), 8192)
    except GGUFError:
        return
    assert render(report).startswith("Model")


@given(at=st.integers(0, READER.data_offset), junk=st.binary(min_size=1, max_size=8))
def test_random_bytes(load, path, at, junk):
    path.write_bytes(DATA[:at] + junk + DATA[at + len(junk) :])
    check(load, path)


@settings(max_examples=150)
@given(place=st.sampled_from(NUMBERS), value=EDGES | st.sampled_from([2**32 - 1, 2**32, 2**63, 2**64 - 1]))
def test_extreme_numbers(load, path, place, value):
    at, size = place
    path.write_bytes(DATA[:at] + struct.pack("<Q", value)[:size] + DATA[at + size :])
    check(load, path)


SCALARS = EDGES | st.integers(-2, 9) | st.floats(width=32) | st.booleans() | st.sampled_from(["", "llama", "{%"])


@settings(max_examples=150)
@given(key=st.sampled_from(KEYS[1:]), value=st.none() | SCALARS | SCALARS.map(lambda value: [value] * 2))
def test_unfit_keys(load, path, key, value):
    check(load, rewrite(tiny.F16, path, {key: value}))


@given(size=st.integers(0, READER.data_offset) | st.integers(0, len(DATA) - 32))
def test_a_cut_at_any_point(load, path, size):
    path.write_bytes(DATA[:size])
    with pytest.raises(GGUFError, match=r"cut short|empty"):
        load(path)
