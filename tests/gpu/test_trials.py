"""Each kernel's trial on first use, and what answers in place of one that fails."""

import warnings

import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant.gpu import trial
from support import relative_error
from support.blocks import random_matrix

ops = torch.ops.mllama_gguf
NAMES = "expand", "product", "swiglu", "qkv", "rms_norm", "attention"


def results(name, device, tokens=2, length=256, scale=1.0):
    """Of one operator, as one vector. Each call has the same inputs."""
    torch.manual_seed(0)
    packed, other = (random_matrix(Q.Q4_K, 8, length, seed)[0].to(device) for seed in (0, 1))
    x, (keys, values) = scale * torch.randn(tokens, 1, length).to(device), torch.randn(2, 1, 2, 9, 4).to(device)
    slots = torch.arange(1, 1 + 3 * tokens, device=device).view(tokens, 3)
    places, rotation = slots[:, :1] % 3 + 1, torch.rand(tokens, 1, 5).to(device)[..., :2]
    cos, sin = rotation.cos(), rotation.sin()
    rotation = torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)], 2)
    keys, values = keys.clone(), values.clone()
    calls = {
        "expand": lambda: ops.triton_expand(packed, Q.Q4_K, torch.float32),
        "product": lambda: ops.triton_project(x, packed, Q.Q4_K, x[..., :8], x[0, 0, :1], places - places[:1]),
        "swiglu": lambda: ops.triton_swiglu(x, packed, other, Q.Q4_K),
        "qkv": lambda: ops.triton_qkv(
            x, [packed, other, other], Q.Q4_K, Q.Q4_K, rotation, places - 1, slots, keys, values
        ),
        "rms_norm": lambda: ops.triton_rms_norm(x, x[0, 0], 0.1),
        "attention": lambda: ops.triton_attention(
            x[..., :16].unflatten(2, (4, 4)), keys, values, places, slots, x[0, 0, :4], 0.1
        ),
    }
    places[-1] = 3
    return torch.cat([calls[name]().flatten(), keys.flatten(), values.flatten()]).cpu()


@pytest.fixture
def spoil(device, monkeypatch):
    """From its call on, the launches that `when` picks change their result by a thousandth."""
    from mllama_gguf.quant.gpu import runtime

    def start(when=lambda arguments: True):
        def call(launch, *tensors):
            real(launch, *tensors)
            arguments = dict(zip(launch.kernel.arg_names, (*tensors, *launch.numbers), strict=True))
            if when(arguments) and (out := arguments.get("out", arguments.get("queries"))) is not None:
                out.mul_(1.001)

        monkeypatch.setattr(runtime.Launch, "__call__", call)

    real = runtime.Launch.__call__
    return start


def told(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [str(each.message) for each in caught if "mllama_gguf" in str(each.message)]


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_kernel_is_replaced_with_one_warning(device, spoil, name):
    want, messages = told(lambda: results(name, device))
    assert (messages, set(trial.verdicts.values())) == ([], {True})
    assert torch.equal(results(name, device), want)

    trial.verdicts.clear()
    spoil(lambda arguments: name == "expand" or "T" in arguments or "qtype" not in arguments)
    answers, (message,) = told(lambda: [results(name, device) for _ in range(2)])
    assert f"Triton {name}" in message and "differs from the plain operators" in message
    assert all(relative_error(got, want) < 1e-5 for got in answers)


def test_each_compiled_variant_has_a_trial_of_its_own(device, spoil):
    want = results("swiglu", device, length=512)
    trial.verdicts.clear()
    spoil(lambda arguments: arguments["length"] == 512 and "T" in arguments)
    assert not told(lambda: results("swiglu", device))[1]
    got, messages = told(lambda: results("swiglu", device, length=512))
    assert len(messages) == 1
    assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize("scale", [0.0, torch.nan])
def test_zeros_and_nans_settle_nothing(device, spoil, scale):
    spoil(lambda arguments: "T" in arguments)
    assert not told(lambda: results("swiglu", device, scale=scale))[1]
    assert len(told(lambda: results("swiglu", device))[1]) == 1


def test_no_untried_kernel_enters_a_cuda_graph(device, spoil, monkeypatch):
    want = results("attention", device)
    trial.verdicts.clear()
    spoil()
    monkeypatch.setattr(trial, "is_capturing", lambda _: True)
    assert relative_error(results("attention", device), want) < 1e-5
    assert not trial.verdicts


def test_a_residual_does_not_hide_a_wrong_product(device, spoil):
    (packed, weights), x = random_matrix(Q.Q4_K, 8, 256), torch.randn(1, 1, 256)
    residual = 1e4 * torch.randn(1, 1, 8)
    spoil(lambda arguments: arguments.get("stride") == -1)
    got, messages = told(
        lambda: ops.triton_project(x.to(device), packed.to(device), Q.Q4_K, residual.to(device), None, None)
    )
    assert len(messages) == 1
    assert relative_error(got.cpu(), residual + x @ weights.T) < 1e-6


def test_a_want_of_memory_is_no_verdict(device, spoil):
    def fail(_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")

    spoil(fail)
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        results("swiglu", device)
    assert not trial.verdicts
