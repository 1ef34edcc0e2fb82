"""Compiling, with real Inductor. The `dynamo` fixture fails a test that breaks a graph."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from support import logits_of_each_step, noise_for, relative_error, tiny
from support.engine import finish, start, step

WARM_UP = [
    (["What is this?", "Hi"], [noise_for(1, 1), None]),  # Text is first read in a row other than the first.
    (["Hello", "Hi"], None),
    ("Hello", None),
    ("What is this?", noise_for(1, 1)),
]
LATER = [
    ("A prompt of another length", None),
    ("A prompt of another length", None),  # All but its last token is cached.
    *((f"And {grid}?", noise_for(*grid)) for grid in [(1, 2), (3, 1), (2, 2), (1, 1)]),
    ("These two?", [noise_for(1, 1), noise_for(2, 2)]),
    ("long " * 220, None),
    ("Long " * 220, noise_for(1, 4)),
    (["One"], [noise_for(2, 1)]),
    (["One", "and two", "and also three"], None),
    (["One", "and two", "and also three"], [noise_for(1, 1), None, noise_for(2, 2)]),
]


# Rounding activations to 8 bits turns a last-bit difference into a whole step now and then.
@pytest.mark.parametrize(
    ("kernels", "backend", "limit"),
    [
        ("auto", "eager", 2e-2),
        pytest.param("auto", "inductor", 2e-2, marks=pytest.mark.slow),
        pytest.param("torch", "eager", 2e-5, marks=pytest.mark.slow),
        pytest.param("torch", "inductor", 2e-5, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "layers"])
def test_one_compiled_pipeline_serves_everything(load, thin, dynamo, whole, kernels, backend, limit):
    # Seven whole graphs of K-quant dequantization take Inductor five minutes. Compiling the layers covers it.
    file = thin if whole and kernels == "torch" else tiny.Q4_K_M
    eager, pipe = load(file, kernels=kernels), load(file, kernels=kernels)
    if whole:
        pipe.model = torch.compile(pipe.model, fullgraph=True, backend=backend)
    else:
        pipe.compile(backend=backend)

    def check(prompt, image, **options):
        got, want = (logits_of_each_step(p, prompt, image, **options) for p in (pipe, eager))
        assert relative_error(got, want) < limit

    for request in WARM_UP:
        check(*request)
    # Prefill, decode and batched decode for each mix of weight types in a text layer, and one graph for vision.
    mixes = {(type(layer), *(getattr(m, "qtype", None) for m in layer.children())) for layer in eager.model.blk}
    assert len(mixes) > 2 or file == thin
    graphs = 7 if whole else 1 if kernels == "auto" else 3 * len(mixes) + 1  # The CPU kernels fuse the text layers.
    assert dynamo() == graphs

    for request in LATER:
        check(*request)
    check("", None, raw=True)  # A prompt of one token.
    check("x" * 250, None, raw=True)
    mixed = []  # Requests that join and leave between steps.
    for index, text in enumerate(["One", "<|image|>Two", "three " * 20, "Four<|image|>", "One", "<|image|>Six"]):
        mixed.append(start(pipe, text, [noise_for(1, 1 + index % 4, index)] * ("<" in text), max_new_tokens=3 + index))
        step(pipe, index)
    pipe._engine.abort(mixed[2:3])
    finish(pipe, *mixed)
    assert not any(request.error for request in mixed)
    assert dynamo() == graphs
    assert torch._dynamo.config.recompile_limit == 8


@pytest.mark.slow
def test_calling_the_compiled_model_directly(load, thin, dynamo):
    pipe = load(thin, kernels="torch")
    inputs = pipe.processor(text=["Hi", "See <|image|> here"], images=[None, noise_for(1, 2)])
    compiled = torch.compile(pipe.model, fullgraph=True)
    assert relative_error(compiled(**inputs).logits, pipe.model(**inputs).logits) < 2e-5
    assert dynamo() == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiling_the_pipeline_itself_says_what_to_do(demo, fullgraph):
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"pipe\.model = torch\.compile\(pipe\.model") as caught:
        torch.compile(demo, fullgraph=fullgraph)("Hi")
    assert fullgraph or caught.type is TypeError
    assert demo("Hi", max_new_tokens=1).texts


@pytest.mark.slow
def test_several_compiled_models_do_not_use_up_the_limit(load, dynamo):
    for dtype in torch.float32, torch.bfloat16:
        pipe = load(dtype=dtype)
        want = [pipe(*request, temperature=0, max_new_tokens=2).sequences for request in WARM_UP[2:]]
        pipe.reset()
        pipe.model = torch.compile(pipe.model, fullgraph=True, backend="eager")
        assert [pipe(*request, temperature=0, max_new_tokens=2).sequences for request in WARM_UP[2:]] == want
    assert dynamo() == 10
    assert pipe.model(**pipe.processor(text="Hi")).logits.shape[:2] == (1, 3)
    assert torch._dynamo.config.recompile_limit == 8


@pytest.mark.parametrize("kernels", ["torch", "auto"])
def test_all_work_on_weights_happens_inside_forward(load, kernels):
    pipe, depth, outside, inside = load(tiny.Q4_K_M, kernels=kernels), [], [], set()
    read, weights = [], {id(parameter) for parameter in pipe.model.parameters()}
    pipe.model.register_forward_pre_hook(lambda *_: depth.append(1))
    pipe.model.register_forward_hook(lambda *_: depth.clear())

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if depth:
                inside.add(operator)
            elif any(id(arg) in weights for arg in args):
                outside.append(operator)
            return operator(*args, **kwargs or {})

    class HostReads(TorchFunctionMode):  # `tolist` and `numpy` never reach the dispatcher.
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if depth and getattr(function, "__name__", "") in ("tolist", "numpy", "item", "__array__", "__bool__"):
                read.append(function.__name__)
            return function(*args, **kwargs or {})

    with Watch(), HostReads():
        pipe(["Hello", "Hi"], [noise_for(1, 2), None], max_new_tokens=3)
        assert not read
        pipe.model.output.register_forward_pre_hook(lambda _, args: args[0].tolist() and None)
        pipe("Hi", max_new_tokens=1)
    assert read == ["tolist"]
    assert not outside
    assert torch.ops.aten.view.dtype not in inside
    assert torch.ops.aten._local_scalar_dense.default not in inside
    assert ({operator.namespace for operator in inside} <= {"aten", "prims"}) == (kernels == "torch")
