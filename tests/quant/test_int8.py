import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import int8, library
from mllama_gguf.quant.ggml_types import BLOCK_SIZES
from support import relative_error, threads
from support.blocks import NATIVE_TYPES, random_matrix
from support.driver import Driver

# Rounding normal values to 8 bits costs about 0.008 on each side, and more on AVX2, where pairs share their range.
ROUNDING = 0.016

pytestmark = pytest.mark.filterwarnings("error:.*too inexact")  # Or these would test the way round the kernels.


@pytest.fixture(autouse=True)
def _available():
    if not int8.is_available():
        pytest.skip("needs AVX2 or NEON dot products")


def halves(weight):
    return weight.half().view(torch.uint8), weight.half().double()


def linear(x, packed, qtype=Q.F16, bias=None, norm=(None, None, 0.0), gate=None, residual=None):
    return int8.linear(x, [packed], [qtype], [], [], [], bias, None, *norm, gate, residual)


def feed_forward(x, up, up_bias, down, down_bias, *norm_and_gate, loras=([], [], [])):
    return int8.linear(x, [up, down], [Q.F16] * 2, *loras, up_bias, down_bias, *norm_and_gate, x)


def feed_forward_arguments(width, inner):
    (up, _), (down, _) = halves(torch.randn(inner, width) / width**0.5), halves(torch.randn(width, inner))
    norm = torch.rand(width) + 0.5, torch.randn(width), 1e-5
    return up, torch.randn(inner), down, torch.randn(width), *norm, torch.tensor([-0.7])


def attention_arguments(queries, keys, heads, size, groups=2):
    q, k, v = (torch.randn(2, tokens, heads, size) for tokens in (queries, keys, keys))
    return q, k, v, torch.randn(2, groups, keys), torch.randint(groups, (queries,))


def reference_attention(q, k, v, bias, group_of):
    q, k, v = (each.double().transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, bias.double()[:, None, group_of]).transpose(1, 2)


@pytest.mark.parametrize("qtype", NATIVE_TYPES, ids=lambda qtype: qtype.name)
def test_linear_equals_gguf_for_every_type(each_int8_build, qtype):
    length = {1: 301, 32: 288, 64: 320, 128: 384, 256: 512}[BLOCK_SIZES[qtype][0]]
    (packed, weight), x = random_matrix(qtype, 51, length), torch.randn(1, 19, length)
    assert relative_error(linear(x, packed, qtype), x.double() @ weight.double().T) < ROUNDING
    # One token is its own mean, which meets the weights as floats.
    assert relative_error(linear(x[:, :1], packed, qtype), x[:, :1].double() @ weight.double().T) < 1e-5


@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 7, 50), (97, 129, 17), (201, 40, 97)], ids=str)
def test_linear_with_all_that_surrounds_it(each_int8_build, shape):
    tokens, length, rows = shape
    (packed, weight), x = halves(torch.randn(rows, length)), 3 * torch.randn(2, tokens, length) + 1
    bias, residual, gate = torch.randn(rows), torch.randn(2, tokens, rows), torch.tensor([-0.3])
    norm = torch.rand(length) + 0.5, torch.randn(length), 0.5
    want = gate * (F.layer_norm(x, [length], *norm).double() @ weight.T + bias)
    assert relative_error(linear(x, packed, Q.F16, bias, norm, gate, residual) - residual, want) < ROUNDING


@pytest.mark.parametrize("shape", [(1, 5, 3), (13, 40, 150), (200, 130, 49)], ids=str)
def test_feed_forward_equals_torch(each_int8_build, shape):
    tokens, width, inner = shape
    x, arguments = torch.randn(2, tokens, width), feed_forward_arguments(width, inner)
    up, up_bias, down, down_bias, *norm, gate = arguments
    up, down = (packed.view(torch.float16).float() for packed in (up, down))
    want = gate * F.linear(F.gelu(F.linear(F.layer_norm(x, [width], *norm), up, up_bias)), down, down_bias)
    assert relative_error(feed_forward(x, *arguments) - x, want) < ROUNDING * 2**0.5


def test_loras_are_merged_into_the_weights(each_int8_build):
    x, (up, up_bias, down, *rest) = torch.randn(1, 1, 21), feed_forward_arguments(21, 37)
    loras = [torch.randn(shape) for shape in [(3, 37), (21, 3), (1, 21), (37, 1), (2, 37), (21, 2)]]
    got = feed_forward(x, up, up_bias, down, *rest, loras=(loras, [1, 0, 1], [0.5, -2.0, 3.0]))
    (down_bias, *norm, gate), (up, down) = rest, (packed.view(torch.float16).float() for packed in (up, down))
    up, down = up - 2 * loras[3] @ loras[2], down + 0.5 * loras[1] @ loras[0] + 3 * loras[5] @ loras[4]
    want = x + gate * F.linear(F.gelu(F.linear(F.layer_norm(x, [21], *norm), up, up_bias)), down, down_bias)
    assert relative_error(got, want) < 1e-5


