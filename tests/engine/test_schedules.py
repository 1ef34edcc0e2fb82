"""Requests that come and go: on the CPU kernels, nothing changes a bit of another's logits."""

import random

import pytest
import torch

from mllama_gguf.engine.pool import Budget
from support import noise_for, only, relative_error, threads, tiny
from support.engine import budgets, finish, solo, start, step, work_of

A, B, C = noise_for(1, 1), noise_for(2, 2), noise_for(1, 2, seed=1)
SHARED = "The same long start. " * 5  # More than one of the attention kernel's blocks of keys.
CASES = [
    ("", []),
    ("Hi", []),
    (SHARED + "one", []),
    (SHARED + "two", []),
    (SHARED + "<|image|>What?", [A]),
    (SHARED + "<|image|>What?", [B]),
    ("<|image|>What?", [A]),
    ("<|image|>Why not?", [A]),
    ("<|image|>a<|image|><|image|>Which?", [B, C, A]),
]
TILE = 17  # Tokens, in the tiny model.


def options(case):
    return {"seed": case, "max_new_tokens": 4 + 3 * case, "repetition_penalty": 1 + case % 2}


@pytest.fixture(scope="module", params=[tiny.Q4_K_M, tiny.F16], ids=["Q4_K_M", "F16"])
def alone(load, request):
    pipe = load(request.param)
    return pipe, [solo(pipe, *CASES[case], **options(case)).seen for case in range(len(CASES))]


@pytest.mark.parametrize("seed", range(6))
def test_random_arrivals_aborts_and_evictions(alone, seed):
    (pipe, want), chance, started = alone, random.Random(seed), []
    text = Budget(chance.choice([0, 150]), chance.choice([170, 230, 5000]))
    images = Budget(chance.choice([0, 5 * TILE]), chance.choice([5, 50]) * TILE)
    pipe.reset()
    with (
        budgets(text=text, images=images, chunk=chance.choice([1, 37, 256]), shared_chunk=chance.choice([5, 16])),
        threads(chance.choice([1, 3])),
    ):
        for _ in range(14):
            case = chance.randrange(len(CASES))
            started.append((case, start(pipe, *CASES[case], **options(case))))
            if chance.random() < 0.2:  # As the captioner's are.
                started[-1][1].reuses_prefix = started[-1][1].stays_cached = False
            step(pipe, chance.choice([0, 1, 4, 12]))
            if chance.random() < 0.25:
                pipe._engine.abort([chance.choice(started)[1]])
            if chance.random() < 0.1:
                pipe._engine._drop_worker()
            assert not pipe._engine.worker or pipe._engine.worker.kv_cache.in_use <= text.limit
        finish(pipe, *(request for _, request in started))

    for case, request in started:
        assert request.error is None
        assert len(request.seen) == len(want[case]) or request.call.aborted.is_set()
        assert all(map(torch.equal, request.seen, want[case]))
    if worker := pipe._engine.worker:  # No slot is lost.
        assert worker.kv_cache.in_use == 0
        assert worker.kv_cache.pool.used == len(worker.kv_cache._idle)
        assert not any(image.users for image in worker.image_cache._images.values())


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_answers_that_outgrow_the_budget_wait_and_are_recomputed(load, kernels):
    pipe, never_ends = load(kernels=kernels), {"max_new_tokens": 60, "top_k": 5}
    never_ends["logit_bias"] = dict.fromkeys(pipe.processor.prompter.tokenizer.stop_ids, -100)
    want = [solo(pipe, f"{index}<|image|>", A, **never_ends).seen for index in range(3)]
    with budgets(text=Budget(0, 70)), work_of(pipe) as work:
        requests = [start(pipe, f"{index}<|image|>", A, **never_ends) for index in range(3)]
        finish(pipe, *requests)
    assert pipe._engine.worker.kv_cache.pool.capacity == 128
    assert sum(count for count in work if count != "image") > 1 + 3 * (2 + 59)  # Each token once, and one start.
    for request, logits in zip(requests, want, strict=True):
        error = relative_error(torch.stack(request.seen), torch.stack(logits))
        assert error == 0 if kernels == "auto" else error < 2e-5


def test_with_block_formats_a_next_turn_has_the_same_bits_too(load):
    pipe, says_abc = load(tiny.Q4_K_M), [lambda ids, scores: only(64 + ids.shape[1] - 4, scores)]
    want = solo(pipe, "<|image|>Hiabc and?", A).seen
    finish(pipe, first := start(pipe, "<|image|>Hi", A, logits_processor=says_abc, max_new_tokens=4))
    finish(pipe, second := start(pipe, "<|image|>Hiabc and?", A))
    assert (first.answer.text, second.cached_tokens) == ("abcd", 7)
    assert torch.equal(torch.stack(second.seen), torch.stack(want))


