"""The pipeline as it runs on a GPU: through the Triton kernels, at fixed addresses, and in 16 bits."""

import functools
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mllama_gguf import load_text_encoder
from mllama_gguf.dynamo import without_cuda_graphs
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.quant.gpu import trial
from support import SIZES, llama, logits, logits_of_each_step, noise_for, relative_error, tiny
from support.files import arrays, rewrite
from support.plans import image_graphs

REQUESTS = [
    ("Hello", None),
    ("Hello", None),  # All but its last token is cached.
    ("What is this?", noise_for(1, 1)),
    ("And this?", noise_for(2, 2)),
    (["One", "and two", "and also three"], [noise_for(1, 1), None, noise_for(2, 2)]),
    (["and two", "One"], None),
    ("long " * 60, noise_for(1, 2)),
    ("Short", None),
    ("Compare them", [noise_for(1, 1), noise_for(1, 2), noise_for(1, 1)]),
]
RED_CIRCLE = Path(__file__).parents[2] / "examples" / "red-circle.png"
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def steps(pipe, *request, **options):
    return logits_of_each_step(pipe, *request, **options).cpu()


@pytest.fixture
def through_triton(load_for_gpu, few_programs, monkeypatch):
    """Loads a pipeline with its Triton kernels. Their trials have tests of their own."""
    monkeypatch.setattr(trial, "passes", lambda *_: True)
    return functools.partial(load_for_gpu, kernels="auto")


@pytest.fixture(scope="module")
def exact(load):
    """The steps of each of the requests, on the CPU's path."""
    pipe = load(kernels="torch")
    return [steps(pipe, *request) for request in REQUESTS]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "dtype", "error"), [(1, torch.float32, 2e-5), (2, torch.bfloat16, 4e-2)], ids=str)
