"""The int8 matmul: its kernels against torch, and the trial that decides whether they answer."""

import warnings

import pytest
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import QuantLinear, gpu
from mllama_gguf.quant import int8 as on_cpu
from mllama_gguf.quant.gpu import support, trial
from mllama_gguf.quant.layers import use_precision
from mllama_gguf.quant.quantizing import quantize
from support import relative_error
from support.blocks import random_matrix

pytestmark = pytest.mark.filterwarnings("error:mllama_gguf")
TOKENS = 384  # The fewest for which a layer asks for int8.


@pytest.fixture
def launches(device):
    return pytest.importorskip("mllama_gguf.quant.gpu.int8_launches")


def product_of(integers, terms, tokens, rows):
    """As `rounding.round_both` defines it, with the sums in int64."""
    first = -(-tokens // 256) * 256
    (a, b), (of_tokens, of_rows) = (
        (each[:tokens], each[first : first + rows]) for each in (integers.cpu(), terms.cpu().T)
    )
    return a.long() @ b.long().T, of_tokens, of_rows


def through_integers(launches, x, packed, qtype):
    sums, of_tokens, of_rows = product_of(
        *launches.Rounding(launches.Matmul.of(x, packed, qtype.value))(x, packed), len(x), len(packed)
    )
    return sums.double() * of_tokens[:, :1] * of_rows[:, 0] + of_tokens[:, 1:] * of_rows[:, 1]


def token_errors(got, want):
    return (got.cpu() - want).norm(dim=1) / want.norm(dim=1)


@pytest.mark.parametrize(("tokens", "rows", "depth"), [(1, 1, 256), (131, 259, 768), (1157, 48, 256)])
@pytest.mark.parametrize(("capability", "tile"), [((7, 5), 0), ((8, 6), 0), ((8, 6), 1), ((9, 0), 0)], ids=str)
def test_the_sums_are_exact(launches, device, monkeypatch, capability, tile, tokens, rows, depth):
    if device.type == "cuda" and capability > support.capability(device):
        pytest.skip("the tile is too large for this GPU")
    monkeypatch.setattr(support, "capability", lambda _: capability)
    total = -(-tokens // 256) * 256 + -(-rows // 256) * 256
    integers = torch.randint(-127, 128, (total, depth), dtype=torch.int8)
    # With powers of two and whole numbers, float32 holds every step of the epilogue.
    terms = torch.stack([2.0 ** torch.randint(2, (total,)), torch.randint(-9, 10, (total,))])
    bias, out = torch.randint(-99, 100, (rows,)).float(), torch.full((tokens, rows), torch.nan, device=device)

    sizes = launches.Matmul((tokens, rows), tokens, depth, Q.Q4_K.value, out.dtype, device)
    gemm = launches.Gemm(sizes, True, launches.tiles_for(device)[tile])
    gemm(integers.to(device), terms.to(device), bias.to(device), out)
    sums, of_tokens, of_rows = product_of(integers, terms, tokens, rows)
    want = sums * of_tokens[:, :1].long() * of_rows[:, 0].long() + (of_tokens[:, 1:] * of_rows[:, 1] + bias).long()
    assert torch.equal(out.cpu().double(), want.double())


@pytest.mark.parametrize("qtype", sorted(gpu.TYPES), ids=lambda qtype: qtype.name)
def test_rounding_keeps_the_product(launches, device, qtype):
    length = {1: 1072, 32: 2336, 256: 1280}[GGML_QUANT_SIZES[qtype][0]]
    (packed, weights), x = random_matrix(qtype, 37, length), torch.randn(11, length).bfloat16()
    got = through_integers(launches, x.to(device), packed.to(device), qtype)
    assert token_errors(got, x.double() @ weights.double().T).max() < 0.025


def outlying(kind):
    """Tokens and weights as trained models have them."""
    x, weights = torch.randn(TOKENS, 512), torch.randn(128, 512) / 20
    if kind == "loud channels":
        x[:, ::97] *= 300
        weights[:, ::97] /= 300
    elif kind == "quiet channels":
        x[:, ::7] /= 30
        weights[:, ::7] *= 30
    elif kind == "offset":
        x += 10 * torch.randn(512)
    elif kind == "loud and quiet tokens":
        x = (x + torch.randn(512)) * torch.logspace(-4, 4, TOKENS)[torch.randperm(TOKENS), None]
    elif kind == "padding":
        x[5:] = x[4]
    return x, weights


@pytest.mark.parametrize(
    "kind", ["none", "loud channels", "quiet channels", "offset", "loud and quiet tokens", "padding"]
)
def test_outliers_cost_little_more_than_on_a_cpu(launches, few_programs, device, kind):
    x, weights = outlying(kind)
    packed, want = weights.half().view(torch.uint8), x.double() @ weights.half().double().T
    errors = token_errors(through_integers(launches, x.to(device), packed.to(device), Q.F16), want)
    assert errors.max() < on_cpu.LINEAR_TOLERANCE
    if on_cpu.is_available() and kind != "padding":  # Where both sides' errors vanish.
        theirs = token_errors(on_cpu.layer_linear(x, packed, Q.F16, None, 1), want)
        assert errors.mean() < 1.5 * theirs.mean() + 2**-9  # The factors are as coarse as bfloat16.


def test_a_nan_stays_in_its_token(launches, device):
    (packed, weights), x = random_matrix(Q.Q4_K, 20, 256), torch.randn(8, 256)
    x[2, 5], x[4, 9] = torch.nan, torch.inf
    got = through_integers(launches, x.to(device), packed.to(device), Q.Q4_K)
    assert not got[[2, 4]].isfinite().any()
    assert token_errors(got, x.double() @ weights.double().T)[[0, 1, 3, 5, 6, 7]].max() < 0.03


def layer_on(device, precision="auto", qtype=Q.Q4_K):
    packed = quantize(torch.randn(128, 256) / 16, qtype)
    layer = QuantLinear(packed.to(device), qtype, torch.randn(128, device=device))
    layer.native = False
    use_precision(layer, precision)
    return layer


def error_of(layer, x):
    """int8 leaves about 0.01, and an expansion in float32 a thousandth of that."""
    got, layer.int8_tokens, tokens = layer(x), 0, layer.int8_tokens
    want, layer.int8_tokens = layer(x), tokens
    return relative_error(got - layer.bias, want - layer.bias)


@pytest.mark.parametrize(
    ("precision", "qtype", "shape", "is_rounded"),
    [
        ("auto", Q.Q4_K, (1, TOKENS + 1), True),
        ("auto", Q.Q4_K, (2, TOKENS // 2), False),
        ("auto", Q.Q8_0, (TOKENS,), False),
        ("int8", Q.Q8_0, (TOKENS,), True),
        ("full", Q.Q4_K, (TOKENS,), False),
    ],
    ids=str,
)
def test_the_rule_is_the_cpus(int8, device, precision, qtype, shape, is_rounded):
    error = error_of(layer_on(device, precision, qtype), torch.randn(*shape, 256, device=device))
    assert 0.005 < error < 0.02 if is_rounded else error == 0


def test_what_needs_a_gradient_stays_out_of_int8(int8, device):
    layer, x = layer_on(device), torch.randn(TOKENS, 256, device=device, requires_grad=True)
    got, layer.int8_tokens = layer(x).detach(), 0
    torch.testing.assert_close(got, layer(x.detach()))


def test_many_tokens_are_rounded_in_parts(int8, launches, device, monkeypatch):
    layer, parts, real = layer_on(device), [], launches.Rounding.__call__
    monkeypatch.setattr(launches, "_WORKING_BYTES", 256 * 256)
    monkeypatch.setattr(launches.Rounding, "__call__", lambda *args: parts.append(len(args[1])) or real(*args))
    assert 0.005 < error_of(layer, torch.randn(1, 555, 256, device=device)) < 0.02
    assert parts[-3:] == [256, 256, 43]


@pytest.mark.parametrize("fault", ["wrong", "broken", "slow"])
def test_a_failed_trial_falls_back_with_one_warning(int8, device, monkeypatch, fault):
    def call(*args, real=int8.Unchecked.__call__):
        if fault == "broken":
            raise RuntimeError("ptxas failed.")
        out = real(*args)
        out[-1] *= 1.1 if fault == "wrong" else 1
        return out

    monkeypatch.setattr(int8.Unchecked, "__call__", call)
    int8.speeds["int8"] = 3 if fault == "slow" else 1
    layers, x = [layer_on(device) for _ in range(2)], torch.randn(TOKENS, 256, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [error_of(layer, x) for layer in layers * 2] == [0] * 4
    (message,) = (str(each.message) for each in caught if "mllama_gguf" in str(each.message))
    assert {"wrong": "too inexact", "broken": "ptxas failed", "slow": "no faster"}[fault] in message


@pytest.mark.parametrize("usual_calls", [0, 3])
def test_each_matrix_is_checked_on_its_own_tokens_and_again_later(int8, device, usual_calls):
    good, bad = (layer_on(device, "int8", Q.F16) for _ in range(2))
    bad.weight.view(torch.float16)[:, 128:] = -bad.weight.view(torch.float16)[:, :128]
    usual = torch.randn(64, 256, device=device)
    x = torch.cat([usual[:, :128], usual[:, :128] + usual[:, 128:] / 100], dim=1)  # So the products all but cancel.
    assert error_of(good, x) > 0
    assert torch.equal(bad(torch.zeros_like(x))[0], bad.bias)  # Which settles nothing.
    assert all(error_of(bad, usual) > 0 for _ in range(usual_calls))
    with pytest.warns(UserWarning, match="too inexact"):
        assert error_of(bad, x) == 0
    assert (error_of(bad, usual), error_of(good, x) > 0) == (0, True)


@pytest.mark.parametrize("is_faster", [True, False])
def test_a_later_process_on_the_same_gpu_times_nothing(int8, device, monkeypatch, tmp_path, is_faster):
    layer, x = layer_on(device), torch.randn(TOKENS, 256, device=device)
    int8.speeds["int8"] = 1 if is_faster else 3
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        first = layer(x)

    def anew():
        from mllama_gguf.quant.gpu import linear_operators

        for state in trial.verdicts, int8.fastest, trial.int8_answers(layer.weight), linear_operators.plans:
            state.clear()
        int8.speeds["int8"] = 3 if is_faster else 1
        return layer(x)

    assert torch.equal(anew(), first)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mllama_gguf timed")
        with monkeypatch.context() as patch:
            patch.setattr(support, "gpu_name", lambda _: "another")
            assert not torch.equal(anew(), first)
        for record in tmp_path.glob("*/int8.txt"):
            record.write_bytes(b"\0\xff")
        assert not torch.equal(anew(), first)


def test_another_number_of_tokens_costs_no_check(int8, device, monkeypatch):
    layer, checks, real = layer_on(device, "int8", Q.F16), [], int8._count_tokens
    monkeypatch.setattr(int8, "_count_tokens", lambda *given: checks.append(len(given[1])) or real(*given))
    assert all(0.005 < error_of(layer, torch.randn(tokens, 256, device=device)) < 0.02 for tokens in range(65, 70))
    assert checks == [65, 68]
    assert layer.half()(torch.empty(0, 70, 256, device=device).half()).shape == (0, 70, 128)
