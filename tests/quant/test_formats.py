import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Q
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from mllama_gguf.quant import ExtraType, dequantize
from mllama_gguf.quant.formats import FORMATS, bits, operands
from support import ggml
from support.blocks import BEYOND_GGUF, TYPES, expanded, random_bytes

each_type = pytest.mark.parametrize("qtype", TYPES, ids=lambda qtype: qtype.name)


def assert_same_bits(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(got[~want.isnan()].view(torch.int32), want[~want.isnan()].view(torch.int32))


def test_every_format_is_among_the_tested_types():
    assert set(TYPES) == set(FORMATS)


@pytest.mark.parametrize("qtype", BEYOND_GGUF, ids=lambda qtype: qtype.name)
def test_what_gguf_cannot_expand_equals_ggml(qtype):
    data, want = ggml.sample(qtype)
    assert_same_bits(dequantize(torch.from_numpy(data), qtype), torch.from_numpy(want))
    assert_same_bits(expanded(data, qtype), torch.from_numpy(want))


@each_type
def test_random_bytes_equal_gguf(qtype):
    data = random_bytes(qtype, 67, 1024)
    assert_same_bits(dequantize(torch.from_numpy(data), qtype), expanded(data, qtype))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("qtype", [Q.F16, Q.BF16], ids=lambda qtype: qtype.name)
def test_every_16_bit_pattern(qtype, compiled, dynamo):
    data = np.arange(65536, dtype=np.uint16).view(np.uint8).reshape(64, -1)
    function = torch.compile(dequantize, fullgraph=True) if compiled else dequantize
    assert_same_bits(function(torch.from_numpy(data), qtype), expanded(data, qtype))


@pytest.mark.parametrize("qtype", [Q.F16, Q.BF16, ExtraType.F8_E4M3], ids=lambda qtype: qtype.name)
def test_every_float_that_a_compiled_gemv_multiplies(qtype, dynamo):
    data = np.arange(65536, dtype=np.uint16).view(np.uint8).reshape(64, -1)
    want = expanded(data, qtype)
    columns = torch.arange(want.shape[1])[None]
    weights, order = torch.compile(operands, fullgraph=True)(columns, torch.from_numpy(data), qtype)
    assert_same_bits(weights.flatten(1), want[:, order[0]])
    assert torch.equal(order.sort().values, columns)


@each_type
@pytest.mark.parametrize("long_loops", [False, True])
def test_what_is_traced_equals_gguf(qtype, long_loops, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(bits, "_HAS_LONG_LOOPS", long_loops)
    data = random_bytes(qtype, 67, 1024)
    assert_same_bits(dequantize(torch.from_numpy(data), qtype), expanded(data, qtype))


@pytest.mark.parametrize("qtype", [Q.F16, Q.BF16, ExtraType.F8_E4M3], ids=lambda qtype: qtype.name)
def test_the_table_that_an_accelerators_graph_computes(qtype, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(bits, f"_EVERY_{qtype.name}", None)
    data = np.arange(65536, dtype=np.uint16).view(np.uint8).reshape(64, -1)
    assert_same_bits(dequantize(torch.from_numpy(data), qtype), expanded(data, qtype))


@each_type
def test_any_leading_axes(qtype):
    data = random_bytes(qtype, 6, 512)
    packed, want = torch.from_numpy(data), expanded(data, qtype)
    assert_same_bits(dequantize(packed[0], qtype), want[0])
    assert_same_bits(dequantize(packed.T.contiguous().T.unflatten(0, (2, 3)), qtype), want.unflatten(0, (2, 3)))
    assert dequantize(packed[:0], qtype).shape == (0, 512)


@each_type
def test_fake_tensors(qtype):
    with FakeTensorMode():
        assert dequantize(torch.empty(random_bytes(qtype, 3, 256).shape, dtype=torch.uint8), qtype).shape == (3, 256)


@pytest.mark.parametrize(
    "qtype",
    [each if each in (Q.Q4_K, Q.Q6_K) else pytest.param(each, marks=pytest.mark.slow) for each in TYPES],
    ids=lambda qtype: qtype.name,
)
def test_inductor_is_exact_as_shapes_change(qtype, dynamo):
    compiled = torch.compile(dequantize, fullgraph=True)
    for rows, length in [(3, 512), (5, 768), (33, 1280)]:
        data = random_bytes(qtype, rows, length, seed=rows)
        assert_same_bits(compiled(torch.from_numpy(data), qtype), expanded(data, qtype))


@each_type
@pytest.mark.parametrize("compiling", [False, True])
def test_the_trace_has_no_dtype_view(qtype, compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    data = random_bytes(qtype, 2, 256)
    traced = make_fx(lambda packed: dequantize(packed, qtype))(torch.from_numpy(random_bytes(qtype, 2, 256, seed=1)))
    assert_same_bits(traced(torch.from_numpy(data)), expanded(data, qtype))
    operators = {node.target for node in traced.graph.nodes}
    assert torch.ops.aten.view.dtype not in operators


@each_type
def test_other_dtypes_round_once(qtype):
    data = random_bytes(qtype, 4, 256)
    got = dequantize(torch.from_numpy(data), qtype, torch.bfloat16)
    torch.testing.assert_close(got, expanded(data, qtype).bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("packed", "qtype", "message"),
    [
        (torch.zeros(2, 143, dtype=torch.uint8), Q.Q4_K, "144-byte blocks"),
        (torch.zeros(2, 144), Q.Q4_K, "torch.float32"),
        (torch.zeros(2, 144, dtype=torch.uint8), Q.I8, "type I8"),
    ],
)
def test_bad_input_is_named(packed, qtype, message):
    with pytest.raises(ValueError, match=message):
        dequantize(packed, qtype)
