"""Decoding by CUDA graphs. Without a GPU, a stand-in replays the captured operators on the captured tensors."""

import contextlib
import functools
import itertools
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from mllama_gguf import internals
from mllama_gguf.apps.warmup import warm_up
from mllama_gguf.engine import graphs, inputs
from mllama_gguf.engine.pool import Budget
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.pipeline import client_of
from mllama_gguf.quant.gpu import trial
from simulated_gpu import held_launches
from support import logits_of_each_step, noise_for, relative_error, tiny
from support.engine import budgets, finish, solo, start, step
from support.speculation import row_costs

ASKED = "What is this?", noise_for(1, 2)


@pytest.fixture(autouse=True)
def no_other_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mllama_gguf")
        yield


def forced(input_ids, scores):
    return scores + 1e4 * (torch.arange(scores.shape[1], device=scores.device) == input_ids.shape[1] % 200)


def assert_same_steps(got, want):
    assert relative_error(torch.stack(got.seen).cpu(), torch.stack(want.seen)) < 5e-5


def test_a_graph_outlasts_steps_arrivals_and_departures(pipe, load_for_gpu):
    image = noise_for(1, 2)
    asks = [("<|image|>One", image, 14), ("Two", None, 7), ("<|image|>Three " * 2, [image] * 2, 4), ("Four", None, 3)]
    asks = [((text, images), {"max_new_tokens": count, "logits_processor": [forced]}) for text, images, count in asks]
    wanted = [solo(pipe, *ask, **options) for ask, options in asks]
    pipe, layouts, rows, real = load_for_gpu(), [], [], Mllama.decoder

    def decoder(model, batch, *rest):
        if batch.ids.shape[1] == 1:
            layouts.append([(each.shape, each.data_ptr()) for each in tree_leaves(batch) if each is not None])
        return real(model, batch, *rest)

    def run(runner, given, *pools):
        rows.append(len(given))
        return type(runner).run(runner, given, *pools)

    made = [start(pipe, *asks[0][0], **asks[0][1])]
    step(pipe)
    runner = pipe._engine.worker.runner
    runner.run = lambda *args: run(runner, *args)
    # The kinds of step share the time, so on a real clock an answer may end before the next request has a token.
    with mock.patch.object(Mllama, "decoder", decoder), mock.patch("mllama_gguf.engine.worker.time") as clock:
        clock.perf_counter.side_effect = itertools.count(1)
        for ask, options in asks[1:]:
            while len(made[-1].answer.tokens) < 2:
                step(pipe)
            made.append(start(pipe, *ask, **options))
        finish(pipe, *made)

    for got, want in zip(made, wanted, strict=True):
        assert_same_steps(got, want)
    assert {1, 2, 3} <= set(rows)
    # The decoder ran twice for each of 1, 2 and 4 rows, on the same tensors. Every other step was a replay.
    assert (len(load_for_gpu.graphs), len(layouts)) == (3, 6)
    assert layouts[::2] == layouts[1::2]


def test_a_graph_is_recorded_anew_when_a_cache_or_a_window_grows(pipe, load_for_gpu, monkeypatch):
    options = {"max_new_tokens": 8, "logits_processor": [forced]}
    asks = [("x" * 123,), ("<|image|>One", noise_for(1, 1)), *(("<|image|>Hi", noise_for(2, 2, n)) for n in (0, 1))]
    wanted = [solo(pipe, *ask, **options) for ask in asks]
    pipe, counts = load_for_gpu(), []
    monkeypatch.setattr(inputs, "_LEAST_WINDOW", 32)
    with budgets(text=Budget(999, 999), images=Budget(999, 999)):
        for ask, want in zip(asks, wanted, strict=True):
            finish(pipe, got := start(pipe, *ask, **options))
            assert_same_steps(got, want)
            counts.append(len(load_for_gpu.graphs))
    assert counts == [3, 4, 5, 6]


def test_more_rows_than_any_graph_has(pipe, load_for_gpu):
    prompts = [f"Row {index}" for index in range(graphs.BATCH_SIZES[-1] + 1)]
    want = logits_of_each_step(pipe, prompts, None, raw=True)
    assert relative_error(logits_of_each_step(load_for_gpu(), prompts, None, raw=True).cpu(), want) < 5e-5
    assert len(load_for_gpu.graphs) <= 1  # A prompt whose start is cached may have only one token left.


