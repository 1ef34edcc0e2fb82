"""The operators for whole layers, against the modules that define them."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from mllama_gguf.mllama.backends import cpu
from mllama_gguf.quant import decoder
from support import logits_of_each_step, noise_for, relative_error, tiny
from support.plans import steps_of

REQUESTS = [("Hello", None), (["Hi", "A longer prompt", "What is this?"], [None, None, noise_for(1, 2)])]


def spying(name):
    return mock.patch.object(decoder, name, wraps=getattr(decoder, name))


@pytest.fixture(scope="module")
def real_calls(load):
    with spying("self_attention_layers") as own, spying("cross_attention_layer") as cross:
        load(tiny.Q4_K_M)(["Hello", "Hi"], [noise_for(1, 1), None], max_new_tokens=2, temperature=0)
    return own.call_args.args, cross.call_args.args


def copied(arguments):
    return list(torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().nan_to_num(0, 0, 0), arguments))


@pytest.fixture
def arguments(real_calls):
    return copied(real_calls[0])


# Rounding activations to 8 bits turns a last-bit difference into a whole step now and then. F16 rounds none.
@pytest.mark.parametrize(("file", "limit"), [(tiny.F16, 1e-5), (tiny.Q4_K_M, 2e-2)], ids=["F16", "Q4_K_M"])
@pytest.mark.parametrize("request_", REQUESTS, ids=["one", "batch"])
def test_equals_the_modules(each_build, load, file, limit, request_):
    with spying("self_attention_layers") as own, spying("cross_attention_layer") as cross:
        got = logits_of_each_step(load(file), *request_)
    assert own.call_count >= 4
    assert cross.called == bool(request_[1])
    with (
        mock.patch.object(cpu, "takes", return_value=False),
        pytest.warns(UserWarning, match="module by module"),
    ):
        assert relative_error(got, logits_of_each_step(load(file), *request_)) < limit


@pytest.mark.parametrize("name", ["blk.2", "blk.2.attn_v", "blk.2.ffn_norm", "blk.2.attend", "blk.1.cross_attn_q_norm"])
@pytest.mark.parametrize("how", ["hook", "pre-hook", "forward", "wrapper"])
def test_a_touched_module_is_still_called(load, name, how):
    pipe, calls = load(), []
    want = logits_of_each_step(pipe, "Hello", noise_for(1, 1))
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
        assert relative_error(logits_of_each_step(pipe, "Hello", noise_for(1, 1)), want) < 1e-5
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
    pipe.reset()
    with (
        mock.patch.object(cpu, "takes", return_value=False),
        pytest.warns(UserWarning, match="module by module"),
    ):
        assert relative_error(got, logits_of_each_step(pipe, "Hello", None)) < 1e-5


def test_concurrent_callers_change_nothing(arguments):
    def call(x):
        return decoder.self_attention_layers(
            x, *arguments[1:5], [each.clone() for each in arguments[5]], *arguments[6:]
        )

    inputs = torch.randn(16, *arguments[0].shape)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(call, inputs))), torch.stack([call(x) for x in inputs]))


def test_what_is_remembered_of_the_weights_is_never_stale_and_keeps_none_alive(arguments):
    before, norms = decoder.self_attention_layers(*arguments), arguments[8]
    for change in (
        lambda: norms[0].mul_(2),
        lambda: setattr(norms[0], "data", norms[0] + 1),
        lambda: norms.__setitem__(0, torch.stack([-norms[0], norms[0]], dim=1)[:, 0]),
    ):
        change()
        after = decoder.self_attention_layers(*arguments)
        assert torch.equal(after, decoder.self_attention_layers(*copied(arguments)))
        assert not torch.equal(after, before)
        before = after
    norms[1].data = norms[1].data[:-1]
    with pytest.raises(ValueError, match="A norm must be"):
        decoder.self_attention_layers(*arguments)
    held = [weakref.ref(arguments[place][0].untyped_storage()) for place in (5, 6)]
    assert all(ref() is not None for ref in held)
    arguments.clear()
    gc.collect()
    assert [ref() for ref in held] == [None, None]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_an_untouched_model_does_not_warn(load, kernels):
    with warnings.catch_warnings(action="error"):
        assert load(kernels=kernels)("Hi", noise_for(1, 1), max_new_tokens=2, temperature=0).stats.new_tokens == 2


def test_an_input_that_needs_a_gradient_goes_through_the_modules(load):
    model, x = load().model, torch.zeros(1, 1, 256)
    assert {backend for backend, _ in steps_of(model, x)} == {"cpu"}
    assert steps_of(model, x.requires_grad_()) == [("modules", [index]) for index in range(len(model.blk))]


def test_opcheck(real_calls):
    for operator, given in zip((decoder.self_attention_layers, decoder.cross_attention_layer), real_calls, strict=True):
        assert set(torch.library.opcheck(operator, copied(given)).values()) == {"SUCCESS"}


def test_the_first_releases_exports_find_their_operators(arguments):
    operators = torch.ops.mllama_gguf
    assert [str(each.default._schema).partition("::")[2] for each in (operators.linear, operators.attention)] == [
        "linear(Tensor x, Tensor packed, SymInt qtype) -> Tensor",
        "attention(Tensor q, Tensor k, Tensor v, Tensor? visible, Tensor? bias) -> Tensor",
    ]
    assert str(operators.step.default._schema) == (
        "mllama_gguf::step(Tensor x, Tensor positions, Tensor rotation, Tensor visible, Tensor(a!)[] cache, "
        "Tensor[] matrices, int[] qtypes, Tensor[] norms, float[] epsilons) -> Tensor"
    )
    *inputs, slots, pools, matrices, qtypes, norms, epsilons = arguments
    rows = [pool[0][:, slots].transpose(0, 1).contiguous() for pool in pools]
    weights = ([each[index] for index in (0, 5, 6, 1, 2, 3, 4)] for each in (matrices, qtypes))
    assert torch.equal(
        operators.step(*inputs, rows, *weights, norms, epsilons), decoder.self_attention_layers(*arguments)
    )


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
        (4, lambda slots: slots + 1000),
        (4, lambda slots: slots - 1000),
        (4, lambda slots: None),
        (5, lambda cache: cache[:-1]),
        (5, lambda cache: [tensor.half() for tensor in cache]),
        (5, each(lambda values: values[:, :, :4])),
        (5, each(lambda values: values.mT.contiguous().mT)),
        (6, each(lambda matrix: matrix[:-1])),
        (7, each(lambda qtype: 1)),
        (8, each(lambda norm: norm[:-1])),
        (9, lambda epsilons: epsilons[:-1]),
    ],
)
def test_bad_arguments_never_reach_native_code(arguments, place, change):
    arguments[place] = change(arguments[place])
    with pytest.raises(ValueError, match=r"must be|do not fit|needs keys"):
        decoder.self_attention_layers(*arguments)


@pytest.mark.parametrize(
    ("place", "change"),
    [
        (1, lambda visible: visible[:1]),
        (2, lambda slots: slots + 1000),
        (3, lambda cache: [tensor.long() for tensor in cache]),
        (4, each(lambda matrix: matrix[:-1])),
        (6, each(lambda norm: norm[:-1])),
        (8, each(lambda gate: gate[:0])),
    ],
)
def test_nor_do_those_of_cross_attention(real_calls, place, change):
    arguments = copied(real_calls[1])
    arguments[place] = change(arguments[place])
    with pytest.raises(ValueError, match=r"must be|do not fit|needs keys"):
        decoder.cross_attention_layer(*arguments)
