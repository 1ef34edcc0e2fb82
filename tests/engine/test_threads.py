"""Several callers of one pipeline, and changes to its model between their steps."""

import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mllama_gguf import MllamaPipeline
from mllama_gguf.engine.client import EngineClient
from mllama_gguf.engine.engine import Engine
from mllama_gguf.engine.pool import Budget
from mllama_gguf.pipeline import client_of
from support import adapters, noise_for
from support.engine import budgets, work_of

LETTERS = {"temperature": 0, "max_new_tokens": 12, "logit_bias": dict.fromkeys(range(64, 90), 50)}
IMAGE = noise_for(1, 1)


@pytest.mark.parametrize("streamed", [False, True])
def test_threads_share_steps(load, streamed):
    pipe, all_came = load(), threading.Event()
    want = [pipe(f"Question {index}", **LETTERS).texts[0] for index in range(4)]

    def ask(index):
        return (
            "".join(pipe.stream(f"Question {index}", **LETTERS))
            if streamed
            else pipe(f"Question {index}", **LETTERS).texts[0]
        )

    def hold_the_first_step(_):
        while not all_came.wait(0.01):
            if len(pipe._engine._arrivals) + len(pipe._engine._requests) == 4:
                all_came.set()

    with work_of(pipe, hold_the_first_step) as work, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == want
    assert len(work) < 4 * 12
    assert max(work) > 1


def test_an_unread_stream_gives_way_and_goes_on(load):
    pipe = load()
    want = pipe("x" * 40, **LETTERS).texts[0], pipe("y" * 40, **LETTERS).texts[0]
    pipe.reset()
    with budgets(text=Budget(0, 70)):
        stream = pipe.stream("x" * 40, **LETTERS)
        first, other = next(stream), pipe("y" * 40, **LETTERS).texts[0]
        assert (first + "".join(stream), other) == want


def test_a_call_from_inside_a_step_is_refused(pipe):
    with pytest.raises(RuntimeError, match="inside its own step"):
        pipe("Hi", logits_processor=[lambda *_: pipe("Again")])


def test_deleting_the_pipeline_frees_it_at_once(load):
    pipe = load()
    pipe("Hi", IMAGE, max_new_tokens=2)
    held = [weakref.ref(each) for each in (pipe.model.output.weight, pipe._engine.worker.kv_cache.pool.layers[0].keys)]
    gc.disable()
    try:
        del pipe
        assert [ref() for ref in held] == [None, None]
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    adapters.make(folder := tmp_path_factory.mktemp("adapter"))
    return folder


def replace_weight(pipe, _):
    norm = pipe.model.blk[0].attn_norm
    norm.weight = torch.nn.Parameter(-norm.weight, requires_grad=False)


CHANGES = {
    "in place": lambda pipe, _: pipe.model.blk[0].attn_norm.weight.neg_(),
    "tower in place": lambda pipe, _: pipe.model.v.post_ln.weight.neg_(),
    "new data": lambda pipe, _: setattr(weight := pipe.model.blk[0].attn_norm.weight, "data", -weight),
    "new weight": replace_weight,
    "new module": lambda pipe, _: setattr(pipe.model.blk[0], "ffn_norm", pipe.model.blk[2].attn_norm),
    "dtype": lambda pipe, _: pipe.to(torch.bfloat16),
    "the model's dtype": lambda pipe, _: pipe.model.to(torch.bfloat16),
    "adapter": lambda pipe, adapter: pipe.load_lora_weights(adapter),
    "a sibling's adapter": lambda pipe, adapter: MllamaPipeline.from_pipe(pipe).load_lora_weights(adapter),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_reuses_nothing_and_ends_an_open_stream(pipe, adapter, change):
    def logprobs(pipe):
        return [each.logprob for each in pipe("What?", IMAGE, logprobs=0, **LETTERS).logprobs[0]]

    before = logprobs(pipe)
    stream, unread = pipe.stream("What?", IMAGE, **LETTERS), pipe.stream("What?", IMAGE, **LETTERS)
    next(stream)
    CHANGES[change](pipe, adapter)
    with pytest.raises(RuntimeError, match="changed during this answer"):
        list(stream)
    assert before != logprobs(pipe) == logprobs(MllamaPipeline(**pipe.components))
    assert "".join(unread) == pipe("What?", IMAGE, **LETTERS).texts[0]


def test_a_scale_set_through_peft_is_noticed(pipe, adapter):
    pipe.load_lora_weights(adapter, "a")
    pipe("Hi", max_new_tokens=1)
    assert pipe("Hi", max_new_tokens=1).stats.cached_tokens > 0
    pipe.model.blk[0].attn_q.set_scale("a", 0.0)
    assert pipe("Hi", max_new_tokens=1).stats.cached_tokens == 0


def test_what_changes_no_weight_disturbs_no_stream(pipe):
    want, stream = pipe("Hi", **LETTERS).texts[0], pipe.stream("Hi", **LETTERS)
    first = next(stream)
    pipe.reset()
    assert pipe._engine.worker is None
    first += next(stream)
    pipe.unload_lora_weights()
    pipe.to("cpu").model = torch.compile(pipe.model, backend="eager")
    assert first + "".join(stream) == want


def test_a_change_waits_for_the_calls_of_other_threads(pipe, adapter):
    want, under_way = pipe("Hi", **LETTERS).texts[0], threading.Event()

    def until_the_change_waits(calls):
        under_way.set()
        while len(calls) == 1 and not pipe._engine.step_lock._urgent.locked():
            time.sleep(0.01)

    with work_of(pipe, until_the_change_waits), ThreadPoolExecutor(1) as pool:
        asking = pool.submit(pipe, "Hi", **LETTERS)
        under_way.wait()
        pipe.load_lora_weights(adapter)
    assert asking.result().texts[0] == want


def test_a_stream_goes_on_after_a_fork(pipe):
    want, stream = pipe("Hi", **LETTERS).texts[0], pipe.stream("Hi", **LETTERS)
    first = next(stream)
    pipe._engine.after_fork()
    assert first + "".join(stream) == want


@pytest.mark.parametrize("part", ["output_norm", "v.post_ln"])
def test_a_change_during_a_call_ends_it_only_if_decoding_reads_that_part(pipe, part):
    def change(input_ids, scores):
        if next(steps) == 2:
            pipe.model.get_submodule(part).weight.neg_()
        return scores

    want, steps = pipe("What?", IMAGE, **LETTERS).texts, itertools.count()
    if part == "output_norm":
        with pytest.raises(RuntimeError, match="changed during this answer"):
            pipe("What?", IMAGE, logits_processor=[change], **LETTERS)
    else:
        assert pipe("What?", IMAGE, logits_processor=[change], **LETTERS).texts == want
    assert pipe("What?", IMAGE, **LETTERS).stats.cached_tokens == 0


def test_an_engine_needs_only_a_model_and_a_tokenizer(pipe):
    prompter = client_of(pipe).prompter
    client = EngineClient(Engine(pipe.model, prompter.tokenizer), {})
    requests = client.requests([prompter.from_raw("<|image|>What?", [IMAGE])], LETTERS)
    assert client.complete(requests).texts == pipe("<|image|>What?", IMAGE, raw=True, **LETTERS).texts