def test_a_large_matrix_goes_by_slabs(each_int8_build):
    (packed, weight), x, bias = random_matrix(Q.Q4_0, 3203, 4128), torch.randn(1, 11, 4128), torch.randn(3203)
    got = linear(x, packed, Q.Q4_0, bias * weight.std())
    assert relative_error(got, x.double() @ weight.double().T + bias * weight.std()) < ROUNDING
    with threads(1):
        assert torch.equal(linear(x, packed, Q.Q4_0, bias * weight.std()), got)


def test_matrices_side_by_side_are_one_matrix(each_int8_build):
    x, bias = torch.randn(2, 30, 256), torch.randn(74)
    (first, a), (second, b), (third, c) = map(random_matrix, (Q.Q4_K, Q.F16, Q.Q8_0), (7, 50, 17), [256] * 3)
    down, up = torch.randn(2, 256) * b.std(), torch.randn(50, 2)
    got = int8.linear(x, [first, second, third], [Q.Q4_K, Q.F16, Q.Q8_0], [down, up], [1], [0.5], bias, side_by_side=3)
    for part, own_bias, weight in zip(
        got.split([7, 50, 17], -1), bias.split([7, 50, 17]), (a, b + up @ down / 2, c), strict=True
    ):
        assert relative_error(part - own_bias, x.double() @ weight.double().T) < ROUNDING * 2**0.5


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_torchs(each_int8_build, approximate):
    values = torch.cat([torch.linspace(-10, 10, 252), torch.tensor([-1e30, -100, 100, 1e30])])
    (zeros, _), (identity, _), nothing = halves(torch.zeros(256, 256)), halves(torch.eye(256)), torch.zeros(256)
    got = int8.linear(
        nothing[None, None], [zeros, identity], [Q.F16] * 2, [], [], [], values, tanh_gelu=approximate == "tanh"
    )
    torch.testing.assert_close(
        got[0, 0], F.gelu(values.double(), approximate=approximate).float(), rtol=2e-7, atol=1e-6
    )


def test_outliers_and_offsets_cost_no_accuracy(each_int8_build):
    x, weight = torch.randn(1, 150, 256), torch.randn(40, 256)
    x[..., 7] *= 300  # A loud channel with small weights, as a trained model has.
    weight[:, 7] /= 300
    x[:, 60] *= 50
    (packed, weight), offset = halves(weight), 100 * torch.randn(256)
    want = x.double() @ weight.T
    errors = (linear(x + offset, packed) - offset.double() @ weight.T - want).norm(dim=-1) / want.norm(dim=-1)
    assert errors.median() < 3 * ROUNDING


def test_a_quiet_token_among_tokens_that_share_a_mean(each_int8_build):
    (packed, weight), x = halves(torch.randn(300, 256)), torch.randn(1, 200, 256) + torch.randn(256)
    x[0, 5], x[0, 100:] = 0.01 * torch.randn(256), 0
    got = linear(x, packed)
    assert relative_error(got[0, 5], x[0, 5].double() @ weight.T) < 2 * ROUNDING
    assert (got[0, 100:] == 0).all()


def test_the_longest_rows_of_the_largest_values_do_not_saturate(each_int8_build):
    """A lone channel in each 128 is rotated into values that are all of one size."""
    pattern = (torch.arange(int8.MAX_LENGTH) % 128 == 0).float()
    (packed, weight), x = halves(torch.stack([pattern, -pattern])), torch.stack([pattern, -pattern])[None]
    assert relative_error(linear(x, packed), x.double() @ weight.T) < ROUNDING


@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_tiny_and_huge_activations(each_int8_build, size):
    (packed, _), x = halves(torch.randn(5, 200)), torch.randn(1, 9, 200)
    assert torch.equal(linear(x * size, packed), linear(x, packed) * size)