def test_a_filler_rows_nan_reaches_no_request(pipe, load_for_gpu):
    want, pipe = logits_of_each_step(pipe, ["One", "and two", "three"], None), load_for_gpu()
    pipe.model.token_embd.weight[inputs.FILLER.ids] = 255
    assert relative_error(logits_of_each_step(pipe, ["One", "and two", "three"], None).cpu(), want) < 5e-5
    assert pipe._engine.worker.kv_cache.pool.layers[0].values[:, :, 0].isnan().all()


def test_a_step_that_cannot_be_captured_warns_once_and_runs_eagerly(pipe, load_for_gpu):
    class Reading(torch.nn.RMSNorm):
        def forward(self, x):
            assert x.sum().item() != 0
            return super().forward(x)

    want, pipe = logits_of_each_step(pipe, *ASKED), load_for_gpu()
    pipe.model.output_norm.__class__ = Reading
    with pytest.warns(UserWarning, match="cannot capture a CUDA graph.*not permitted") as told:
        for _ in range(2):
            assert relative_error(logits_of_each_step(pipe, *ASKED).cpu(), want) < 5e-5
    assert len(told) == 1
    # The process can still draw from the default generator, and capture.
    assert torch.rand(1, device=pipe.device) < 1
    assert relative_error(logits_of_each_step(load_for_gpu(), *ASKED).cpu(), want) < 5e-5
    assert len(load_for_gpu.graphs) == 1


def test_a_graph_that_replays_wrongly_is_not_used(pipe, load_for_gpu):
    want, pipe = logits_of_each_step(pipe, *ASKED), load_for_gpu()
    wrong = mock.patch.object(graphs, "capture", lambda work, *_, real=graphs.capture: real(lambda: work() + 1, *_))
    with wrong, pytest.warns(UserWarning, match="logits differ"):
        assert relative_error(logits_of_each_step(pipe, *ASKED).cpu(), want) < 5e-5


@pytest.mark.parametrize("part", ["", "blk.2.ffn_up", "v"])
def test_a_hook_is_never_skipped(load_for_gpu, part):
    pipe, calls = load_for_gpu(), []
    logits_of_each_step(pipe, "Hi", None)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with pipe.model.get_submodule(part).register_forward_hook(lambda *_: calls.append(1)):
            logits_of_each_step(pipe, "Hello", None)
    assert (len(calls), len(told), len(load_for_gpu.graphs)) == ((0, 0, 1) if part == "v" else (4, 1, 1))


def test_changed_weights_are_not_replayed(pipe, load_for_gpu):
    def change(model):
        model.output_norm.weight.data = 2 * model.output_norm.weight.data

    change(pipe.model)
    want, pipe = logits_of_each_step(pipe, *ASKED), load_for_gpu()
    logits_of_each_step(pipe, *ASKED)
    change(pipe.model)
    assert relative_error(logits_of_each_step(pipe, *ASKED).cpu(), want) < 5e-5


def test_a_graph_from_inference_mode_serves_outside_it(load_for_gpu):
    pipe = load_for_gpu()
    with torch.inference_mode():
        want = logits_of_each_step(pipe, *ASKED)
    assert relative_error(logits_of_each_step(pipe, *ASKED), want) < 5e-5
    assert len(load_for_gpu.graphs) == 1


