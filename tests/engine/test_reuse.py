"""Chunks, batches and reuse of the cache save work, and never change an answer."""

import contextvars
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mllama_gguf.engine.pool import Budget
from support import logits_of_each_step, noise_for, relative_error, tiny
from support.engine import budgets, finish, start, work_of

GREEDY = {"temperature": 0, "max_new_tokens": 6}
A, B, C = noise_for(1, 1), noise_for(2, 2), noise_for(1, 1, seed=1)


@pytest.fixture
def work(pipe):
    with work_of(pipe) as calls:
        yield calls


def afresh(pipe, *args, **options):
    pipe.reset()
    return pipe(*args, **GREEDY | options).sequences


@pytest.mark.parametrize("chunk", [1, 3, 7])
def test_chunks_equal_one_pass(pipe, oracles, work, chunk):
    text, images = "<|begin_of_text|>Some text<|image|><|image|> more<|image|>end", [A, B, C]
    with budgets(chunk=chunk):
        assert afresh(pipe, text, images, raw=True) == [tiny.oracle_greedy(oracles[tiny.F16], text, images, 6)]
    assert max(count for count in work if count != "image") == chunk


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kernels", ["torch", "auto"])
def test_each_row_equals_its_solo_run(load, kernels, dtype):
    """To within rounding: of the compute type, or of activations to 8 bits."""
    prompts, images = ["Hi", "A much longer prompt", "Two", ""], [None, A, [B, C], None]
    batch = logits_of_each_step(load(tiny.Q4_K_M, kernels=kernels, dtype=dtype), prompts, images)
    for row, request in enumerate(zip(prompts, images, strict=True)):
        solo = logits_of_each_step(load(tiny.Q4_K_M, kernels=kernels, dtype=dtype), *request)
        limit = max(2e-2 if kernels == "auto" else 2e-5, 2 * torch.finfo(dtype).eps)
        assert relative_error(batch[:, row], solo[:, 0]) < limit


def test_finished_rows_leave_the_batch(pipe, work):
    pipe.register_to_config(max_length=16)
    prompts, images = ["<|image|>abcdefghi", "a", "abcdefg", "<|image|>abc"], [A, None, None, B]
    options = {"raw": True, "max_new_tokens": 20}
    solo = [afresh(pipe, prompt, image, **options)[0] for prompt, image in zip(prompts, images, strict=True)]
    assert len(set(map(len, solo))) == 4
    work.clear()
    assert afresh(pipe, prompts, images, **options) == solo
    assert sum(work[6:]) == sum(len(tokens) - 1 for tokens in solo)


def test_several_questions_encode_the_image_once(pipe, work):
    pipe("First?", A, **GREEDY)
    pipe("No image", **GREEDY)
    second = pipe("Second?", np.array(A), system="A different start", **GREEDY).sequences
    pipe(["Third?", "Fourth?"], [A, A], **GREEDY)
    assert work.count("image") == 1
    assert afresh(pipe, "Second?", A, system="A different start") == second
    assert work.count("image") == 2


def test_overlapping_streams_encode_the_image_once(pipe, work):
    streams = [pipe.stream(f"Question {index}", A, **GREEDY) for index in range(3)]
    for stream in streams:
        next(stream)
    assert work.count("image") == 1


def test_closing_an_old_stream_undoes_neither_a_reset_nor_a_later_call(pipe, work):
    first, second = pipe.stream("One", A, **GREEDY), pipe.stream("Two", A, **GREEDY)
    next(first)
    pipe.reset()
    first.close()
    next(second)
    assert work.count("image") == 2
    pipe("Three", B, **GREEDY)
    second.close()
    work.clear()
    pipe("Three", B, **GREEDY)
    assert set(work) == {1}


def test_images_that_are_out_of_sight_make_room(pipe, work):
    with budgets(images=Budget(0, 17)):
        pipe("<|image|>text" * 5, [noise_for(1, 1, seed) for seed in range(5)], raw=True, **GREEDY)
    assert work.count("image") == 5
    assert pipe._engine.worker.image_cache.pool.capacity == 128


