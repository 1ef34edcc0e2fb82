from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.mllama.attention import Attention
from mllama_gguf.quant import library
from mllama_gguf.quant.attention import attention, slot_attention
from support import relative_error, threads
from support.system import WINE


def inputs(queries, keys, heads, key_heads, size, dtype=torch.float32):
    """Strided, as slices of a cache and of a projection are."""
    q = torch.randn(2, queries + 1, heads, size)[:, 1:]
    k = torch.randn(2, key_heads, keys + 3, size).to(dtype)[:, :, :keys]
    return q, k, torch.randn(2, keys, key_heads, size).to(dtype).transpose(1, 2)


def reference(q, k, v, visible=None, bias=None):
    mask = torch.zeros(len(q), q.shape[1], k.shape[2]).double() + (0 if bias is None else bias[:, None])
    mask = mask if visible is None else mask.masked_fill(~visible, -torch.inf)
    q, k, v = q.transpose(1, 2).double(), k.double(), v.double()
    return F.scaled_dot_product_attention(q, k, v, mask[:, None], enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "torch's for many"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1, 1), (1, 203, 8, 2, 128), (3, 97, 2, 2, 10), (131, 215, 3, 1, 80)], ids=str
)
def test_equals_torch_with_each_mask(each_build, monkeypatch, ours, dtype, shape):
    monkeypatch.setattr(library, "multiplies_floats_best", lambda: ours)
    (queries, keys, *_), qkv = shape, inputs(*shape, dtype)
    causal = torch.ones(2, queries, keys, dtype=torch.bool).tril(keys - queries)
    causal[1] &= torch.rand(queries, keys) < 0.7
    causal[:, :, 0] = True
    bias = torch.randn(2, keys)
    bias[0, keys // 3 + 1 :], bias[1, 1 : keys - 5] = -torch.inf, -torch.inf
    for masks in (None, None), (causal, None), (None, bias), (causal, bias):
        assert relative_error(attention(*qkv, *masks), reference(*qkv, *masks)) < 1e-6


@pytest.mark.parametrize("queries", [1, 40])
def test_slots_give_the_bits_of_keys_in_order(each_build, queries):
    q, k, v = inputs(queries, 150, 4, 2, 16)
    slots, visible = torch.randint(0, 150, (2, 110)), torch.rand(2, queries, 110) < 0.7
    gathered = (pool[0][:, slots].transpose(0, 1) for pool in (k, v))
    got = slot_attention(q, k[:1], v[:1], visible, slots)
    assert torch.equal(got, attention(q, *gathered, visible, None))
    assert torch.equal(slot_attention(q[1:, -1:], k[:1], v[:1], visible[1:, -1:], slots[1:]), got[1:, -1:])


def rows_that_share(batch, window, capacity):
    """Slots and masks: of drafted tokens, of requests that part ways, and of one with holes that sees no early key."""
    slots, lengths = torch.randperm(capacity)[:window].repeat(batch, 1), window - torch.arange(batch).flip(0)
    slots[1, 100:], slots[3, 7] = torch.randint(capacity, (window - 100,)), capacity - 1
    lengths[2] = 30
    visible = torch.arange(window) < lengths[:, None]
    slots[~visible] = 0
    visible[4] &= (torch.rand(window) < 0.6) & (torch.arange(window) > 110)
    return slots, visible[:, None]


@pytest.mark.parametrize(
    ("dtype", "batch", "heads", "key_heads", "size"),
    [(torch.float16, 6, 8, 2, 64), (torch.float32, 35, 2, 2, 10), (torch.bfloat16, 7, 3, 1, 37)],
    ids=str,
)
def test_decoding_rows_get_the_bits_of_a_prefill_whatever_they_share(each_build, dtype, batch, heads, key_heads, size):
    q, (k, v) = torch.randn(batch, 1, heads, size), torch.randn(2, 1, key_heads, 220, size).to(dtype)
    slots, visible = rows_that_share(batch, 197, 220)
    with threads(1):
        got = slot_attention(q, k, v, visible, slots)
    gathered = [pool[0][:, slots].transpose(0, 1) for pool in (k, v)]
    assert relative_error(got, reference(q, *gathered, visible)) < 1e-6
    with threads(3):
        assert torch.equal(slot_attention(q, k, v, visible, slots), got)
    prefill = slot_attention(q[:6].expand(-1, 9, -1, -1), k, v, visible[:6].expand(-1, 9, -1), slots[:6])
    assert torch.equal(prefill[:, -1:], got[:6])
    assert torch.equal(slot_attention(q[2:3], k, v, visible[2:3, :, :30], slots[2:3, :30]), got[2:3])


def test_a_nan_stays_in_the_row_that_sees_it(each_build):
    q, (k, v) = torch.randn(3, 1, 1, 8), torch.randn(2, 1, 1, 21, 8)
    visible = torch.arange(20) < torch.tensor([18, 19, 20])[:, None, None]
    slots = torch.arange(1, 21) * visible[:, 0]
    want = slot_attention(q, k, v, visible, slots)
    k[:, :, 20], v[:, :, 20] = torch.nan, torch.nan
    got = slot_attention(q, k, v, visible, slots)
    assert torch.equal(got[:2], want[:2])
    assert got[2].isnan().all()


def test_bad_slots_never_reach_native_code():
    (q, k, v), visible, slots = inputs(3, 5, 4, 2, 8), torch.ones(2, 3, 4, dtype=torch.bool), torch.ones(2, 4).long()
    assert set(torch.library.opcheck(slot_attention, (q, k[:1], v[:1], visible, slots)).values()) == {"SUCCESS"}
    for bad in slots * 5, -slots, slots.int(), slots[:1], slots[:, :3]:
        with pytest.raises(ValueError, match="slots"):
            slot_attention(q, k[:1], v[:1], visible, bad)
    with pytest.raises(ValueError, match="takes a pool"):
        slot_attention(q, k, v, visible, slots)


@pytest.mark.parametrize("queries", [2, 30])
def test_scores_far_apart(each_build, queries):
    q, k, v = inputs(queries, 300, 2, 1, 16)
    q, k = q.round() * 16, k.round() * torch.linspace(1, 8, 300).round()[:, None]
    assert relative_error(attention(q, k, v, None, None), reference(q, k, v)) < 1e-4


def test_a_query_that_sees_nothing_gets_zeros_and_nan_shows(each_build):
    q, k, v = inputs(4, 9, 1, 1, 8)
    visible = torch.ones(2, 4, 9, dtype=torch.bool)
    visible[0, 1], q[0, 2, 0, 3], k[1, 0, 4, 0] = False, torch.nan, torch.nan
    out = attention(q, k, v, visible, None)
    assert (out[0, 1] == 0).all()
    assert out.isnan().flatten(2).all(2).tolist() == [[False, False, True, False], [True] * 4]
    assert (attention(q, k[:, :, :0], v[:, :, :0], None, None) == 0).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_keys_that_the_bias_hides_at_the_end_are_never_read(each_build, monkeypatch, queries):
    q, k, v = inputs(queries, 300, 1, 1, 8)
    want, bias = reference(q, k[:, :, :101], v[:, :, :101]), torch.zeros(2, 300)
    k[:, :, 101:], v[:, :, 101:], bias[:, 101:] = torch.nan, torch.nan, -torch.inf
    for ours in True, False:
        monkeypatch.setattr(library, "multiplies_floats_best", lambda ours=ours: ours)
        assert relative_error(attention(q, k, v, None, bias), want) < 1e-6


def test_threads_and_a_strided_last_axis_change_nothing(each_build):
    q, k, v = inputs(50, 20, 6, 3, 16)
    with threads(1):
        want = attention(q, k, v, None, None)
    with threads(5):
        assert torch.equal(attention(*(x.mT.contiguous().mT for x in (q, k, v)), None, None), want)


def test_concurrent_callers_change_nothing():
    calls = [(*inputs(20, 300, 4, 2, 32), None, None) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(attention, *call) for call in calls]
    assert all(torch.equal(result.result(), attention(*call)) for result, call in zip(results, calls, strict=True))


@pytest.mark.skipif(WINE, reason="any error in a backward pass crashes torch under Wine 8")
def test_asking_for_a_gradient_is_an_error():
    q, k, v = inputs(3, 5, 4, 2, 8)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        attention(q.requires_grad_(), k, v, None, None).sum().backward()


def test_the_module_leaves_other_types_to_torch():
    module, (q, k, v) = Attention(), inputs(3, 5, 4, 2, 8, torch.float64)
    module.native = True
    assert relative_error(module(q.double(), KeyValues(k, v)), reference(q, k, v).flatten(2)) < 1e-12


def test_opcheck():
    arguments = *inputs(3, 5, 4, 2, 8, torch.float16), torch.rand(2, 3, 5) < 0.8, None
    assert set(torch.library.opcheck(attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("place", "bad"),
    [
        (0, torch.zeros(2, 3, 3, 8)),
        (0, torch.zeros(2, 3, 4, 9)),
        (0, torch.zeros(2, 3, 32)),
        (0, torch.zeros(2, 3, 4, 8).long()),
        (1, torch.zeros(1, 2, 5, 8)),
        (2, torch.zeros(2, 2, 4, 8)),
        (2, torch.zeros(2, 2, 5, 8).half()),
        (2, torch.zeros(2, 2, 5, 8, device="meta")),
        (3, torch.zeros(2, 3, 5)),
        (3, torch.zeros(2, 1, 5).bool()),
        (4, torch.zeros(2, 4)),
    ],
)
def test_bad_arguments_never_reach_native_code(place, bad):
    arguments = [*inputs(3, 5, 4, 2, 8), None, None]
    arguments[place] = bad
    with pytest.raises(ValueError, match="Attention takes"):
        attention(*arguments)
