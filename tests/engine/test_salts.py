"""Under a cache salt, a caller learns nothing of another's text short of guessing a whole message."""

import string

import pytest
import torch

from mllama_gguf.engine.speculation.estimates import Acceptance
from mllama_gguf.pipeline import client_of
from support import noise_for, only, tiny
from support.engine import budgets, finish, start, step, work_of
from support.speculation import row_costs, text_only_draft

A = noise_for(1, 1)
START, END = "<|start_header_id|>", "<|eot_id|>"
ANSWER = f"{START}assistant<|end_header_id|>\n\n"


def turn(text):
    return f"{START}user<|end_header_id|>\n\n{text}{END}{ANSWER}"


@pytest.fixture(scope="module")
def shared(load):
    return load(tiny.Q4_K_M, draft=False)


@pytest.fixture
def pipe(shared):
    shared.reset()
    return shared


def saying(pipe, text):
    """Keywords under which the answer is `text`."""
    tokens = iter(client_of(pipe).prompter.tokenizer.encode_raw(text))
    return {"logits_processor": [lambda _, scores: only(next(tokens), scores)], "max_new_tokens": 99}


def ask(pipe, text, images=None, salt="", **options):
    finish(pipe, request := start(pipe, text, images, salt=salt, **{"max_new_tokens": 1} | options))
    assert request.error is None
    return request


def cost(pipe, *args, **options):
    """All that could tell a caller something: its count, the model's work, and the memory that it takes."""
    before = pipe._engine.worker.kv_cache.pool.used if pipe._engine.worker else 0
    with work_of(pipe) as work:
        cached = ask(pipe, *args, **options).cached_tokens
    return cached, work, pipe._engine.worker.kv_cache.pool.used - before


@pytest.mark.parametrize("form", [turn, str, lambda text: turn("Hi") + text], ids=["chat", "raw", "continued"])
@pytest.mark.parametrize("ending", ["", "#", END])
def test_a_right_guess_at_the_start_of_a_message_costs_what_a_wrong_one_does(pipe, form, ending):
    ask(pipe, form("My code is 4711."))
    wrong, *others = (cost(pipe, form(f"My code is {guess}{ending}")) for guess in ("999", "471", "479"))
    assert others == [wrong, wrong]


def test_nor_does_it_help_to_send_the_guess_first(pipe):
    def after(guess):
        pipe.reset()
        ask(pipe, f"My code is {guess}", **saying(pipe, f"1{END}"))
        return cost(pipe, "My code is 4711.")

    assert after("47") == after("99")


@pytest.mark.parametrize("ending", ["", END])
def test_nor_can_an_answer_be_guessed_by_parts(pipe, ending):
    ask(pipe, turn("The code?"), **saying(pipe, f"It is 4711.{END}"))
    assert cost(pipe, f"{turn('The code?')}It is 47{ending}") == cost(pipe, f"{turn('The code?')}It is 99{ending}")
    right, wrong = (cost(pipe, turn("The code?"), **saying(pipe, f"It is {each}{END}")) for each in ("471", "999"))
    assert right == wrong


def test_nor_while_the_other_request_runs(pipe):
    def beside(guess):
        pipe.reset()
        with budgets(chunk=4, shared_chunk=4):
            other = start(pipe, "My code is 4711, and I keep it safe.", salt="", max_new_tokens=1)
            step(pipe, 4)
            own = start(pipe, f"My code is {guess}##", salt="", max_new_tokens=1)
            finish(pipe, other, own)
        return own.cached_tokens, other.cached_tokens, pipe._engine.worker.kv_cache.pool.used

    assert beside("4711") == beside("9999")


@pytest.mark.parametrize(("first", "second"), [("a", "b"), (None, ""), ("", None), ("a", "\ud800")])
def test_only_equal_salts_share_tokens_and_images(pipe, first, second):
    question = turn("<|image|>What?")
    anew = cost(pipe, question, A, salt=first)
    assert cost(pipe, question, A, salt=second) == anew
    assert cost(pipe, question, A, salt=second)[1] == [1]
    assert "image" not in cost(pipe, turn("<|image|>Why?"), A, salt=second)[1]


def test_requests_that_run_together_share_an_image_only_under_one_salt(pipe):
    with work_of(pipe) as work:
        finish(pipe, *(start(pipe, "<|image|>What?", A, salt=salt) for salt in "aba"))
    assert work.count("image") == 2


