"""Every Triton kernel against `gguf`'s values."""

import ctypes
import importlib.util
import mmap
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import QuantEmbedding, QuantLinear, gpu
from mllama_gguf.quant.gpu import support, trial
from mllama_gguf.quant.layers import warn_of_slow_layers
from mllama_gguf.quant.quantizing import WRITABLE
from support import relative_error
from support.blocks import BEYOND_GGUF, expanded, random_bytes, random_matrix

pytestmark = pytest.mark.filterwarnings("error:mllama_gguf's Triton")  # A fallback would hide a wrong kernel.
each_type = pytest.mark.parametrize("qtype", sorted(gpu.TYPES), ids=lambda qtype: qtype.name)
ops = torch.ops.mllama_gguf
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}


def linear(x, packed, qtype, bias=None):
    return ops.triton_linear(x, packed, qtype, bias, 0)


def shapes(qtype):
    """One block, and sizes that no tile divides."""
    block = GGML_QUANT_SIZES[qtype][0]
    return [(1, block), (19, {1: 1072, 32: 1120, 256: 1280}[block])]


@each_type
def test_expansion_equals_gguf_for_any_bytes(device, qtype, monkeypatch):
    monkeypatch.setattr(trial, "passes", lambda *_: True)  # The NaNs would leave it to the plain operators.
    for rows, length in shapes(qtype):
        data = random_bytes(qtype, rows, length)
        got, want = ops.triton_expand(torch.from_numpy(data).to(device), qtype, torch.float32), expanded(data, qtype)
        # Under an infinite scale, a weight may be NaN where `gguf` has an infinity.
        torch.testing.assert_close(got.cpu(), want.where(want.isfinite(), got.cpu() * torch.inf), **EXACTLY)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_expansion_to_16_bits(device, dtype):
    packed, weights = random_matrix(Q.Q6_K, 5, 512)
    got = ops.triton_expand(packed.to(device), Q.Q6_K, dtype)
    assert got.dtype == dtype
    torch.testing.assert_close(got.cpu().float(), weights, rtol=torch.finfo(dtype).eps, atol=1e-7)


@each_type
@pytest.mark.parametrize(
    ("dtype", "tokens"), [(torch.float32, 2), (torch.float16, 1), (torch.float16, 3), (torch.bfloat16, 9)], ids=str
)
def test_product(device, qtype, tokens, dtype):
    for rows, length in shapes(qtype):
        (packed, weights), x = random_matrix(qtype, rows, length), torch.randn(tokens, 1, length).to(dtype)
        got = linear(x.to(device), packed.to(device), qtype).cpu()
        want, size = x.double() @ weights.double().T, x.double().abs() @ weights.double().abs().T
        assert (got.shape, got.dtype) == (want.shape, dtype)
        # Rounding the weights costs half a step of each term, and rounding the sum at most a step.
        assert ((got - want).abs() <= max(1.5 * torch.finfo(dtype).eps, 1e-6) * size).all()
        assert rows == 1 or relative_error(got, want) < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("qtype", [Q.Q4_K, Q.F16], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("tokens", [0, 1, 3, 40])
def test_the_choice_of_kernel_with_strided_tensors_and_slices(device, tokens, qtype, monkeypatch):
    monkeypatch.setattr("mllama_gguf.quant.gpu.expansion._SLICE", 8 * 256)
    (packed, weights), x, bias = random_matrix(qtype, 40, 256), torch.randn(256, tokens).T, torch.randn(40)
    got = gpu.linear(x.to(device), packed.to(device)[::2], qtype, bias.to(device)[::2])
    torch.testing.assert_close(got.cpu(), x @ weights[::2].T + bias[::2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("qtype", "expansions"), [(Q.BF16, 0), (Q.Q4_K, 3)], ids=str)
def test_many_tokens_cost_no_pass_but_the_expansion_and_the_matmul(device, qtype, expansions, monkeypatch):
    monkeypatch.setattr("mllama_gguf.quant.gpu.expansion._SLICE", 8 * 256)
    packed, weights = (each.to(device) for each in random_matrix(qtype, 24, 256))
    x, bias = torch.randn(70, 256, device=device).bfloat16(), torch.randn(24, device=device).bfloat16()
    assert relative_error(gpu.linear(x, packed, qtype, bias), x.float() @ weights.T + bias) < 1e-2
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        gpu.linear(x, packed, qtype, bias)
    names = [event.name for event in profile.events()]
    assert (names.count("aten::addmm"), names.count("aten::new_empty") > 1) == (max(expansions, 1), expansions > 0)
    assert not {"aten::cat", "aten::add", "aten::add_", "aten::clone"} & {*names}
    assert expansions or "aten::_to_copy" not in names


def test_autocast_decides_the_type(device):
    (packed, weights), x = random_matrix(Q.Q4_K, 8, 256), torch.randn(70, 256)
    with torch.autocast(device.type, torch.bfloat16):
        for tokens in 1, 70:
            got = gpu.linear(x[:tokens].to(device), packed.to(device), Q.Q4_K, torch.ones(8, device=device))
            assert got.dtype == torch.bfloat16
            assert relative_error(got.cpu(), x[:tokens].double() @ weights.double().T + 1) < 1e-2


def test_a_slice_that_starts_at_no_multiple_of_16_bytes(device):
    (packed, weights), x = random_matrix(Q.Q6_K, 6, 256), torch.randn(257)
    got = linear(x.to(device)[1:], packed.to(device)[1:], Q.Q6_K)
    assert relative_error(got.cpu(), x[1:] @ weights[1:].T) < 1e-6


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="it guards the CPU's pages")
@each_type
def test_no_load_reaches_the_page_after_a_matrix(device, qtype):
    packed, weights = random_matrix(qtype, 3, max(GGML_QUANT_SIZES[qtype][0], 96))
    memory, start = torch.frombuffer(mmap.mmap(-1, 8192), dtype=torch.uint8), (4096 - packed.numel()) // 16 * 16
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + 4096), 4096, 0)
    last = memory[start : start + packed.numel()].view_as(packed).copy_(packed)
    x = torch.randn(1, weights.shape[1])
    assert relative_error(linear(x, last, qtype), x @ weights.T) < 1e-5


