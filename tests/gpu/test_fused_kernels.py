"""The kernels of a fused layer, against torch in float64, on sizes that no tile divides."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Q
from torch.nn.attention import bias
from torch.utils._python_dispatch import TorchDispatchMode

from mllama_gguf.quant.gpu import prefill, trial
from support import relative_error
from support.blocks import random_matrix

pytestmark = pytest.mark.filterwarnings("error:mllama_gguf's Triton")  # A fallback would hide a wrong kernel.
ops = torch.ops.mllama_gguf
each_case = pytest.mark.parametrize(
    ("dtype", "tokens"), [(torch.float32, 2), (torch.float16, 3), (torch.bfloat16, 1), (torch.bfloat16, 9)], ids=str
)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def assert_near(got, want, dtype):
    assert relative_error(got.cpu(), want) < max(torch.finfo(dtype).eps, 2e-6)


def on(device, *values):
    return [value.to(device) if isinstance(value, torch.Tensor) else value for value in values]


@each_case
def test_a_projection_with_its_residual_and_gate(device, dtype, tokens):
    (packed, weights), x = random_matrix(Q.Q5_0, 19, 96), torch.randn(tokens, 1, 96).to(dtype)
    residual, gate = torch.randn(tokens, 1, 19).to(dtype), torch.tensor([-0.75], dtype=dtype)
    lengths, product = torch.arange(1, tokens + 1)[:, None] % 2, x.double() @ weights.double().T

    alone = ops.triton_project(*on(device, x, packed, Q.Q5_0, None, None, None))
    assert alone.dtype == torch.float32
    assert_near(alone, product, dtype)
    assert_near(ops.triton_project(*on(device, x, packed, Q.Q5_0, residual, None, None)), residual + product, dtype)

    x[1::2] = torch.nan  # A token that sees no image passes unchanged.
    got = ops.triton_project(*on(device, x, packed, Q.Q5_0, residual, gate, lengths)).cpu()
    assert_near(got[::2], (residual - 0.75 * product)[::2], dtype)
    assert torch.equal(got[1::2], residual[1::2])


@each_case
def test_swiglu(device, dtype, tokens):
    (gate, gate_weights), (up, up_weights) = (random_matrix(Q.Q8_0, 11, 288, seed) for seed in (0, 1))
    x = (torch.randn(tokens, 1, 288) / 4).to(dtype)
    want = F.silu(x.double() @ gate_weights.double().T) * (x.double() @ up_weights.double().T)
    assert_near(ops.triton_swiglu(*on(device, x, gate, up, Q.Q8_0)), want, dtype)


def test_swiglu_passes_the_range_of_float16(device):
    (packed, weights), x = random_matrix(Q.Q4_K, 8, 256), 30 * torch.randn(2, 1, 256).half()
    product = x.double() @ weights.double().T
    want = F.silu(product) * product
    assert want.max() > 1e5
    assert_near(ops.triton_swiglu(*on(device, x, packed, packed, Q.Q4_K)), want, torch.float16)


@each_case
@pytest.mark.parametrize("v_type", [Q.Q4_K, Q.Q6_K], ids=lambda qtype: qtype.name)
def test_qkv_rotates_and_writes_only_its_slots(device, dtype, tokens, v_type):
    made = [random_matrix(*case) for case in [(Q.Q4_K, 20, 256, 0), (Q.Q4_K, 10, 256, 1), (v_type, 10, 256, 2)]]
    x, angles = torch.randn(tokens, 1, 256).to(dtype), 7 * torch.rand(tokens, 1, 5)
    cos, sin = angles.cos(), angles.sin()
    rotation = torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)], 2)
    slots, positions = torch.randperm(31)[: 3 * tokens].view(tokens, 3), torch.randint(3, (tokens, 1))
    before = torch.randn(2, 1, 1, 31, 10).to(dtype)
    keys, values = (pool.to(device, copy=True) for pool in before)

    matrices = [packed.to(device) for packed, _ in made]
    got = ops.triton_qkv(x.to(device), matrices, Q.Q4_K, v_type, *on(device, rotation, positions, slots), keys, values)

    q, k, v = ((x.double() @ weights.double().T).view(tokens, 1, -1, 5, 2) for _, weights in made)
    turn = torch.complex(cos, sin)[:, :, None]
    q, k = (torch.view_as_real(torch.view_as_complex(each) * turn) for each in (q, k))
    assert_near(got, q.flatten(3), dtype)
    written = torch.zeros(31, dtype=torch.bool).index_fill(0, own := slots.gather(1, positions)[:, 0], True)
    for pool, old, want in zip((keys.cpu(), values.cpu()), before, (k, v), strict=True):
        assert_near(pool[0, 0, own], want.view(tokens, 10), dtype)
        assert torch.equal(pool[:, :, ~written], old[:, :, ~written])


@each_dtype
def test_rms_norm(device, dtype):
    x, weight = 1e6 * torch.randn(3, 1, 77), torch.randn(77).to(dtype)
    got = ops.triton_rms_norm(*on(device, x, weight), 1e11)
    assert got.dtype == dtype
    assert_near(got, F.rms_norm(x.double(), [77], weight.double(), 1e11), dtype)


@each_dtype
@pytest.mark.parametrize("normed", [False, True])
def test_attention_reads_only_each_rows_keys(device, dtype, normed, monkeypatch):
    monkeypatch.setattr("mllama_gguf.quant.gpu.decoder_operators.SPLITS", 4)
    lengths, norm = [1, 0, 65, 301], torch.rand(20).to(dtype) if normed else None
    q, (keys, values) = torch.randn(4, 1, 6, 20).to(dtype), torch.randn(2, 1, 2, 400, 20).to(dtype)
    slots = torch.stack([torch.randperm(399)[:303] + 1 for _ in lengths])
    for row, length in zip(slots, lengths, strict=True):
        row[length:] = 0
    keys[:, :, 0] = values[:, :, 0] = torch.nan

    got = ops.triton_attention(*on(device, q, keys, values, torch.tensor(lengths)[:, None], slots, norm), 0.5).cpu()
    q = q.double() if norm is None else F.rms_norm(q.double(), [20], norm.double(), 0.5)
    assert not got[1].any()
    for row in 0, 2, 3:
        seen = (pool[0, :, slots[row, : lengths[row]]].double() for pool in (keys, values))
        assert_near(got[row], F.scaled_dot_product_attention(q[row].view(2, 3, 20), *seen).view(1, 6, 20), dtype)


def test_a_whole_images_keys_are_split_and_a_nan_among_them_shows(device, monkeypatch):
    from mllama_gguf.quant.gpu import runtime

    launches, real = [], runtime.Launch.__call__
    monkeypatch.setattr(runtime.Launch, "__call__", lambda *args: launches.append(args) or real(*args))
    monkeypatch.setattr(trial, "passes", lambda *_: True)
    q, (keys, values) = torch.randn(1, 1, 2, 16), torch.randn(2, 1, 2, 6404, 16)
    keys[0, 1, 5000] = torch.nan
    got = ops.triton_attention(*on(device, q, keys, values, torch.tensor([[6404]]), torch.arange(6404)[None]), None, 0)
    want = F.scaled_dot_product_attention(q[:, :, 0].double(), keys[:, 0].double(), values[:, 0].double())
    assert_near(got[:, :, 0], want, torch.float32)
    assert got[:, :, 1].isnan().all()
    assert launches[-1][2][0, 0].isfinite().sum() >= 128 / 8  # The 11B has 8 key heads.


@pytest.mark.parametrize(("queries", "causal"), [(13, True), (5, True), (5, False)])
def test_prefill_attention(device, queries, causal):
    q, (keys, values), slots = torch.randn(1, queries, 6, 16), torch.randn(2, 1, 2, 30, 16), torch.randperm(30)[:13]
    mask = torch.arange(13) <= torch.arange(13 - queries, 13)[:, None] if causal else None
    seen = (pool[:, :, slots].double() for pool in (keys, values))
    want = F.scaled_dot_product_attention(q.double().transpose(1, 2), *seen, mask, enable_gqa=True).transpose(1, 2)
    assert_near(ops.prefill_attention(*on(device, q, keys, values, slots[None]), causal), want, torch.float32)


class Watching(TorchDispatchMode):
    """Records each attention kernel's call, and the attention flags that another thread sees meanwhile."""

    def __init__(self):
        super().__init__()
        self.calls, self.flags = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with ThreadPoolExecutor(1) as other:
            self.flags.add(other.submit(attention_flags).result())
        if "attention" in str(function):
            self.calls.append((function, [(a.shape, a.stride()) if torch.is_tensor(a) else a for a in args]))
        return function(*args, **kwargs or {})