@pytest.mark.parametrize(
    ("said", "options", "quoted"),
    [
        (f"Red.{END}", {}, "Red."),
        ("Red.", {"max_new_tokens": 3}, "Red"),
        ("Red##", {"stop": "##"}, "Red"),
        (f"Red\n\n{END}", {}, "Red"),
    ],
    ids=["ended", "cut", "stopped", "trimmed"],
)
def test_a_next_turn_costs_what_it_does_without_a_salt(pipe, said, options, quoted):
    def conversation(salt):
        text, results = turn("<|image|>What?"), []
        for question in "ABC":
            request = ask(pipe, text, A, salt=salt, **saying(pipe, said) | options)
            results.append((request.cached_tokens, request.seen[0].tolist()))
            text += quoted + END + turn(question)
        return results

    salted = conversation("")
    assert salted == conversation(None)
    assert 0 == salted[0][0] < salted[1][0] < salted[2][0]


@pytest.mark.parametrize("text", ["Once upon", turn("A story") + "Once upon"], ids=["raw", "continued"])
def test_an_answer_that_was_cut_goes_on_from_the_cache(pipe, text):
    for _ in range(3):
        request = ask(pipe, text, **saying(pipe, " a time") | {"max_new_tokens": 7})
        text += request.answer.text
    assert request.cached_tokens == len(request.prompt.ids) - 1


def test_each_of_several_answers_has_its_next_turn(pipe):
    requests = [start(pipe, turn("Pick"), salt="", **saying(pipe, f"I take {each}{END}")) for each in "aab"]
    finish(pipe, *requests)
    length = len(requests[0].prompt.ids)
    assert [request.cached_tokens for request in requests] == [0, length - 1, length - 1]
    for each in "ab":
        assert ask(pipe, f"{turn('Pick')}I take {each}{END}{turn('Why?')}").cached_tokens == length + len("I take a")


def test_answers_to_one_raw_prompt_share_it(pipe):
    client = client_of(pipe)
    prompt = client.prompter.from_raw(string.ascii_letters, [])
    stats = client.complete(client.requests([prompt] * 3, {"max_new_tokens": 2}, cache_salt="")).stats
    assert stats.cached_tokens == 2 * (len(prompt.ids) - 1)


def test_an_equal_answer_neither_displaces_a_cached_one_nor_is_hidden_by_an_evicted_one(pipe):
    def first_turn():
        return ask(pipe, turn("Hi"), **saying(pipe, f"Hello{END}"))

    second = f"{turn('Hi')}Hello{END}{turn('Why?')}"
    first_turn(), ask(pipe, second), first_turn()
    assert cost(pipe, second)[1] == [1]
    while pipe._engine.worker.kv_cache._evict():
        pass
    length = first_turn().length
    assert ask(pipe, second).cached_tokens == length - 1


def test_the_oldest_answers_are_forgotten(pipe, monkeypatch):
    monkeypatch.setattr("mllama_gguf.engine.scopes._REMEMBERED_TOKENS", 10)
    for letter in "abc":
        ask(pipe, letter, **saying(pipe, "xyz") | {"max_new_tokens": 3})
    assert [ask(pipe, f"{letter}xyz{END}").cached_tokens for letter in "ca"] == [4, 0]


def test_a_draft_model_tells_nothing_either(load, tmp_path):
    def drafting(text, salt=""):
        reads.clear()
        ask(pipe, text, A, salt=salt, max_new_tokens=8, temperature=0, logit_bias={65: 100})
        return reads[0]

    pipe, reads = load(draft=text_only_draft(tmp_path / "draft.gguf")), []
    pipe._engine.draft.register_forward_pre_hook(
        lambda _, __, given: reads.append(given["batch"].ids.numel()), with_kwargs=True
    )
    with row_costs(lambda drafted: 1):
        ask(pipe, "Warm up", max_new_tokens=4, logit_bias={65: 100})
        whole = drafting("<|image|>My code is 4711.")
        assert drafting("<|image|>My code is 4712.") == drafting("<|image|>My code is 4711.", salt="other") == whole
        assert drafting("<|image|>My code is 4711.") < 4
    assert vars(pipe._engine.worker.speculator._planner._acceptance) == vars(Acceptance())


def test_a_salt_changes_no_answer(pipe):
    want, got = (ask(pipe, turn("<|image|>What?"), A, salt=salt, max_new_tokens=5).seen for salt in (None, ""))
    assert torch.equal(torch.stack(got), torch.stack(want))


def test_a_new_chat_with_the_same_opening_leaves_a_long_one_cached(pipe):
    long = f"{turn('Hi')}Hello{END}{turn('Why?')}"
    ask(pipe, long), ask(pipe, turn("Hi"), **saying(pipe, f"Hello{END}"))
    assert cost(pipe, long)[1] == [1]
