"""The matmuls in plain operators, eager and under real Inductor."""

import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import QuantLinear, dequantize, plain
from mllama_gguf.quant.formats import bits
from support import relative_error
from support.allocations import allocations
from support.blocks import BLOCK_TYPES, TYPES, expanded, random_bytes, random_matrix


def each_of(types):
    marked = [each if each in (Q.Q4_K, Q.Q6_K) else pytest.param(each, marks=pytest.mark.slow) for each in types]
    return pytest.mark.parametrize("qtype", marked, ids=lambda qtype: qtype.name)


@each_of(TYPES)
def test_compiled_equals_eager_as_shapes_change(qtype, dynamo):
    packed, weight = random_matrix(qtype, 70, 768)
    layer = QuantLinear(packed, qtype, kernels="torch")
    compiled = torch.compile(layer, fullgraph=True)
    for shape in (1, 1), (3, 1), (20, 1), (2, 5), (3, 40):
        x = torch.randn(*shape, 768) + 1  # With a mean, a sum that left out the mins until its end would lose digits.
        torch._dynamo.maybe_mark_dynamic(x, (0, 1))
        assert relative_error(compiled(x), (x.double() @ weight.double().T).float()) < 1e-6
        assert relative_error(compiled(x), layer(x)) < 1e-6
    assert dynamo() == 3  # One token, a batch of steps, a prompt.
    largest = max(allocations(compiled, x[:1, :1].clone()))
    # The first is never left packed, and the second's expression is too long for an older torch.
    if qtype != Q.F32 and (qtype != Q.TQ1_0 or bits._HAS_LONG_LOOPS):
        assert 0 < largest <= weight.numel() / 4  # No weights are written out.
    if qtype in (Q.Q4_K, Q.Q6_K) and bits._HAS_LONG_LOOPS:
        assert largest == x[0, 0].nbytes  # Nor are these types' scales.


@pytest.mark.parametrize(("qtype", "length"), [(Q.Q4_K, 256), (Q.F16, 48), (Q.F16, 50)])
def test_a_compiled_gemv_takes_a_slice_of_a_result(qtype, length, dynamo):
    (packed, weight), x = random_matrix(qtype, 8, length), torch.randn(3, 2, length)
    compiled = torch.compile(lambda x: plain.linear(x.tanh()[2], packed, qtype), fullgraph=True)
    assert relative_error(compiled(x), x.tanh()[2] @ weight.T) < 1e-6


@pytest.mark.parametrize("compiled", [False, True])
def test_slices_join_up(compiled, monkeypatch, dynamo):
    monkeypatch.setattr(plain, "_TRACED_SLICE" if compiled else "_CPU_SLICE", 30 * 256)
    (packed, weight), x = random_matrix(Q.Q4_K, 70, 256), torch.randn(20, 256)
    linear = torch.compile(plain.linear, fullgraph=True, backend="aot_eager") if compiled else plain.linear
    assert relative_error(linear(x, packed, Q.Q4_K), x @ weight.T) < 1e-6


def test_a_compiled_gemv_follows_autocast(dynamo):
    layer = QuantLinear(random_matrix(Q.Q4_K, 8, 256)[0], Q.Q4_K, kernels="torch")
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.compile(layer, fullgraph=True, backend="eager")(torch.randn(4, 256)).dtype == torch.bfloat16


@pytest.mark.parametrize("qtype", BLOCK_TYPES, ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_accelerators_single_pass_gives_the_same_bits(qtype, dtype, monkeypatch):
    data = random_bytes(qtype, 67, 1024)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    got, want = dequantize(torch.from_numpy(data), qtype, dtype), expanded(data, qtype).to(dtype)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[~want.isnan()], want.signbit()[~want.isnan()])
