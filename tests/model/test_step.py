"""The operator that decodes whole layers, against the modules that define it."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from mllama_gguf.model import step
from support import logits_of_each_step, noise_for, relative_error, tiny

REQUESTS = [("Hello", None), (["Hi", "A longer prompt", "What is this?"], [None, None, noise_for(1, 2)])]


@pytest.fixture
def arguments(load):
    """Those of a real call of the operator."""
    with mock.patch.object(step, "_operator", wraps=step._operator) as operator:
        load(tiny.Q4_K_M)(["Hello", "Hi"], max_new_tokens=2, temperature=0)
    return list(operator.call_args.args)


# Rounding activations to 8 bits turns a last-bit difference into a whole step now and then. F16 rounds none.
@pytest.mark.parametrize(("file", "limit"), [(tiny.F16, 1e-5), (tiny.Q4_K_M, 2e-2)], ids=["F16", "Q4_K_M"])
@pytest.mark.parametrize("request_", REQUESTS, ids=["one", "batch"])
def test_equals_the_modules(each_build, load, file, limit, request_):
    with mock.patch.object(step, "_operator", wraps=step._operator) as operator:
        got = logits_of_each_step(load(file), *request_)
    assert operator.call_count >= 3
    with mock.patch.object(step, "_can_step", return_value=False), pytest.warns(UserWarning, match="module by module"):
        assert relative_error(got, logits_of_each_step(load(file), *request_)) < limit


@pytest.mark.parametrize("part", ["", "attn_v", "ffn_norm", "attend"])
@pytest.mark.parametrize("how", ["hook", "pre-hook", "forward", "wrapper"])
def test_a_touched_module_is_still_called(load, part, how):
    pipe, calls = load(), []
    want, name = logits_of_each_step(pipe, "Hello", None), f"blk.2.{part}".rstrip(".")
    module = pipe.model.get_submodule(name)

    def counted(*args, forward=module.forward):
        calls.append(1)
        return forward(*args)

    if how == "wrapper":
        module.__class__ = type("Adapted", (type(module),), {"forward": staticmethod(counted)})
    elif how == "forward":
        module.forward = counted
    else:
        (module.register_forward_hook if how == "hook" else module.register_forward_pre_hook)(
            lambda *_: calls.append(1)
        )
    pipe.reset()
    with pytest.warns(UserWarning, match="module by module") as caught:
        assert relative_error(logits_of_each_step(pipe, "Hello", None), want) < 1e-5
    assert (len(calls), len(caught)) == (4, 1)


@pytest.mark.parametrize("how", ["global hook", "patched class"])
def test_a_change_to_all_modules_is_honoured(load, how):
    pipe, calls = load(), []

    def counted(norm, x, forward=torch.nn.RMSNorm.forward):
        calls.append(norm)
        return forward(norm, x)

    if how == "global hook":
        change = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module))
    else:
        change = mock.patch.object(torch.nn.RMSNorm, "forward", counted)
    with change, pytest.warns(UserWarning, match="module by module"):
        logits_of_each_step(pipe, "Hello", None)
    assert calls.count(pipe.model.blk[2].ffn_norm) == 4


def test_each_norm_has_its_own_epsilon(load):
    pipe = load()
    pipe.model.blk[0].ffn_norm.eps, pipe.model.blk[2].attn_norm.eps = 3.0, None
    got = logits_of_each_step(pipe, "Hello", None)
    with mock.patch.object(step, "_can_step", return_value=False), pytest.warns(UserWarning, match="module by module"):
        assert relative_error(got, logits_of_each_step(pipe, "Hello", None)) < 1e-5


def test_concurrent_callers_change_nothing(arguments):
    def call(x):
        return step._operator(x, *arguments[1:4], [tensor.clone() for tensor in arguments[4]], *arguments[5:])

    inputs = torch.randn(16, *arguments[0].shape)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(call, inputs))), torch.stack([call(x) for x in inputs]))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_an_untouched_model_does_not_warn(load, kernels):
    with warnings.catch_warnings(action="error"):
        assert load(kernels=kernels)("Hi", noise_for(1, 1), max_new_tokens=2, temperature=0).stats.new_tokens == 2


def test_an_input_that_needs_a_gradient_goes_through_the_modules(load):
    layers, x = list(load().model.blk[:1]), torch.zeros(1, 1, 256)
    assert step.grouped(layers, x) == [layers]
    assert step.grouped(layers, x.requires_grad_()) == layers


def test_opcheck(arguments):
    assert set(torch.library.opcheck(step._operator, arguments).values()) == {"SUCCESS"}


def each(change):
    return lambda tensors: [*tensors[:-1], change(tensors[-1])]


@pytest.mark.parametrize(
    ("place", "change"),
    [
        (0, lambda x: x.half()),
        (0, lambda x: x[:1]),
        (0, lambda x: x.requires_grad_()),
        (0, lambda x: x[..., :128]),
        (1, lambda positions: positions + 100),
        (1, lambda positions: positions - 100),
        (1, lambda positions: positions.int()),
        (2, lambda rotation: rotation[..., :4, :]),
        (3, lambda visible: visible.repeat(1, 1, 100)),
        (4, lambda cache: cache[:-1]),
        (4, each(lambda values: values[:, :, :4])),
        (4, each(lambda values: values.mT.contiguous().mT)),
        (5, each(lambda matrix: matrix[:-1])),
        (6, each(lambda qtype: 1)),
        (7, each(lambda norm: norm[:-1])),
        (8, lambda epsilons: epsilons[:-1]),
    ],
)
def test_bad_arguments_never_reach_native_code(arguments, place, change):
    arguments[place] = change(arguments[place])
    with pytest.raises(ValueError, match=r"must be|do not fit|needs keys"):
        step._operator(*arguments)