def attention_flags():
    names = "flash", "mem_efficient", "math", "cudnn"
    return tuple(getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in names)


def test_prefill_attention_changes_no_flag_for_other_threads(device):
    before, (q, k, v) = attention_flags(), torch.randn(3, 2, 3, 5, 16, device=device)
    with Watching() as watching:
        prefill._attention(q, k, v, True)
    assert watching.flags == {before}


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_prefill_attention_calls_a_kernel_as_torchs_own_causal_mask_does(monkeypatch, kernel):
    for module in torch.backends.cuda, bias:
        monkeypatch.setattr(module, "can_use_flash_attention", lambda _: kernel == "flash")
        monkeypatch.setattr(module, "can_use_efficient_attention", lambda _: True)
    q, mask = torch.empty(2, 3, 5, 16, device="meta"), bias.causal_lower_right(5, 13)
    k = torch.empty(2, 1, 13, 16, device="meta").expand(-1, 3, -1, -1)
    with Watching() as torchs:
        F.scaled_dot_product_attention(q, k, k, mask)
    with Watching() as ours:
        assert prefill._attention(q, k, k, True).shape == q.shape
    assert ours.calls == torchs.calls
    assert kernel in str(ours.calls[0][0])


def test_bad_arguments_never_reach_a_kernel(device):
    packed, x = random_matrix(Q.Q4_K, 8, 256)[0].to(device), torch.randn(2, 1, 256, device=device)
    pool, q, rotation = x.new_zeros(1, 2, 5, 4), x.new_zeros(2, 1, 2, 4), x.new_zeros(2, 1, 2, 2, 2)
    places, slots = x.new_zeros(2, 1, dtype=torch.long), x.new_zeros(2, 3, dtype=torch.long)
    for operator, *arguments in [
        (ops.triton_project, x, packed, Q.Q4_K, x, None, None),
        (ops.triton_project, x, packed, Q.Q4_K, None, x.new_ones(1), None),
        (ops.triton_swiglu, x, packed, packed[1:], Q.Q4_K),
        (ops.triton_qkv, x, [packed, packed, packed[2:]], Q.Q4_K, Q.Q4_K, rotation, places, slots, pool, pool + 1),
        (ops.triton_qkv, x, [packed] * 3, Q.Q4_K, Q.Q4_K, rotation[1:], places, slots, pool, pool + 1),
        (ops.triton_rms_norm, x, x.new_ones(255), 0.1),
        (ops.triton_attention, q, pool, pool, places, slots[1:], None, 0),
        (ops.triton_attention, q, pool, pool, places.int(), slots, None, 0),
        (ops.triton_attention, q, pool[:, :, ::2], pool[:, :, ::2], places, slots, None, 0),
    ]:
        with pytest.raises(ValueError, match="on one device"):
            operator(*arguments)
