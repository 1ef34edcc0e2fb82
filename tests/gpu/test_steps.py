"""The pipeline as it runs on a GPU: through the Triton kernels, at fixed addresses, and in 16 bits."""

import copy
import functools
import pickle
import warnings
from pathlib import Path

import pytest
import torch

from mllama_gguf import load_text_encoder
from mllama_gguf.engine.pool import Budget
from mllama_gguf.model.compiling import without_cuda_graphs
from mllama_gguf.weights.options import LoadOptions
from support import llama, logits, logits_of_each_step, noise_for, relative_error, tiny
from support.engine import budgets
from support.files import arrays, rewrite

REQUESTS = [
    ("Hello", None),
    ("Hello", None),  # All but its last token is cached.
    ("What is this?", noise_for(1, 1)),
    ("And this?", noise_for(2, 2)),
    (["One", "and two", "and also three"], [noise_for(1, 1), None, noise_for(2, 2)]),
    (["and two", "One"], None),
    ("long " * 60, noise_for(1, 2)),
    ("Short", None),
]
RED_CIRCLE = Path(__file__).parents[2] / "examples" / "red-circle.png"
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def steps(pipe, *request, **options):
    return logits_of_each_step(pipe, *request, **options).cpu()


def test_a_whole_answer_through_the_kernels(load, device, fixed, through_triton, monkeypatch):
    if device.type == "cpu":  # The interpreter's time goes by the number of programs.
        tiles = dict.fromkeys(["one_token", "few_tokens", "expand_rows"], (256, 8))
        monkeypatch.setattr("mllama_gguf.quant.gpu.kernels.TILES", tiles)
    want = steps(load("demo", kernels="torch"), "Hi", None, raw=True)
    pipe = load("demo", device=device, dtype=torch.float32)
    fixed(), through_triton()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mllama_gguf.*(Triton|plain PyTorch)")
        for layer in pipe.model.blk:
            layer.register_forward_hook(lambda *_: None)  # Keeps the CPU's whole-layer step out of it.
        assert relative_error(steps(pipe, "Hi", None, raw=True), want) < 2e-5


def test_fixed_shapes_change_no_answer_and_add_no_variant(load, fixed, dynamo):
    reference, pipe = load(kernels="torch"), load(kernels="torch")
    want = [steps(reference, *request) for request in REQUESTS]
    fixed()
    pipe.model = torch.compile(pipe.model, fullgraph=True, backend="eager")
    for request, expected in zip(REQUESTS, want, strict=True):
        assert relative_error(steps(pipe, *request), expected) < 2e-5
    assert dynamo() == 7


def test_steps_keep_their_shapes_and_addresses(pipe, fixed):
    layouts = set()

    def record(_, args, given):
        if (batch := given.get("batch")) and batch.ids.shape[1] == 1:
            tensors = [each for each in torch.utils._pytree.tree_leaves(batch) if each is not None]
            pools = torch.utils._pytree.tree_leaves([batch.text.layers, batch.images.layers])
            layouts.add((*((each.shape, each.stride()) for each in tensors), *(pool.data_ptr() for pool in pools)))

    fixed()
    with budgets(text=Budget(0, 999), images=Budget(0, 999)):  # The pools keep their first sizes.
        pipe("Warm up", noise_for(2, 2), max_new_tokens=2)
    pipe.model.register_forward_pre_hook(record, with_kwargs=True)
    for seed, prompt in enumerate(["What is this?", "And now?", "More"]):
        pipe(prompt, noise_for(1, 2, seed), max_new_tokens=5, temperature=0)
    assert len(layouts) == 1


def test_a_window_grows_in_the_middle_of_an_answer(load, fixed):
    pipe, prompt = load(kernels="torch"), "x" * 253
    want = steps(pipe, prompt, None, raw=True)
    fixed()
    assert relative_error(steps(load(kernels="torch"), prompt, None, raw=True), want) < 2e-5


def test_what_a_failure_leaves_in_the_cache_does_not_spread(pipe, fixed):
    fixed()
    want = steps(pipe, "Hello", None)
    for layer in pipe._engine.worker.kv_cache.pool.layers:
        layer.values[:, :, 100:] = torch.nan
    assert relative_error(steps(pipe, "Hello", None), want) < 2e-5


def test_two_streams_do_not_disturb_each_other(pipe, fixed):
    fixed()
    requests = [("One", noise_for(1, 1)), ("Two", noise_for(1, 1, seed=1))]
    want = [pipe(*request, temperature=0, max_new_tokens=8).sequences for request in requests]
    streams = [pipe.stream(*request, temperature=0, max_new_tokens=8) for request in requests]
    while any(stream.result is None for stream in streams):
        for stream in streams:
            next(stream, None)
    assert [stream.result.sequences for stream in streams] == want


def test_with_cuda_graphs_the_step_is_one_graph_and_the_rest_are_layers(load, fixed, dynamo, monkeypatch):
    pipe, modes, real = load(kernels="torch"), [], torch.compile
    want = [steps(pipe, *request) for request in REQUESTS[2:4]]

    @functools.cache
    def backend(mode):
        return lambda graph, _: modes.append(mode) or graph

    def compile_(function, *, mode, **options):
        return real(function, backend=backend(mode), **options)

    fixed()
    monkeypatch.setattr(torch, "compile", compile_)
    pipe.compile(mode="reduce-overhead").reset()
    for request, expected in zip(REQUESTS[2:4], want, strict=True):
        assert relative_error(steps(pipe, *request), expected) < 2e-5
    assert modes == ["default"] * 3 + ["reduce-overhead"]
    for other in copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe)):
        assert other.model.compiled_decoder is None


def test_every_way_to_ask_for_cuda_graphs_is_seen():
    assert without_cuda_graphs({"mode": "max-autotune"}) == {"mode": "max-autotune-no-cudagraphs"}
    assert without_cuda_graphs({"options": {"triton.cudagraphs": True}}) == {"options": {"triton.cudagraphs": False}}
    assert without_cuda_graphs({"mode": None, "options": None}) == {"mode": None, "options": None}


def test_float16_survives_activations_far_past_its_range(load, device, tmp_path):
    louder = {"ffn_gate": 300, "ffn_up": 300, "ffn_down": 30}
    tensors = {
        name: data * factor
        for name, data in arrays(tiny.F16).items()
        for part, factor in louder.items()
        if name == f"blk.0.{part}.weight"
    }
    file, peaks = rewrite(tiny.F16, tmp_path / "loud.gguf", tensors=tensors), []
    exact, half = load(file, kernels="torch"), load(file, kernels="torch", dtype=torch.float16, device=device)
    exact.model.blk[0].ffn_down.register_forward_hook(lambda _, x, y: peaks.extend([x[0].abs().max(), y.abs().max()]))
    request = "Hello", noise_for(1, 2)
    assert relative_error(steps(half, *request), steps(exact, *request)) < 1e-2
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
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "step"])
def test_cuda_graphs_replay_and_equal_the_cpu(load, whole, dynamo):
    reference, pipe = load(tiny.Q4_K_M, kernels="torch"), load(tiny.Q4_K_M, device="cuda", dtype=torch.float32)
    if whole:
        pipe.model = torch.compile(pipe.model, fullgraph=True, mode="reduce-overhead")
    else:
        pipe.compile(mode="reduce-overhead")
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