def test_the_least_recently_used_image_goes_first(pipe, work):
    images, encoded = {name: noise_for(2, 2, seed) for seed, name in enumerate("ABC")}, ""
    with budgets(images=Budget(2 * 4 * 17, 999)), mock.patch("mllama_gguf.engine.pool._SLOT_STEP", 1):
        for name in "ABABACAB":
            work.clear()
            pipe("What?", images[name], max_new_tokens=1)
            encoded += name * work.count("image")
    assert encoded == "ABCB"


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(pipe):
    def cached(letter):
        return pipe(letter * 50, raw=True, max_new_tokens=1).stats.cached_tokens

    with budgets(text=Budget(0, 999)):  # The pool's first size, 127 slots, is all that it keeps.
        assert list(map(cached, "abacab")) == [0, 1, 50, 1, 50, 26]


def test_the_cache_grows_no_further_than_max_length_for_what_is_idle(load):
    pipe = load(max_length=500)
    for index in range(8):
        pipe(f"{index}" * 100, raw=True, max_new_tokens=1)
    assert pipe._engine.worker.kv_cache.pool.capacity == 512


def test_requests_that_do_not_stay_cached_leave_nothing(pipe):
    requests = [start(pipe, f"<|image|>{index}", B) for index in range(2)]
    for request in requests:
        request.reuses_prefix = request.stays_cached = False
    finish(pipe, *requests)
    assert pipe._engine.worker.kv_cache.pool.used == pipe._engine.worker.image_cache.pool.used == 0


def test_rows_share_an_image_and_a_prefix(pipe):
    result = pipe([f"The same start, then {index}" for index in range(8)], [B] * 8, max_new_tokens=1)
    worker, stats = pipe._engine.worker, result.stats
    assert worker.image_cache.pool.used == 4 * 17
    assert worker.kv_cache.pool.used == stats.prompt_tokens - stats.cached_tokens < stats.prompt_tokens / 2


def test_memory_grows_with_the_tokens_in_use(pipe):
    pipe("Hi", max_new_tokens=8000, logit_bias=dict.fromkeys(pipe.processor.prompter.tokenizer.stop_ids, 100))
    assert pipe._engine.worker.kv_cache.pool.capacity == 128


def test_the_same_text_with_another_image(pipe):
    first, second = (pipe("What?", image, **GREEDY).sequences for image in (A, B))
    assert first != second == afresh(pipe, "What?", B)


@pytest.mark.parametrize("new_image", [False, True])
def test_a_later_turn_costs_only_its_new_tokens(pipe, work, new_image):
    messages = [{"role": "user", "content": [{"type": "image", "image": A}, {"type": "text", "text": "One?"}]}]
    first = pipe(messages=messages, **GREEDY).stats.prompt_tokens
    content = [{"type": "image", "image": B}] * new_image + [{"type": "text", "text": "Two?" * 60}]  # The cache grows.
    messages += [{"role": "assistant", "content": "A."}, {"role": "user", "content": content}]
    work.clear()
    result = pipe(messages=messages, **GREEDY)
    assert work.count("image") == new_image
    read = sum(count for count in work if count != "image")
    assert read == result.stats.prompt_tokens - first + result.stats.new_tokens - 1
    assert result.sequences == afresh(pipe, messages=messages)


PROMPT = st.lists(st.sampled_from(["a", "bc", A, B]), max_size=4)


@settings(max_examples=15)
@given(st.lists(st.lists(PROMPT, min_size=1, max_size=3), min_size=2, max_size=4))
def test_no_history_changes_an_answer(load, calls):
    kept, fresh = load(), load()  # For F16 weights the native kernels round nothing.
    for batch in calls:
        texts = ["".join(part if isinstance(part, str) else "<|image|>" for part in parts) for parts in batch]
        images = [[part for part in parts if not isinstance(part, str)] for parts in batch]
        want = [afresh(fresh, *request, raw=True)[0] for request in zip(texts, images, strict=True)]
        assert kept(texts, images, raw=True, **GREEDY).sequences == want


def test_another_model_does_not_inherit_the_cache(pipe, load):
    pipe("What?", A, **GREEDY)
    other = load(tiny.Q4_K_M, kernels="torch")
    pipe.model = other.model
    assert pipe("What?", A, **GREEDY).sequences == afresh(other, "What?", A)


def test_an_interrupted_call_leaves_the_pipeline_usable(pipe):
    want = afresh(pipe, "What?", A)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pipe.model.blk[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pipe("Something else", B, **GREEDY)
    assert pipe("What?", A, **GREEDY).sequences == want


def test_steps_leave_nothing_in_the_threads_context(pipe):
    afresh(pipe, "Hi", A)
    before = len(contextvars.copy_context())
    afresh(pipe, "Hi", A)
    assert len(contextvars.copy_context()) == before
