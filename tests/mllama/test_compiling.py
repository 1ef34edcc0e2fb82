"""Compiling, with real Inductor. The `dynamo` fixture fails a test that breaks a graph."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mllama_gguf.engine.image_cache import CachedImage
from mllama_gguf.engine.runner import ModelRunner
from support import logits_of_each_step, noise_for, relative_error, tiny
from support.engine import finish, request, solo, start, step, work_of
from support.plans import image_graphs
from support.speculation import row_costs
from support.training import RED_CIRCLE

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


@pytest.mark.parametrize(
    ("kernels", "backend", "limit"),
    [
        ("auto", "inductor", 0),
        pytest.param("torch", "eager", 2e-5, marks=pytest.mark.slow),
        pytest.param("torch", "inductor", 2e-5, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "layers"])
def test_one_compiled_pipeline_serves_everything(load, thin, dynamo, whole, kernels, backend, limit):
    # Six whole graphs of K-quant dequantization take Inductor five minutes. Compiling the layers covers it.
    file = thin if whole and kernels == "torch" else tiny.Q4_K_M
    eager, pipe = load(file, kernels=kernels), load(file, kernels=kernels)
    if whole:
        pipe.model = torch.compile(pipe.model, fullgraph=True, backend=backend)
    else:
        pipe.compile(backend=backend)

    def check(prompt, image, **options):
        got, want = (logits_of_each_step(p, prompt, image, **options) for p in (pipe, eager))
        assert relative_error(got, want) <= limit

    for question in WARM_UP:
        check(*question)
    # Prefill, decode and batched decode for each mix of weight types in a text layer, and one graph for vision.
    mixes = {(type(layer), *(getattr(m, "qtype", None) for m in layer.children())) for layer in eager.model.blk}
    assert len(mixes) > 2 or file == thin
    if whole:
        graphs = image_graphs(eager.model) + (1 if kernels == "auto" else 6)
    else:
        graphs = 1 if kernels == "auto" else 3 * len(mixes) + 1  # The CPU kernels fuse the text layers.
    assert dynamo() == graphs

    for question in LATER:
        check(*question)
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


def compiled(pipe, **options):
    pipe.model = torch.compile(pipe.model, fullgraph=True, **options)
    return pipe


@pytest.mark.parametrize("options", [{}, pytest.param({"vision_precision": "full"}, marks=pytest.mark.slow)], ids=str)
def test_the_cpu_kernels_need_no_compiler(load, dynamo, tmp_path, options):
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "none"),), "force_disable_caches": True}):
        for pipe in compiled(load("demo", **options)), load("demo", **options).compile():
            assert pipe("What is in this image?", RED_CIRCLE, temperature=0).texts == ["A red circle."]
    assert not torch._inductor.config.fallback_by_default


def test_it_speculates_and_a_request_has_eagers_bits_in_any_batch(load, dynamo):
    eager, pipe, options = load(tiny.Q4_K_M, draft=False), compiled(load(tiny.Q4_K_M)), {"logit_bias": {65: 100}}
    texts = ["One", "two " * 20, "And three"]
    together = [start(pipe, text, max_new_tokens=20, **options) for text in texts]
    with row_costs(lambda drafted: 1 + drafted / 50), work_of(pipe) as work:
        finish(pipe, *together)
    assert max(work[len(texts) * 2 :]) > len(texts)  # Some steps had drafted rows.
    for text, got in zip(texts, together, strict=True):
        want = solo(eager, text, max_new_tokens=20, **options)
        assert torch.equal(torch.stack(got.seen), torch.stack(want.seen))
    assert dynamo() == 1


@pytest.mark.parametrize("options", [{}, {"vision_precision": "full"}, {"kernels": "torch"}], ids=str)
def test_an_image_is_encoded_in_as_many_parts_as_in_eager_mode(load, dynamo, options):
    def parts(pipe):
        image = CachedImage(b"", request(pipe, "<|image|>", noise_for(1, 2)).prompt.images[0])
        runner, count = ModelRunner(pipe.model, pipe.device), 1
        with torch.no_grad():
            while (layers := runner.encode(image)) is None:
                count += 1
        return count, torch.stack([tensor for layer in layers for tensor in layer])

    (count, got), (wanted, want) = parts(compiled(load(**options), backend="eager")), parts(load(**options))
    assert count == wanted > 3
    assert torch.equal(got, want) and dynamo() > 0


def test_the_decoders_graph_has_few_inputs_and_keeps_no_weight_alive(load, graphs):
    pipe = compiled(load(tiny.Q4_K_M))
    pipe("Hi", max_new_tokens=2)
    (graph,), weight = graphs, weakref.ref(pipe.model.blk[0].attn_q.weight)
    assert len(graph.graph.find_nodes(op="placeholder")) < 12
    del pipe
    gc.collect()
    assert weight() is None
    with pytest.raises(ValueError, match="has ended"):
        torch.ops.mllama_gguf.fused_decoder(torch.ones(1, 1, 1), torch.tensor(0))


def test_a_hook_may_branch_on_a_size(load, dynamo):
    pipe, eager = load(), load()
    for each in pipe, eager:
        each.model.token_embd.register_forward_hook(lambda _, __, x: x * 2 if x.shape[1] == 1 else x)
    got, want = (logits_of_each_step(each, "Hello", None) for each in (compiled(pipe, backend="eager"), eager))
    assert torch.equal(got, want)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"dynamic": True}, {"mode": "max-autotune"}, {"options": {"freezing": True}}, {"backend": "aot_eager"}],
    ids=str,
)
def test_other_settings_of_the_compiler(load, dynamo, options):
    got, want = (logits_of_each_step(pipe, *WARM_UP[0]) for pipe in (compiled(load(), **options), load()))
    assert torch.equal(got, want)


@pytest.mark.slow
def test_frozen_weights_take_an_image_in_one_graph(load, graphs):
    with torch._inductor.config.patch(freezing=True), pytest.warns(UserWarning, match="under freezing"):
        got, want = (logits_of_each_step(pipe, *WARM_UP[3]) for pipe in (compiled(load()), load()))
    assert torch.equal(got, want) and len(graphs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_second_process_finds_every_graph_in_torchs_cache(thin, kernels):
    file = thin if kernels == "torch" else tiny.F16
    code = f"""