def test_whole_answers_through_fused_layers(load, request, rows, dtype, error):
    asked = ["<|image|>", "B"][:rows], [noise_for(1, 2), None][:rows]
    want = steps(load(tiny.Q4_K_M, kernels="torch"), *asked, raw=True)
    pipe = request.getfixturevalue("through_triton")(tiny.Q4_K_M, dtype=dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mllama_gguf")  # As for a layer that is not fused.
        assert relative_error(steps(pipe, *asked, raw=True), want) < error


def test_no_answer_changes_and_no_attention_has_a_mask_but_a_plain_decodes(exact, load_for_gpu, monkeypatch):
    pipe, masks, real = load_for_gpu(), set(), F.scaled_dot_product_attention

    def attention(q, k, v, mask=None, **options):
        assert q.shape[-1] == k.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0
        assert q.shape[:2] == k.shape[:2] and q.stride(3) == k.stride(3) == v.stride(3) == 1
        if mask is not None and mask.ndim == 4:
            masks.add(mask.shape[2])
        elif "scale" not in options:  # The tower has few lengths. On a GPU a prefill names its kernel, to avoid cuDNN.
            assert not q.is_cuda
        return real(q, k, v, mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    for request, want in zip(REQUESTS, exact, strict=True):
        assert relative_error(steps(pipe, *request), want) < 2e-5
    assert masks == {1}


@pytest.mark.parametrize("grid", SIZES, ids=str)
def test_the_tower_without_a_mask(pipe, load_for_gpu, grid):
    given = pipe.processor(text="<|image|><|image|>", images=[noise_for(*grid), noise_for(1, 1)])
    want, pipe = pipe.model(**given).logits, load_for_gpu()
    got = pipe.model(**{name: tensor.to(pipe.device) for name, tensor in given.items()}).logits
    assert relative_error(got.cpu(), want) < 2e-5


def with_constants(graph, _=None, **__):
    """A backend that, as Inductor does, makes each constant tensor only once."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.tensor):
        graph.register_buffer(node.name, torch.tensor(*node.args, **node.kwargs))
        node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}
    graph.recompile()
    return graph


@pytest.mark.slow
def test_compiled_whole_it_has_six_variants_for_text_and_its_graphs(exact, load_for_gpu, dynamo):
    pipe = load_for_gpu()
    pipe.model = torch.compile(pipe.model, fullgraph=True, backend=with_constants)
    for request, want in zip(REQUESTS, exact, strict=True):
        assert relative_error(steps(pipe, *request), want) < 2e-5
    assert dynamo() == 6 + image_graphs(pipe.model)
    assert len(load_for_gpu.graphs) >= 4


@pytest.mark.parametrize("whole", [False, True])
def test_only_a_model_compiled_whole_gets_inductors_cuda_graphs(exact, load_for_gpu, dynamo, whole, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", with_constants)
    pipe = load_for_gpu()
    if whole:
        pipe.model = torch.compile(pipe.model, fullgraph=True, mode="reduce-overhead")
    else:
        pipe.compile(mode="reduce-overhead")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mllama_gguf cannot capture")
        assert relative_error(steps(pipe, *REQUESTS[0]), exact[0]) < 2e-5
    assert (dynamo() > 0, len(load_for_gpu.graphs)) == (True, not whole)


def test_what_a_failure_leaves_in_the_cache_does_not_spread(load_for_gpu):
    pipe = load_for_gpu()
    want = steps(pipe, "Hello", None)
    for layer in pipe._engine.worker.kv_cache.pool.layers:
        layer.values[:, :, 100:] = torch.nan
    assert relative_error(steps(pipe, "Hello", None), want) < 2e-5


def test_two_streams_do_not_disturb_each_other(load_for_gpu):
    pipe, requests = load_for_gpu(), [("One", noise_for(1, 1)), ("Two", noise_for(1, 1, seed=1))]
    want = [pipe(*request, temperature=0, max_new_tokens=8).sequences for request in requests]
    streams = [pipe.stream(*request, temperature=0, max_new_tokens=8) for request in requests]
    while any(stream.result is None for stream in streams):
        for stream in streams:
            next(stream, None)
    assert [stream.result.sequences for stream in streams] == want


def test_every_way_to_ask_for_cuda_graphs_is_seen():
    assert without_cuda_graphs({"mode": "max-autotune"}) == {"mode": "max-autotune-no-cudagraphs"}
    assert without_cuda_graphs({"options": {"triton.cudagraphs": True}}) == {"options": {"triton.cudagraphs": False}}
    assert without_cuda_graphs({"mode": None, "options": None}) == {"mode": None, "options": None}


@pytest.mark.slow
def test_float16_survives_activations_far_past_its_range(load, tmp_path, request):
    louder = {"ffn_gate": 300, "ffn_up": 300, "ffn_down": 30}
    tensors = {
        name: data * factor
        for name, data in arrays(tiny.F16).items()
        for part, factor in louder.items()
        if name == f"blk.0.{part}.weight"
    }
    file, peaks = rewrite(tiny.F16, tmp_path / "loud.gguf", tensors=tensors), []
    exact = load(file, kernels="torch")
    exact.model.blk[0].ffn_down.register_forward_hook(lambda _, x, y: peaks.extend([x[0].abs().max(), y.abs().max()]))
    want = steps(exact, *REQUESTS[2])
    half = request.getfixturevalue("through_triton")(file, dtype=torch.float16)
    for layer in half.model.blk[2:]:  # These cannot be fused, and use the kernels module by module.
        layer.ffn_up.bias = torch.nn.Parameter(layer.ffn_norm.weight.new_zeros(layer.ffn_up.out_features), False)
    with pytest.warns(UserWarning, match="module by module") as told:
        assert relative_error(steps(half, *REQUESTS[2]), want) < 1e-2
    assert sum("mllama_gguf" in str(each.message) for each in told) == 1
    assert min(peaks[:2]) > 2 * torch.finfo(torch.float16).max


def test_float16_costs_little_at_usual_sizes(load, tmp_path):
    assert relative_error(logits(load(dtype=torch.float16)), logits(load())) < 1e-2
    model, ids = llama.make(tmp_path / "llama.gguf"), torch.tensor([[5, 6, 7]])
    encoder, _ = load_text_encoder(tmp_path / "llama.gguf", device="cpu", dtype=torch.float16)
    got, want = (torch.stack(each(ids, output_hidden_states=True).hidden_states) for each in (encoder, model))
    assert got.dtype == torch.float16
    assert relative_error(got, want) < 1e-2


@pytest.mark.parametrize(("capability", "dtype"), [((9, 0), "bfloat16"), ((7, 5), "float16"), ((6, 1), "float32")])
def test_the_default_dtype(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_60", "sm_75", "sm_90"])
    assert LoadOptions.parse(device="cuda").dtype == getattr(torch, dtype)
    with pytest.raises(ValueError, match="no device cuda:1"):
        LoadOptions.parse(device="cuda:1")


@needs_a_gpu
@pytest.mark.parametrize("compiled", ["not", "layers", "whole", "whole with graphs"])
def test_cuda_graphs_replay_and_equal_the_cpu(load, compiled, dynamo):
    reference, pipe = load(tiny.Q4_K_M, kernels="torch"), load(tiny.Q4_K_M, device="cuda", dtype=torch.float32)
    if compiled == "layers":
        pipe.compile()
    elif compiled != "not":
        pipe.model = torch.compile(pipe.model, fullgraph=True, mode=None if compiled == "whole" else "reduce-overhead")
    for request in REQUESTS[2:4] * 2:
        assert relative_error(steps(pipe, *request), steps(reference, *request)) < 1e-3
    with torch.profiler.profile() as profile:
        steps(pipe, *REQUESTS[3])
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) >= 3


@needs_a_gpu
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_the_demo_on_the_gpu_with_fused_attention(load, dtype):
    pipe, kernels = load("demo", device="cuda", dtype=dtype), torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel(
        [kernels.EFFICIENT_ATTENTION, kernels.FLASH_ATTENTION, kernels.CUDNN_ATTENTION]
    ):
        assert pipe("What is in this image?", RED_CIRCLE, temperature=0).texts == ["A red circle."]