def test_an_offloaded_tower_leaves_the_decoder_its_graphs(pipe, load_for_gpu):
    want, place = logits_of_each_step(pipe, *ASKED), 0 if torch.cuda.is_available() else "cpu"
    text = sum(weight.nbytes for name, weight in pipe.model.named_parameters() if not name.startswith("v."))
    pipe = load_for_gpu(max_memory={place: text})
    assert pipe.hf_device_map["v"] == "disk"
    assert relative_error(logits_of_each_step(pipe, *ASKED).cpu(), want) < 5e-5
    assert len(load_for_gpu.graphs) == 1
    pipe.model.output_norm.weight.data = pipe.model.output_norm.weight.data.clone()
    assert pipe._engine.worker.watch.changed()  # The graph would read the old address.

    pipe = load_for_gpu(max_memory={place: text // 2})
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert relative_error(logits_of_each_step(pipe, *ASKED).cpu(), want) < 5e-5
    pipe.reset_device_map()
    assert relative_error(logits_of_each_step(pipe.to(place), *ASKED).cpu(), want) < 5e-5
    assert len(load_for_gpu.graphs) == 2


def test_no_memory_for_one_graph_leaves_the_others(load_for_gpu):
    pipe, ask = load_for_gpu(), functools.partial(logits_of_each_step, image=None)
    ask(pipe, "One")
    with mock.patch.object(graphs, "capture", side_effect=torch.OutOfMemoryError) as capture:
        with pytest.warns(UserWarning, match="no memory for one"):
            ask(pipe, ["Two", "Six"])
        with mock.patch.object(Mllama, "decoder", autospec=True, side_effect=Mllama.decoder) as decoder:
            ask(pipe, "Ten")
    assert (capture.call_count, decoder.call_count) == (1, 1)  # Only the prefill ran.


@pytest.mark.skipif(torch.cuda.is_available(), reason="held launches leave a real graph without its kernels")
def test_warming_up_meets_every_kernel(load_for_gpu, device, monkeypatch):
    def variants():
        return {
            (each.kernel, *(each.arguments.get(name) for name in ("length", "qtype", "v_type", "T")))
            for each in launches
        }

    pipe = load_for_gpu(tiny.Q4_K_M, kernels="auto", dtype=torch.bfloat16)
    monkeypatch.setattr(trial, "passes", lambda *_: True)
    with held_launches() as launches:
        warm_up(client_of(pipe), images=True, batches=True)
        warmed = variants()
        pipe(["long " * 40, "Hi", "Hello"], [noise_for(2, 2), None, None], max_new_tokens=3)
    assert variants() == warmed


@pytest.mark.parametrize("draft", ["lookup", tiny.F16], ids=["lookup", "model"])
def test_drafted_rows_are_replayed_too(load_for_gpu, draft):
    def answer(**options):
        generator, bias = torch.Generator().manual_seed(0), {70: 9, 71: 9}
        return load_for_gpu(**options)("Hi", max_new_tokens=24, temperature=1, logit_bias=bias, generator=generator)

    with row_costs(lambda drafted: 1), pytest.warns(match="rounding"):
        drafted = answer(draft=draft)
    assert drafted.sequences == answer().sequences
    assert drafted.stats["accepted_tokens"]


@pytest.fixture
def cuda(monkeypatch):
    """The GPU, or else the CPU behind a `torch.cuda` that has a pool of 32 streams, and whose captures do nothing."""
    if torch.cuda.is_available():
        yield torch.device("cuda:0")
        return
    streams = itertools.cycle(range(32))
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: next(streams))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (), {"pool": lambda _: None, "replay": lambda _: None}))
    for name in "graph", "graph_pool_handle", "device", "stream":
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
    yield torch.device("cpu")
    graphs._streams.cache_clear()


def test_graphs_share_a_stream_only_with_their_memory(cuda, monkeypatch):
    def capture(beside=None):
        return graphs.capture(lambda: torch.ones(1, device=cuda), cuda, beside)[0]

    monkeypatch.setattr(graphs, "_captured_on", streams := weakref.WeakKeyDictionary())
    made = [capture() for _ in range(32)]
    assert len(set(streams.values())) == 32
    first, made[0] = streams[made[0]], capture(made[0])
    assert streams[made[0]] == first
    with pytest.raises(RuntimeError, match="no more streams"):
        capture()
    del made[0]
    assert streams[capture()] == first


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shares_memory", [False, True])
def test_a_matmul_replays_after_another_graph_has_ended(cuda, shares_memory):
    a, b = torch.ones(16, 1 << 16, device=cuda), torch.ones(1 << 16, 16, device=cuda)  # cuBLAS splits so long a sum.
    work = functools.partial(torch.mm, a, b)
    want, first = work(), graphs.capture(work, cuda, None)[0]
    second, got = graphs.capture(work, cuda, first if shares_memory else None)
    del first
    torch.cuda.empty_cache()
    others = [torch.ones(1 << 23, device=cuda) for _ in range(4)]  # Where a freed workspace would have been.
    second.replay()
    assert torch.equal(got, want)
    assert all(each.eq(1).all() for each in others)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real capture fails in another test")
@pytest.mark.parametrize("left_capturing", [False, True])
def test_a_failed_capture_is_ended_if_torch_left_it(cuda, monkeypatch, left_capturing):
    end = mock.Mock(side_effect=None if left_capturing else RuntimeError)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end, raising=False)
    monkeypatch.setattr(internals, "_abandoned_graphs", [])
    for name in "current_device", "current_stream":
        monkeypatch.setattr(torch.cuda, name, int)
    begun = []
    monkeypatch.setattr(
        torch.cuda, "graph", lambda graph, *_, **__: begun.append(weakref.ref(graph)) or contextlib.nullcontext()
    )
    with mock.patch.object(torch, "zeros"), pytest.raises(ZeroDivisionError):
        graphs.capture(lambda: 1 / 0, cuda, None)
    assert [graph() is not None for graph in begun] == ([True, False] if left_capturing else [False])
    assert not graphs._captured_on
