import pytest
import torch
import torch.nn.functional as F

from mllama_gguf.quant import int8, sdpa
from support import Operators, relative_error

pytestmark = pytest.mark.skipif(not int8.is_available(), reason="needs AVX2 or NEON dot products")
QUERIES, KEYS = 530, 520


def tensors(key_heads=4, queries=QUERIES, dtype=torch.float32):
    shapes = (4, queries), (key_heads, KEYS), (key_heads, KEYS)
    return [torch.randn(2, heads, tokens, 24).to(dtype) for heads, tokens in shapes]


def padding():
    return (torch.arange(KEYS) < torch.tensor([[100], [KEYS]]))[:, None, None]


def lowest(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)


def two_runs():
    return (torch.arange(QUERIES)[:, None] < 257) == (torch.arange(KEYS) < 70)


def attend(*args, with_int8=True, **kwargs):
    with sdpa.NativeAttention(with_int8):
        return F.scaled_dot_product_attention(*args, **kwargs)


@pytest.mark.parametrize(
    ("mask", "is_rounded"),
    [
        (lambda: None, True),
        (padding, True),
        (lambda: padding().expand(-1, -1, QUERIES, -1), True),
        (lambda: lowest(padding()).repeat(1, 1, QUERIES, 1), True),
        (lambda: torch.randn(1, KEYS), True),
        (two_runs, True),
        (lambda: two_runs() & padding(), True),
        (lambda: two_runs() & (torch.arange(KEYS) < 70), True),  # The second run sees nothing.
        (lambda: lowest(two_runs() & (torch.arange(KEYS) < 70)), False),
        (lambda: torch.rand(QUERIES, KEYS) > 0.5, False),
        (lambda: torch.randn(1, 4, QUERIES, KEYS), False),
    ],
)
def test_every_mask_gives_torchs_result(mask, is_rounded):
    qkv, mask = tensors(), mask()
    want = F.scaled_dot_product_attention(*qkv, mask)
    assert is_rounded == (relative_error(attend(*qkv, attn_mask=mask), want) > 1e-5)
    assert relative_error(attend(*qkv, mask), want) < 0.016
    assert relative_error(attend(*qkv, mask, with_int8=False), want) < 1e-5


@pytest.mark.parametrize("queries", [0, 1, 40, QUERIES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_grouped_heads_and_a_scale(queries, dtype):
    qkv, options = tensors(2, queries, dtype), {"scale": 0.1, "enable_gqa": True}
    got, want = attend(*qkv, **options), F.scaled_dot_product_attention(*(x.float() for x in qkv), **options)
    assert (got.dtype, got.shape) == (dtype, want.shape)
    assert not queries or relative_error(got, want) < (0.016 if queries == QUERIES else 10 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("queries", "keys"), [(100, 100), (100, 70), (70, 100), (1100, 1100), (3, 3)])
def test_causal_attention_stays_in_floats(queries, keys):
    q, k, v = torch.randn(2, 4, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)
    want = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    for mask in {"is_causal": True}, {"attn_mask": torch.ones(queries, keys, dtype=torch.bool).tril()}:
        assert relative_error(attend(q, k, v, enable_gqa=True, **mask), want) < 1e-5


def test_what_the_kernels_cannot_do_is_left_to_torch():
    q, k, v = tensors()
    with Operators() as called:
        attend(q, k, v, dropout_p=0.5)
        attend(q, k, v[..., :8])
        attend(q, k[:1], v[:1])
        attend(q[0], k[0], v[0])
        attend(q.double(), k.double(), v.double())
        attend(q, k, v.clone().requires_grad_()).sum().backward()
        with pytest.raises(RuntimeError):
            attend(q, k[:, :2], v[:, :2])
    assert not called


def test_one_graph_serves_few_tokens_and_many():
    graphs = []
    compiled = torch.compile(
        attend, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for queries in 9, QUERIES:
        qkv = tensors(queries=queries)
        assert torch.equal(compiled(*qkv, padding()), attend(*qkv, padding()))
    assert len(graphs) == 1


def test_unflatten_compiles_within_the_mode():
    def split(x):
        with sdpa.NativeAttention(with_int8=False):
            return x.unflatten(-1, (2, -1)).unflatten(dim=0, sizes=(1, 3))

    x = torch.randn(3, 8)
    assert torch.equal(torch.compile(split, backend="eager", fullgraph=True)(x), x.view(1, 3, 2, 4))


def test_opcheck():
    assert set(torch.library.opcheck(sdpa.attend, (*tensors(), padding(), False, None, True)).values()) == {"SUCCESS"}