def test_a_short_request_passes_an_image_and_a_long_prompt(load):
    pipe = load()
    with budgets(chunk=16, shared_chunk=8):
        image, long = start(pipe, "<|image|>What?", B), start(pipe, "long " * 60)
        step(pipe, 2)
        with work_of(pipe) as work:
            short = start(pipe, "Hi")
            pipe._engine.run_until(lambda: short.answer.tokens)
        assert not long.answer.tokens
        assert max(count for count in work if count != "image") <= 8
        assert list(map(len, finish(pipe, image, long, short))) == [6, 6, 6]


def test_short_prompts_that_keep_coming_do_not_starve_a_long_one(load):
    pipe = load()
    with budgets(chunk=8, shared_chunk=8):
        long = start(pipe, "x" * 79, max_new_tokens=1)
        for index in range(20):
            start(pipe, f"{index}", max_new_tokens=1)
            step(pipe)
    assert long.done


def test_answers_flow_while_an_image_is_encoded_and_an_abort_ends_it_within_a_part(load):
    pipe, layers = load(), []
    talking = start(pipe, "Hi", max_new_tokens=200, temperature=0, logit_bias={65: 100})
    step(pipe)
    for layer in [*pipe.model.v.blk, *pipe.model.v.global_blk]:
        layer.register_forward_hook(lambda *_: layers.append(len(talking.answer.tokens)))
    looking = start(pipe, "<|image|>What?", B)
    pipe._engine.run_until(lambda: len(layers) == 2)
    pipe._engine.abort([looking])
    step(pipe, 5)
    assert len(layers) == 2
    assert layers[0] < layers[1]
    assert not pipe._engine.worker.image_cache._images


def test_an_image_goes_on_for_the_request_that_stays(load):
    pipe = load()
    want = solo(pipe, "<|image|>Two?", B).answer.tokens
    with work_of(pipe) as work:
        leaving, staying = start(pipe, "<|image|>One?", B), start(pipe, "<|image|>Two?", B)
        step(pipe, 2)
        pipe._engine.abort([leaving])
        assert finish(pipe, staying) == [want]
    assert work.count("image") == 1


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("fault", ["nan", "processor", "no token", "model"])
def test_one_failure_ends_only_its_request(load, kernels, fault):
    pipe = load(kernels=kernels)
    want, (poison,) = (
        solo(pipe, "Shared start, then well").answer.tokens,
        pipe.processor.prompter.tokenizer.encode("~"),
    )

    def embed(_, args, out):
        if fault == "model" and (args[0] == poison).any():
            raise ZeroDivisionError
        return out.masked_fill((args[0] == poison)[..., None] & (fault == "nan"), torch.nan)

    def spoil(ids, scores):
        if ids[0, -1] == poison and fault == "processor":
            raise ZeroDivisionError
        return scores - torch.inf if ids[0, -1] == poison and fault == "no token" else only(poison, scores)

    pipe.model.token_embd.register_forward_hook(embed)
    in_prompt = start(pipe, "Shared start, then ~", logits_processor=[spoil])
    step(pipe)
    well, in_answer = (
        start(pipe, "Shared start, then well"),
        start(pipe, "Shared start, then worse!", logits_processor=[spoil]),
    )
    assert finish(pipe, well, in_prompt, in_answer)[0] == want
    kind = {"nan": FloatingPointError, "no token": ValueError}.get(fault, ZeroDivisionError)
    assert (well.error, isinstance(in_prompt.error, kind), isinstance(in_answer.error, kind)) == (None, True, True)


def test_running_out_of_memory_together_fails_none(load):
    pipe = load()
    want = [solo(pipe, text).answer.tokens for text in "abcd"]

    def fail(_, args):
        if len(args[0]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    pipe.model.token_embd.register_forward_pre_hook(fail)
    with pytest.warns(UserWarning, match="fewer requests at once"):
        assert finish(pipe, *(start(pipe, text) for text in "abcd")) == want


def test_batching_returns_once_the_request_that_ran_out_of_memory_has_failed(load):
    pipe = load()

    def fail(_, args):
        if args[0].shape[1] > 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    pipe.model.token_embd.register_forward_pre_hook(fail)
    next(stream := pipe.stream("Hi", raw=True, logit_bias={65: 100}))  # So the engine is never idle.
    with stream, pytest.warns(UserWarning, match="fewer requests"), work_of(pipe) as work:
        with pytest.raises(torch.OutOfMemoryError):
            pipe("x" * 30, raw=True)
        pipe(list("abcd"), raw=True, max_new_tokens=3, logit_bias={65: 100})
    assert work[-1] == 4


@pytest.mark.parametrize(
    "where", ["kv_cache.KVCache.acquire", "image_cache.ImageCache.store", "worker.sample", "answer.Answer.add"]
)
def test_ctrl_c_in_one_caller_spoils_no_other(load, monkeypatch, where):
    pipe = load()
    want = solo(pipe, "<|image|>Hi", A).answer.tokens
    other = start(pipe, "<|image|>Hi", A)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"mllama_gguf.engine.{where}", interrupt)
        pipe("<|image|>Mine", A, raw=True)
    assert finish(pipe, other) == [want]
