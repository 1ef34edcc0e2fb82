"""Inputs that defeat int8. Each is shown to do so without the check, and to come out right with it."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import int8

pytestmark = [
    pytest.mark.skipif(not int8.is_available(), reason="needs AVX2 or NEON dot products"),
    pytest.mark.usefixtures("each_int8_build"),
]
TOKENS, WIDTH = 300, 256


@pytest.fixture
def outcome(monkeypatch):
    """A call's worst relative error along the last axis, without the check and with it, and its warnings."""

    def run(call, want):
        def worst():
            return float(((call() - want).norm(dim=-1) / want.norm(dim=-1)).max())

        with monkeypatch.context() as unchecked:
            unchecked.setattr(int8, "LINEAR_TOLERANCE", torch.inf)
            unchecked.setattr(int8, "ATTENTION_TOLERANCE", torch.inf)
            without = worst()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return without, max(worst(), worst()), sum("too inexact" in str(each.message) for each in caught)

    return run


def of_linear(x, weight):
    weight = weight.bfloat16()
    return lambda: int8.linear(x, [weight.view(torch.uint8)], [Q.BF16], [], [], []), x.double() @ weight.double().T


def of_attention(q, k, v):
    want = F.scaled_dot_product_attention(*(each.double().transpose(1, 2) for each in (q, k, v))).transpose(1, 2)
    return lambda: int8.attention(q, k, v, torch.zeros(1, 1, TOKENS), torch.zeros(TOKENS).long()), want


@pytest.mark.parametrize("tokens", [[0], [1, 2, 3], [150, 299]], ids=str)
def test_outlier_tokens_alone_are_computed_again(outcome, tokens):
    """As in a trained model, a few tokens have a massive activation in a channel that this layer ignores."""
    x, weight = torch.randn(1, TOKENS, WIDTH), torch.randn(100, WIDTH)
    x[0, tokens, 7], weight[:, 7] = 1e4, 0
    x[0, 100:110, 9] = 1e5  # These are larger still, and harmless.
    without, checked, warned = outcome(*of_linear(x, weight))
    assert (without > 0.3, checked < 0.03, warned) == (True, True, 0)


def test_an_outlier_channel_sends_the_layer_to_full_precision(outcome):
    x, weight = torch.randn(1, TOKENS, WIDTH), torch.randn(100, WIDTH)
    x[..., 7] *= 1e4
    weight[:, 7] /= 1e4
    without, checked, warned = outcome(*of_linear(x, weight))
    assert (without > 0.3, checked < 1e-4, warned) == (True, True, 1)


@pytest.mark.parametrize(("rows", "length"), [(1000, WIDTH), (12700, 1000)], ids=["whole", "in a middle slab"])
def test_an_outlier_weight_in_a_row_that_no_sample_has(outcome, rows, length):
    x, weight = torch.randn(1, 9, length), torch.randn(rows, length)
    x[..., 7], weight[rows // 2, 7] = 0, 1e6
    without, checked, warned = outcome(*of_linear(x, weight))
    assert (without > 0.3, checked < 1e-4, warned) == (True, True, 1)


def test_roundings_that_all_go_one_way(outcome):
    """The prediction takes them to be independent, so only the exact sample can find this."""
    x, weight = torch.zeros(1, 20, 16384), torch.zeros(48, 16384)
    x[..., ::128] = torch.randn(20, 1)
    x[..., 1::128] = 1.37 * x[..., ::128]
    weight[:, ::128], weight[:, 1::128] = 1.375, -1  # The two nearly cancel, in the same way 128 times.
    without, checked, warned = outcome(*of_linear(x, weight))
    assert (without > 0.15, checked < 1e-3, warned) == (True, True, 1)


@pytest.mark.parametrize("tanh_gelu", [False, True])
def test_a_whole_feed_forward_network_with_its_loras_falls_back(outcome, tanh_gelu):
    x, up, down = torch.randn(1, TOKENS, 40), torch.randn(WIDTH, 40), torch.randn(40, WIDTH)
    up[7], down[:, 7] = up[7] * 1e4, down[:, 7] / 1e4  # The outlier channel is between the two matrices.
    up, down, loras = up.bfloat16(), down.bfloat16(), [torch.randn(2, 40), torch.randn(WIDTH, 2)]
    up_bias, down_bias, norm, gate = torch.randn(WIDTH), torch.randn(40), torch.randn(2, 40), torch.tensor([0.3])
    hidden = F.linear(F.layer_norm(x, [40], *norm, 0.1), up.float() + 0.5 * loras[1] @ loras[0], up_bias)
    want = x + gate * F.linear(F.gelu(hidden, approximate="tanh" if tanh_gelu else "none"), down.float(), down_bias)
    matrices = [up.view(torch.uint8), down.view(torch.uint8)], [Q.BF16] * 2, loras, [0], [0.5]
    with torch.autocast("cpu"):
        without, checked, warned = outcome(
            lambda: int8.linear(x, *matrices, up_bias, down_bias, *norm, 0.1, gate, x, 1, tanh_gelu), want
        )
    assert (without > 0.3, checked < 1e-4, warned) == (True, True, 1)


def heads(count=2):
    return [torch.randn(1, TOKENS, count, 32) for _ in range(3)]


def test_an_attention_sink_with_a_huge_key(outcome):
    """Its score is a small difference of large terms, and its value is nothing."""
    q, k, v = heads()
    q[..., 0], q[..., 1] = q[..., 0], q[..., 0] + 0.03
    k[:, 0, :, 0], k[:, 0, :, 1], v[:, 0] = -1000, 1000, 0
    without, checked, warned = outcome(*of_attention(q, k, v))
    assert (without > 0.3, checked < 1e-3, warned) == (True, True, 1)


def test_a_huge_key_that_matters_to_one_query_in_one_head(outcome):
    q, k, v = heads(4)
    q[..., 2, :2] = torch.tensor([1.0, -1.0])
    q[0, 201, 2, :2], k[0, 40, 2, :2] = torch.tensor([3.0, 3.03]), torch.tensor([-1000.0, 1000.0])
    without, checked, warned = outcome(*of_attention(q, k, v))
    assert (without > 0.15, checked < 0.05, warned) == (True, True, 0)


def test_a_huge_value_that_nothing_attends_to(outcome):
    q, k, v = heads()
    q[..., 0], k[:, 77, :, 0], v[:, 77] = 12, -12, 1e5
    without, checked, warned = outcome(*of_attention(q, k, v))
    assert (without > 0.3, checked < 1e-2, warned) == (True, True, 1)


def test_rejected_heads_keep_their_groups_masks_and_scale(outcome):
    (q, _, _), (_, k, v) = heads(4), heads(2)
    q[..., 1] = q[..., 0] + 0.03
    k[:, 0, 1, 0], k[:, 0, 1, 1] = -1000, 1000
    bias, group_of = torch.randn(1, 3, TOKENS), torch.arange(TOKENS) % 3
    by_heads = (each.double().transpose(1, 2) for each in (q, k, v))
    want = F.scaled_dot_product_attention(*by_heads, bias.double()[:, None, group_of], scale=0.2, enable_gqa=True)
    without, checked, _ = outcome(lambda: int8.attention(q, k, v, bias, group_of, 0.2), want.transpose(1, 2))
    assert (without > 0.3, checked < 0.05) == (True, True)