def test_zeros_stay_zero_and_what_is_not_finite_shows(each_int8_build):
    packed, _ = halves(torch.randn(5, 200))
    x = torch.randn(4, 300, 200)
    x[0], x[1, 0, 77], x[2, 1, 199] = 0, torch.nan, torch.inf
    out = linear(x, packed)
    assert (out[0] == 0).all()
    assert not out[1, 0].isfinite().any()
    assert not out[2, 1].isfinite().any()
    assert out[3].isfinite().all()


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 97, 2, 10), (50, 128, 1, 64), (131, 300, 2, 80)], ids=str)
def test_attention_equals_torch(each_int8_build, shape):
    q, k, v, bias, group_of = attention_arguments(*shape)
    keys = shape[1]
    bias[0, 0, keys // 3 + 1 :], bias[1, 1, : max(keys - 5, 0)] = -torch.inf, -torch.inf
    want = reference_attention(q, k, v, bias, group_of)
    assert relative_error(int8.attention(q, k + 50, v + 50, bias, group_of) - 50, want) < ROUNDING


def test_light_keys_count_beside_a_heavy_one(each_int8_build):
    q, k, v, bias, group_of = attention_arguments(2, 4000, 1, 16, groups=1)
    bias[..., 0], v[:, :128] = 11, -2  # It outweighs each of the others more than 16 bits could say.
    arguments = 0 * q, k, v + 2, bias, group_of
    assert relative_error(int8.attention(*arguments), reference_attention(*arguments)) < 0.02


def test_values_keep_8_bits_with_vnni_and_11_without(each_int8_build):
    q, k, v, bias, group_of = attention_arguments(2, 4000, 1, 16, groups=1)
    arguments = 0 * q, k, v + 2, bias, group_of
    bound = 1e-4 * (2**3 if "vnni" in each_int8_build else 1)
    assert relative_error(int8.attention(*arguments), reference_attention(*arguments)) < bound


def test_grouped_heads_a_scale_and_strides(each_int8_build):
    (q, *_, bias, group_of), (_, k, v, *_) = attention_arguments(60, 140, 6, 24), attention_arguments(60, 140, 2, 24)
    want = reference_attention(q * 0.1 * 24**0.5, *(x.repeat_interleave(3, 2) for x in (k, v)), bias, group_of)
    got = int8.attention(q, k, v, bias, group_of, 0.1)
    assert relative_error(got, want) < ROUNDING
    by_heads, by_features = q.transpose(1, 2).contiguous().transpose(1, 2), v.mT.contiguous().mT
    assert torch.equal(int8.attention(by_heads, k, by_features, bias, group_of, 0.1), got)


def test_loud_channels_and_offsets_cost_attention_no_accuracy(each_int8_build, monkeypatch):
    monkeypatch.setattr(int8, "ATTENTION_TOLERANCE", torch.inf)  # The check would judge the loud value alone.
    q, k, v, bias, group_of = attention_arguments(100, 300, 2, 64)
    q[..., 3], k[..., 3] = q[..., 3] * 20, k[..., 3] / 20
    q[..., 5], k[..., 5] = q[..., 5] + 100, k[..., 5] / 50
    v[..., 7] *= 100
    got, want = int8.attention(q, k, v, bias, group_of), reference_attention(q, k, v, bias, group_of)
    assert relative_error(got[..., 8:], want[..., 8:]) < ROUNDING


def test_scores_that_rise_or_fall_without_bound(each_int8_build):
    q, k, v, bias, group_of = attention_arguments(20, 700, 1, 16)
    bias[:, 0], bias[:, 1] = torch.arange(700) // 128 * 70.0, torch.arange(700) // 128 * -70.0
    arguments = q, k, v, bias, group_of
    assert relative_error(int8.attention(*arguments), reference_attention(*arguments)) < ROUNDING


def test_a_full_block_of_the_largest_values_does_not_overflow(each_int8_build):
    ones = torch.ones(1, 256, 1, 16)
    signed = ones * (torch.arange(256) < 128)[:, None, None] * 2 - 1
    arguments = ones[:, :1], 9 * signed, signed, torch.zeros(1, 1, 256), torch.zeros(1).long()
    torch.testing.assert_close(int8.attention(*arguments), ones[:, :1])


def test_attention_to_nothing_is_zero_and_what_is_not_finite_shows(each_int8_build):
    q, k, v, bias, group_of = attention_arguments(4, 140, 3, 8, groups=1)
    bias[0], q[1, 2, 0, 3], k[1, 5, 1, 0], v[1, 139, 2, 7] = -torch.inf, torch.inf, torch.nan, torch.nan
    out, spoiled = int8.attention(q, k, v, bias, group_of), torch.zeros(4, 3, 8, dtype=torch.bool)
    spoiled[2, 0], spoiled[:, 1], spoiled[:, 2, 7] = True, True, True
    assert (out[0] == 0).all()
    assert torch.equal(~out[1].isfinite(), spoiled)


def test_threads_and_other_images_change_nothing(each_int8_build):
    x, weights, attending = torch.randn(2, 210, 24), feed_forward_arguments(24, 60), attention_arguments(99, 130, 2, 8)
    with threads(1):
        want = feed_forward(x, *weights), int8.attention(*attending)
    with threads(5):
        assert torch.equal(feed_forward(x[1:], *weights), want[0][1:])
        assert torch.equal(int8.attention(*(each[1:] for each in attending[:4]), attending[4]), want[1][1:])


def test_strided_unaligned_16_bit_and_empty_inputs(each_int8_build):
    (packed, _), x = halves(torch.randn(10, 70)), torch.randn(70, 6).bfloat16().float().T[None]
    want = linear(x.contiguous(), packed)
    assert torch.equal(linear(x, torch.cat([packed.new_zeros(1), packed.flatten()])[1:].view(packed.shape)), want)
    assert torch.equal(linear(torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape), packed), want)
    assert torch.equal(linear(x.bfloat16(), packed), want.bfloat16())
    assert linear(x[:, :0], packed).shape == (1, 0, 10)


