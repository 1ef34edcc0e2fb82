import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import native
from support import relative_error
from support.blocks import BLOCK_TYPES, expanded, random_bytes, random_matrix, with_scales

# On x86-64 a missing library is a failure, not a reason to skip.
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86-64")
each_type = pytest.mark.parametrize("qtype", [Q.F16, Q.BF16, *BLOCK_TYPES], ids=lambda qtype: qtype.name)
each_block_type = pytest.mark.parametrize("qtype", BLOCK_TYPES, ids=lambda qtype: qtype.name)


def on_the_grid(tokens, length):
    """Activations that rounding to 8 bits leaves as they are, with a different scale for each 32."""
    steps = torch.randint(-127, 128, (tokens, length // 32, 32))
    steps[..., 5] = 127
    return (steps * 2.0 ** torch.randint(-9, -3, (tokens, length // 32, 1))).flatten(1)


@each_type
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 7, native.FEW_TOKENS, native.FEW_TOKENS + 1])
@pytest.mark.parametrize(("rows", "length"), [(1, 256), (331, 1280)])
def test_product_equals_gguf(qtype, tokens, rows, length):
    packed, weight = random_matrix(qtype, rows, length)
    x = on_the_grid(tokens, length)
    error = (native.linear(x, packed, qtype) - x.double() @ weight.double().T).abs()
    assert (error <= 1e-6 * (x.abs() @ weight.abs().T)).all()


@each_type
def test_expansion_is_exact(qtype):
    packed, weight = random_matrix(qtype, 9, 512)
    assert torch.equal(native.linear(torch.eye(512), packed, qtype), weight.T)


@each_type
def test_many_tokens_over_several_slices(qtype):
    packed, weight = random_matrix(qtype, 1100, 4096)
    x = torch.randn(2, 40, 4096)
    assert relative_error(native.linear(x, packed, qtype), x @ weight.T) < 1e-6


@each_block_type
def test_rounding_activations_costs_under_one_percent(qtype):
    packed, weight = random_matrix(qtype, 256, 1024)
    x = torch.randn(3, 1024)
    assert relative_error(native.linear(x, packed, qtype), x @ weight.T) < 0.01


@pytest.mark.parametrize(("qtype", "length"), [(Q.F16, 1), (Q.F16, 588), (Q.BF16, 39), (Q.Q8_0, 96)])
@pytest.mark.parametrize("tokens", [3, 50])
def test_odd_row_lengths(qtype, length, tokens):
    packed, weight = random_matrix(qtype, 7, length)
    x = on_the_grid(tokens, 608)[:, :length]
    assert relative_error(native.linear(x, packed, qtype), x @ weight.T) < 1e-6


@each_block_type
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_extreme_values_do_not_saturate(qtype, byte, sign):
    data = with_scales(np.full_like(random_bytes(qtype, 3, 512), byte), qtype)
    x = torch.full((1, 512), sign)
    want = (x.double() @ expanded(data, qtype).double().T).float()
    torch.testing.assert_close(native.linear(x, torch.from_numpy(data), qtype), want, rtol=1e-5, atol=1e-5)


@each_type
def test_zeros_stay_zero_and_what_is_not_finite_shows(qtype):
    x = torch.randn(4, 256)
    x[0], x[1, 77], x[2, 200] = 0, torch.nan, torch.inf
    out = native.linear(x, random_matrix(qtype, 5, 256)[0], qtype)
    assert (out[0] == 0).all()
    assert not out[1:3].isfinite().any()
    assert out[3].isfinite().all()


@each_type
def test_among_few_tokens_each_gives_its_solo_result(qtype):
    packed, x = random_matrix(qtype, 40, 512)[0], torch.randn(7, 512)
    assert torch.equal(native.linear(x, packed, qtype), torch.stack([native.linear(row, packed, qtype) for row in x]))


@each_type
def test_strided_unaligned_and_empty_inputs(qtype):
    packed, x = random_matrix(qtype, 10, 256)[0], torch.randn(256, 3).T
    want = native.linear(x.contiguous(), packed, qtype)
    unaligned = torch.cat([packed.new_zeros(1), packed.flatten()])[1:].view(packed.shape)
    assert torch.equal(native.linear(x, unaligned, qtype), want)
    assert torch.equal(native.linear(x, packed[::2], qtype), want[:, ::2])
    assert native.linear(x[:0], packed, qtype).shape == (0, 10)


def test_threads_and_concurrent_callers_change_nothing():
    packed, inputs = random_matrix(Q.Q4_K, 3001, 1024)[0], torch.randn(12, 2, 1024)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        want = torch.stack([native.linear(x, packed, Q.Q4_K) for x in inputs])
        torch.set_num_threads(5)
        with ThreadPoolExecutor(4) as pool:
            assert torch.equal(torch.stack(list(pool.map(lambda x: native.linear(x, packed, Q.Q4_K), inputs))), want)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("tokens", [2, 40])
def test_opcheck(tokens):
    arguments = torch.randn(tokens, 256, requires_grad=True), random_matrix(Q.Q6_K, 5, 256)[0], Q.Q6_K.value
    assert set(torch.library.opcheck(native.linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("x", "packed", "message"),
    [
        (torch.zeros(1, 512), torch.zeros(2, 144, dtype=torch.uint8), "rows hold 256"),
        (torch.zeros(1, 256), torch.zeros(144, dtype=torch.uint8), "Cannot multiply"),
        (torch.zeros(1, 256), torch.zeros(2, 144), "uint8"),
        (torch.zeros(1, 256).long(), torch.zeros(2, 144, dtype=torch.uint8), "int64"),
        (torch.zeros(1, 256), torch.zeros(2, 144, dtype=torch.uint8, device="meta"), "on meta"),
    ],
)
def test_bad_arguments_never_reach_native_code(x, packed, message):
    with pytest.raises(ValueError, match=message):
        native.linear(x, packed, Q.Q4_K)