def test_bad_arguments_never_reach_a_kernel(device):
    packed, x = random_matrix(Q.Q4_K, 4, 256)[0].to(device), torch.randn(1, 256, device=device)
    linear(x, packed, Q.Q4_K)
    with pytest.raises(RuntimeError, match="no gradient"):
        linear(x.clone().requires_grad_(), packed, Q.Q4_K)
    for arguments, message in [
        ((x[:, 1:], packed, Q.Q4_K), "Cannot multiply"),
        ((x.int(), packed, Q.Q4_K), "Cannot multiply"),
        ((x, packed[:, 1:], Q.Q4_K), "144-byte blocks"),
        ((x, packed.float(), Q.Q4_K), "uint8"),
        ((x, packed[0], Q.Q4_K), "No Triton kernel"),
        ((x, packed, Q.IQ2_S), "No Triton kernel"),
        ((x, packed, Q.Q4_K, x[0, :3]), "Cannot add"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear(*arguments)


def assert_falls_back(device, qtype, *messages):
    (packed, weights), x = random_matrix(qtype, 6, 256), torch.randn(1, 256)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [gpu.linear(x.to(device), packed.to(device), qtype).cpu() for _ in range(2)]
    assert all(relative_error(result, x @ weights.T) < 1e-6 for result in results)
    ours = [str(warning.message) for warning in caught if "mllama_gguf" in str(warning.message)]
    assert len(ours) == len(messages)
    assert all(message in text for message, text in zip(messages, ours, strict=True))


def test_every_type_that_is_written_has_kernels():
    assert {*WRITABLE, Q.IQ4_NL, Q.IQ4_XS} - gpu.TYPES == {Q.F32}  # Which is never packed.


def test_kernels_that_do_not_build_are_not_used(device, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("ptxas failed.")

    monkeypatch.setattr("mllama_gguf.quant.gpu.runtime.Launch.__call__", fail)
    assert_falls_back(device, Q.Q4_K, "product for Q4_K", "expand for Q4_K in torch.float32 fails")


def test_a_missing_compiler_is_found_before_any_kernel_and_its_packages_are_named(monkeypatch):
    def fail(_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(type(pytest.importorskip("triton").runtime.driver), "active", property(fail))
    monkeypatch.setattr(support, "_why_no_driver", support._why_no_driver.__wrapped__)
    with pytest.warns(UserWarning, match=r"Python.h.*gcc and python3.\d+-dev .Failed to find C compiler"):
        warn_of_slow_layers(QuantLinear(random_matrix(Q.Q4_K, 1, 256)[0], Q.Q4_K), torch.device("cuda"))


def test_other_types_use_plain_operators(device):
    assert_falls_back(device, Q.IQ3_S, "there are none for IQ3_S")


@pytest.mark.parametrize("qtype", BEYOND_GGUF, ids=lambda qtype: qtype.name)
def test_layers_of_what_gguf_cannot_expand_use_plain_operators(device, qtype):
    assert_falls_back(device, qtype, f"there are none for {qtype.name}")
    packed, weights = (each.to(device) for each in random_matrix(qtype, 6, 256))
    embedding, linear = QuantEmbedding(packed, qtype), QuantLinear(packed, qtype, kernels="torch")
    embedding.kernels = linear.kernels = "auto"
    x = embedding(torch.arange(6, device=device)).requires_grad_()
    assert torch.equal(x, weights)
    linear(x).backward(grad := torch.randn(6, 6, device=device))
    assert relative_error(x.grad, grad @ weights) < 1e-6


def test_without_triton(device, monkeypatch):
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, find=importlib.util.find_spec: None if name == "triton" else find(name),
    )
    assert_falls_back(device, Q.Q4_K, "Triton is not installed")
    assert gpu.why_unavailable(Q.Q4_K, torch.device("mps")) == "there are none for mps"


@pytest.mark.slow
@pytest.mark.parametrize("file", ["offline_targets.py", "offline_tracing.py"])
def test_with_the_interpreter_off(device, file):
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", str(Path(__file__).with_name(file))]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:]
    assert " passed" in run.stdout