@pytest.mark.slow
@pytest.mark.parametrize("_kernel_build", ["emulated neon"], indirect=True)
def test_i8mm_gives_the_bits_of_dot_products(_kernel_build, monkeypatch):
    """The emulator's own processor, which the other tests get, has i8mm."""
    x, weights, attending = torch.randn(1, 21, 40), feed_forward_arguments(40, 150), attention_arguments(20, 140, 2, 24)
    emulator, *rest = _kernel_build[1].process.args
    results = []
    for processor in "max", "neoverse-n1":
        running = Driver([emulator, "-cpu", processor, *rest])
        monkeypatch.setattr(library, "run", running.run)
        results.append((feed_forward(x, *weights), int8.attention(*attending)))
        running.close()
    assert all(map(torch.equal, *results))


def test_a_thread_with_a_small_stack_can_run_them():
    x, weights, attending = torch.randn(1, 9, 24), feed_forward_arguments(24, 60), attention_arguments(9, 130, 2, 8)

    def run():
        return feed_forward(x, *weights), int8.attention(*attending)

    want, before = run(), threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert all(map(torch.equal, pool.submit(run).result(), want))
    finally:
        threading.stack_size(before)


def test_opcheck():
    x, (up, up_bias, down, *rest) = torch.randn(2, 5, 24), feed_forward_arguments(24, 9)
    for operator, arguments in {
        int8.linear: (x, [up, down], [Q.F16.value] * 2, [], [], [], up_bias, *rest, x),
        int8.attention: attention_arguments(5, 7, 2, 8),
        int8.layer_linear: (x, up, Q.F16.value, up_bias, 5),
    }.items():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(3, 8)}, "batch, tokens, length"),
        ({"x": torch.zeros(1, 3, 9)}, "rows of 9"),
        ({"x": torch.zeros(1, 3, 8).long()}, "int64"),
        ({"x": torch.zeros(1, 1, 65537), "packed": torch.zeros(1, 2 * 65537).byte()}, "at most 65536"),
        ({"bias": torch.zeros(2, device="meta")}, "so must all"),
        ({"bias": torch.zeros(3)}, "A bias"),
        ({"norm": (torch.zeros(8), None, 0.0)}, "or neither"),
        ({"norm": (torch.zeros(7), torch.zeros(8), 0.0)}, "norm's weight"),
        ({"gate": torch.zeros(2)}, "gate"),
        ({"residual": torch.zeros(1, 3, 8)}, "residual"),
    ],
)
def test_bad_arguments_never_reach_the_matmul(change, message):
    with pytest.raises(ValueError, match=message):
        linear(**{"x": torch.zeros(1, 3, 8), "packed": torch.zeros(2, 16).byte()} | change)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (1, torch.zeros(2, 0, 2, 8), "takes queries"),
        (1, torch.zeros(2, 7, 3, 8), "must divide"),
        (1, torch.zeros(2, 7, 2, 9), "keys"),
        (2, torch.zeros(2, 6, 2, 8), "values"),
        (3, torch.zeros(2, 2, 6), "bias"),
        (4, torch.full((5,), 2), "group_of"),
        (4, torch.full((5,), -1), "group_of"),
        (4, torch.zeros(5, dtype=torch.int32), "group_of"),
    ],
)
def test_bad_arguments_never_reach_attention(place, value, message):
    arguments = list(attention_arguments(5, 7, 2, 8))
    arguments[place] = value
    with pytest.raises(ValueError, match=message):
        int8.attention(*arguments)


def test_the_portable_kernels_refuse(monkeypatch):
    monkeypatch.setattr(library, "instruction_set", lambda: "portable")
    with pytest.raises(RuntimeError, match="neither AVX2 nor NEON"):
        int8.attention(*attention_arguments(5, 7, 2, 8))