import torch, mllama_gguf
pipe = mllama_gguf.MllamaPipeline.from_single_file({str(file)!r}, device="cpu", kernels={kernels!r})
pipe.model = torch.compile(pipe.model, fullgraph=True)
pipe("Hi", {str(RED_CIRCLE)!r}, max_new_tokens=2)
found = torch._dynamo.utils.counters["aot_autograd"]
print(found["autograd_cache_hit"], found["total"])
"""
    runs = [subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True) for _ in range(2)]
    hits, graphs = map(int, runs[1].stdout.split())
    assert hits == graphs > 0


@pytest.mark.slow
def test_calling_the_compiled_model_directly(load, thin, dynamo):
    pipe = load(thin, kernels="torch")
    inputs = pipe.processor(text=["Hi", "See <|image|> here"], images=[None, noise_for(1, 2)])
    model = torch.compile(pipe.model, fullgraph=True)
    assert relative_error(model(**inputs).logits, pipe.model(**inputs).logits) < 2e-5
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
    assert dynamo() > 8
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


def test_a_compiled_model_follows_hooks_that_come_and_go_within_an_answer(load, dynamo):
    def answer(pipe):
        made = start(pipe, "Hello", max_new_tokens=7, logit_bias={65: 100})
        step(pipe, 3)
        with pipe.model.blk[0].ffn_down.register_forward_hook(lambda *given: given[-1] * 2):
            step(pipe, 2)
        finish(pipe, made)
        return torch.stack(made.seen)

    with pytest.warns(UserWarning, match="module by module"):
        assert relative_error(answer(compiled(load(), backend="eager")), answer(load())) < 1e-5


def test_a_changed_setting_reaches_the_next_call(load, dynamo):
    pipe, eager = compiled(load(), backend="eager"), load()
    pipe("Hi", max_new_tokens=2)
    for each in pipe, eager:
        [layer for layer in each.model.blk if not layer.is_cross][-1].ffn_norm.eps = 0.5  # No cached key depends on it.
    assert torch.equal(*(logits_of_each_step(each, "Hello", None) for each in (pipe, eager)))


def test_a_model_compiled_in_place_has_room_for_a_direct_call(load, dynamo):
    pipe = load()
    pipe.model.compile(fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        pipe("Hi", max_new_tokens=2)
        assert pipe.model(**pipe.processor(text="Hi")).logits.shape[:2] == (1, 3)
    assert dynamo() == 2
