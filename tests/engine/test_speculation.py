"""Speculation changes the number of passes over the weights, and nothing else."""

import copy
import itertools
import random
import warnings

import peft
import pytest
import torch

from mllama_gguf import GGUFError, MllamaPipeline
from mllama_gguf.apps.bench import Bench
from mllama_gguf.apps.cli import main
from mllama_gguf.engine.grammar import JsonGuide
from mllama_gguf.engine.pool import Budget
from mllama_gguf.engine.speculation.estimates import MAX_ROWS
from mllama_gguf.engine.speculation.lookup import Lookup
from mllama_gguf.pipeline import client_of
from support import llama, noise_for, only, tiny
from support.engine import budgets, finish, request, solo, start, step, work_of
from support.files import arrays
from support.speculation import guessing, key, row_costs, text_only_draft

A, B = noise_for(1, 1), noise_for(1, 2)
LETTERS = {"max_new_tokens": 40, "logit_bias": dict.fromkeys(range(64, 90), 50)}
ENDLESS = {"max_new_tokens": 40, "logit_bias": dict.fromkeys([258, 262, 263], -100)}
SAME_LETTER = {"max_new_tokens": 40, "temperature": 0, "logit_bias": {65: 100}}
SCHEMA = {
    "properties": {"first_name": {"type": "string", "maxLength": 4}, "is_known": {"type": "boolean"}},
    "required": ["first_name", "is_known"],
    "type": "object",
}


@pytest.fixture(autouse=True)
def cheap_rows():
    with row_costs(lambda drafted: 1 + drafted / 50):
        yield


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return text_only_draft(tmp_path_factory.mktemp("draft") / "small.gguf")


@pytest.fixture(scope="module")
def plain(load):
    return load(draft=False)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def knowing(plain, prompt, wrong=lambda index: index % 5 == 4, **options):
    """A patch under which lookup knows the answer to `prompt`, sampled with `seeded()`."""
    (made,) = client_of(plain).prepare(prompt, None, options | {"generator": seeded()})
    return guessing({key(made): client_of(plain).complete([made]).sequences[0]}, wrong)


@pytest.mark.parametrize("image", [None, B], ids=["text", "image"])
@pytest.mark.parametrize("drafter", ["lookup", "model"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.2, "top_k": 3},
        {"temperature": 0.1, "top_p": 1, "min_p": 0.2},
        {"temperature": 0.3, "repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.05},
        {"temperature": 1, "json_schema": SCHEMA, "max_new_tokens": 90},
    ],
    ids=["greedy", "top_k", "min_p", "penalties", "schema"],
)
def test_tokens_logprobs_and_random_numbers_are_those_of_plain_decoding(load, plain, small, drafter, image, options):
    pipe, options = load(draft=small if drafter == "model" else None), ENDLESS | options | {"logprobs": 3}
    generators = seeded(), seeded()
    plain.reset()
    want, got = (
        each("abc abc", image, generator=g, **options) for each, g in zip([plain, pipe], generators, strict=True)
    )
    assert (got.sequences, got.logprobs, got.finish_reasons) == (want.sequences, want.logprobs, want.finish_reasons)
    assert torch.equal(*(each.get_state() for each in generators))
    assert got.stats.accepted_tokens <= got.stats.drafted_tokens > 0 == want.stats.drafted_tokens


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_model_that_agrees_saves_most_passes(load, small, temperature):
    """On text it is the same model, and it draws the same random numbers."""
    pipe = load(draft=small)
    with work_of(pipe) as work:
        stats = pipe("Hi", temperature=temperature, **ENDLESS).stats
    assert len(work) == 40 - stats.accepted_tokens < 15
    assert sum(work[1:]) - len(work[1:]) == stats.drafted_tokens < stats.accepted_tokens + 5


def test_a_draft_model_catches_up_on_a_long_prompt_and_keeps_it(load, small):
    pipe, prompt, reads = load(draft=small), "".join(random.Random(0).choices("abcdefgh", k=600)), []
    pipe._engine.draft.register_forward_pre_hook(
        lambda _, __, given: reads.append(given["batch"].ids.numel()), with_kwargs=True
    )
    assert pipe(prompt, temperature=0, **ENDLESS).stats.accepted_tokens > 20
    assert reads[:2] == [256, 256]
    reads.clear()
    pipe(prompt + "?", temperature=0, **ENDLESS)
    assert 0 < sum(reads) < 100


CASES = [
    ("Hi", []),
    ("Start. " * 12 + "one", []),
    ("Start. " * 12 + "<|image|>?", [A]),
    ("<|image|>a<|image|>?", [B, A]),
]


@pytest.mark.parametrize("seed", range(6))
def test_random_arrivals_aborts_preemptions_and_wrong_drafts(load, small, seed):
    file, chance, started = [tiny.F16, tiny.Q4_K_M][seed % 2], random.Random(seed), []
    reference, pipe = load(file, draft=False), load(file, draft=small if seed > 3 else None)
    want = [solo(reference, *case, **ENDLESS | {"max_new_tokens": 20}) for case in CASES]
    text = Budget(chance.choice([0, 150]), chance.choice([140, 5000]))
    with (
        budgets(text=text, shared_chunk=16),
        guessing({key(each): each.answer.tokens for each in want}, lambda _: chance.random() < 0.25),
    ):
        for _ in range(10):
            case = chance.randrange(len(CASES))
            started.append((case, start(pipe, *CASES[case], **ENDLESS | {"max_new_tokens": 20})))
            if chance.random() < 0.2:
                started[-1][1].reuses_prefix = started[-1][1].stays_cached = False
            step(pipe, chance.choice([0, 3, 12, 25]))
            if chance.random() < 0.25:
                pipe._engine.abort([chance.choice(started)[1]])
            assert not pipe._engine.worker or pipe._engine.worker.kv_cache.in_use <= text.limit
        finish(pipe, *(each for _, each in started))

    for case, each in started:  # The processor saw each real token's logits once, and no others.
        assert len(each.seen) == len(each.answer.tokens)
        assert len(each.seen) == 20 or each.call.aborted.is_set()
        assert all(map(torch.equal, each.seen, want[case].seen))
    assert 0 < sum(each.accepted_tokens for _, each in started) < sum(each.drafted_tokens for _, each in started)
    cache = pipe._engine.worker.kv_cache
    assert (cache.in_use, cache.pool.used) == (0, len(cache._idle))


def test_the_prefix_cache_has_accepted_tokens_and_no_others(load):
    pipe, says_abc = load(), [lambda ids, scores: only(64 + ids.shape[1] - 3, scores)]
    first = request(pipe, "Hi", logits_processor=says_abc, max_new_tokens=20, stop="f")
    with guessing({key(first): list(range(64, 84))}, lambda _: False):
        pipe._engine.add([first])
        finish(pipe, first)
    assert (first.answer.text, first.accepted_tokens) == ("abcde", 2)
    assert first.drafted_tokens > 5
    assert pipe("Hiabcdefghijk", raw=True, max_new_tokens=1).stats.cached_tokens == len("_Hiabcde")


@pytest.mark.parametrize("shared", ["generator", "global generator", "processor"])
@pytest.mark.parametrize("running", [1, 2, 3])
def test_rows_that_share_a_state_use_it_in_the_same_order(load, shared, running):
    def ask(pipe):
        torch.manual_seed(1)
        pipe._engine.max_running, calls = running, itertools.count()
        options = {
            "generator": {"generator": [one := seeded(), seeded(1), one]},
            "global generator": {},
            "processor": {"temperature": 0, "logits_processor": [lambda _, scores: only(next(calls) // 9, scores)]},
        }[shared]
        return pipe(["a", "b", "c"], max_new_tokens=24, logit_bias={65: 100, 66: 99}, **options)

    got = ask(load())
    assert got.sequences == ask(load(draft=False)).sequences
    assert got.stats.accepted_tokens or running > 1


def test_independent_rows_speculate_together(load, plain):
    got, want = (each(["a", "b", "c"], **SAME_LETTER) for each in (load(), plain))
    assert got.sequences == want.sequences
    assert got.stats.accepted_tokens > 60


def test_streams_draw_no_further_than_they_are_read(load):
    def read(pipe):
        options = {"generator": (generator := seeded()), "max_new_tokens": 60, "logit_bias": {65: 100, 66: 98}}
        with pipe.stream("a", **options) as first, pipe.stream("b", **options) as second:
            turns = [first] * 15 + [second] * 15 + [first, second, second] * 4
            text = "".join(map(next, turns))
            accepted = sum(each.accepted_tokens for each in pipe._engine._requests)
        return text, generator.get_state().tolist(), accepted

    (*got, accepted), (*want, _) = read(load()), read(load(draft=False))
    assert got == want
    assert accepted > 5


@pytest.mark.parametrize("limit", [{"max_new_tokens": 7}, {"max_new_tokens": 99}])
def test_no_token_is_drafted_past_a_limit(load, limit):
    pipe, positions = load(max_length=20), []
    pipe.model.register_forward_pre_hook(
        lambda _, __, given: positions.append(int(given["batch"].positions.max())), with_kwargs=True
    )
    result = pipe("Hi", raw=True, **SAME_LETTER | limit)
    assert result.texts == ["b" * min(limit["max_new_tokens"], 17)]
    assert result.stats.accepted_tokens
    assert max(positions) == 3 + len(result.texts[0]) - 2


@pytest.mark.parametrize(
    "where",
    [
        "mllama_gguf.engine.speculation.lookahead.Lookahead.accept",
        "mllama_gguf.engine.speculation.lookahead.Lookahead.keep",
        "mllama_gguf.engine.kv_cache.KVCache.release",
        "mllama_gguf.engine.worker.sample",
        "mllama_gguf.engine.answer.Answer.add",
    ],
)
def test_ctrl_c_in_another_caller_changes_nothing(load, plain, small, monkeypatch, where):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    pipe, want = load(draft=small), solo(plain, "Hi", **ENDLESS).answer.tokens
    other = start(pipe, "Hi", **ENDLESS)
    step(pipe, 5)
    assert other.accepted_tokens
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(where, interrupt)
        step(pipe, 20)
    assert finish(pipe, other) == [want]


@pytest.mark.parametrize("fault", ["nan", "error"])
def test_a_drafted_token_that_breaks_the_model_does_not_break_the_answer(load, plain, fault):
    pipe, options, drafted = load(), LETTERS | {"logit_bias": dict.fromkeys(range(64, 90, 2), 50)}, []

    def embed(_, args, out):
        poisoned = (args[0] % 2 == 1) & (args[0].shape[1] == 1)  # The answer has only even tokens.
        drafted.append(poisoned.any())
        if fault == "error" and poisoned.any():
            raise ZeroDivisionError
        return out.masked_fill(poisoned[..., None], torch.nan)

    pipe.model.token_embd.register_forward_hook(embed)
    with knowing(plain, "Hi", **options):
        assert pipe("Hi", generator=seeded(), **options).texts == plain("Hi", generator=seeded(), **options).texts
    assert any(drafted)


def test_a_schemas_own_text_takes_few_passes(load):
    pipe = load()
    with work_of(pipe) as work:
        result = pipe("Hi", json_schema={"const": "The quick brown fox jumps over a lazy dog"})
    assert result.texts == ['"The quick brown fox jumps over a lazy dog"']
    assert len(work) < 10


def test_a_grammar_rolls_back_and_leaves_its_original_alone(plain):
    tokenizer = client_of(plain).prompter.tokenizer
    guide, start = JsonGuide(SCHEMA, tokenizer), tokenizer.encode('{"first_name": "')
    want, fork = guide.ruled_out(start, 264), guide.fork()
    assert fork.forced(start) is None
    assert fork.forced(start + tokenizer.encode('Al", "is_')) == tokenizer.encode("k")[0]
    assert [fork.likely(each) for each in (start[:-2], start)] == [tokenizer.encode(" ")[0], None]
    assert not fork.allows(start + tokenizer.encode("Anna"), tokenizer.encode("b")[0])
    assert torch.equal(guide.ruled_out(start, 264), want)
    assert torch.equal(fork.ruled_out(start, 264), want)


@pytest.mark.parametrize(
    ("text", "draft", "want"), [("ab1 b2 ab", "", "1"), ("b1 b2 b", "", "2"), ("xy", "zy", "z"), ("abc", "", None)]
)
def test_lookup_takes_the_longest_match_and_then_the_latest(plain, text, draft, want):
    encode = client_of(plain).prompter.tokenizer.encode
    guess = Lookup(request(plain, text)).guess(encode(draft))
    assert (guess and [guess.token]) == (want and encode(want))


def test_the_image_token_is_never_drafted(load):
    pipe, ids = load(), []
    pipe.model.token_embd.register_forward_pre_hook(lambda _, args: ids.extend(args[0].flatten().tolist()))
    pipe("bb<|image|>", A, raw=True, **SAME_LETTER)
    pipe("bbb<|image|>", A, raw=True, **SAME_LETTER)
    assert ids.count(client_of(pipe).prompter.tokenizer.image_id) == 2


@pytest.mark.parametrize(
    ("row_cost", "wrong", "least", "most"), [(0.1, 0, 150, 200), (0.1, 1, 0, 0), (1, 0.2, 0, 15)], ids=str
)
def test_drafts_follow_what_is_accepted_and_what_rows_cost(load, plain, row_cost, wrong, least, most):
    pipe, options, chance = load(), LETTERS | {"max_new_tokens": 200}, random.Random(0)
    with (
        row_costs(lambda drafted: 1 + row_cost * drafted),
        knowing(plain, "Hi", lambda _: chance.random() < wrong, **options),
        work_of(pipe) as work,
    ):
        stats = pipe("Hi", generator=seeded(), **options).stats
    assert least <= stats.accepted_tokens <= most
    assert max(work[1:]) <= MAX_ROWS
    assert least or set(work[-50:]) == {1}


def test_a_large_batch_is_left_alone(load):
    assert load()(list("abcdefghijklmnop"), **SAME_LETTER | {"max_new_tokens": 10}).stats.drafted_tokens == 0


def hooked(pipe):
    pipe.model.blk[2].ffn_up.register_forward_hook(lambda *_: None)
    return pipe


def with_a_hook_for_hidden_states(pipe):
    pipe.model.output_norm.register_forward_hook(lambda *_: None)
    return pipe


def with_an_embedding_lora(pipe):
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["token_embd"]), pipe.model).eval()
    return pipe


@pytest.mark.filterwarnings("ignore:mllama_gguf is decoding module by module")
@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"kernels": "torch"}, copy.copy),
        ({"dtype": torch.bfloat16}, copy.copy),
        *(({}, change) for change in (hooked, with_a_hook_for_hidden_states, with_an_embedding_lora)),
    ],
    ids=["torch", "bfloat16", "hook", "last hook", "embedding"],
)
def test_where_it_is_not_exact_it_is_off_unless_asked_for_and_then_says_so_once(load, options, change):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert change(load(**options))("Hi", **SAME_LETTER).stats.drafted_tokens == 0
        assert not any("Speculative" in str(each.message) for each in caught)
        assert change(load(**options, draft="lookup"))("Hi", **SAME_LETTER).stats.accepted_tokens > 20
    assert sum("Speculative decoding can change" in str(each.message) for each in caught) == 1


def test_a_draft_with_another_vocabulary_is_refused_before_any_weight_is_read(load, tmp_path, monkeypatch):
    llama.make(other := tmp_path / "other.gguf")
    swapped = text_only_draft(tmp_path / "swapped.gguf", lambda tokens: [*tokens[:64], "b", "a", *tokens[66:]])
    monkeypatch.setattr("mllama_gguf.mllama.model.fill", None)
    with pytest.raises(GGUFError, match=r"other.gguf: this draft has another vocabulary than .*tiny-f16.gguf"):
        load(draft=other)
    with pytest.raises(GGUFError, match="token 64 is 'b' here, and 'a' there"):
        load(draft=swapped)


def test_a_draft_may_name_its_control_tokens_otherwise(load, tmp_path):
    renamed = text_only_draft(tmp_path / "m.gguf", lambda tokens: [*tokens[:259], "<|reserved|>", *tokens[260:]])
    assert load(draft=renamed)("Hi", temperature=0, **ENDLESS).stats.accepted_tokens > 20


def test_a_damaged_draft_model_says_so_and_changes_nothing(load, plain, tmp_path):
    damaged = text_only_draft(
        tmp_path / "m.gguf", tensors={"output.weight": arrays(tiny.F16)["output.weight"] * torch.nan}
    )
    with pytest.warns(UserWarning, match="draft model's logits are not finite"):
        assert load(draft=damaged)("Hi", temperature=0, **ENDLESS).texts == plain("Hi", temperature=0, **ENDLESS).texts


@pytest.mark.parametrize("draft", [True, 0, "", ["lookup"]], ids=repr)
def test_a_bad_draft_is_refused_before_the_model_is_looked_for(load, draft):
    with pytest.raises(ValueError, match="draft must be a model's source, 'lookup' or False"):
        load("absent.gguf", draft=draft)


def test_a_draft_is_not_saved_and_follows_every_other_way_to_a_pipeline(load, plain, small, tmp_path):
    pipe = load(draft=small)
    pipe.save_pretrained(tmp_path / "with")
    plain.save_pretrained(tmp_path / "without")
    assert (tmp_path / "with/model_index.json").read_text() == (tmp_path / "without/model_index.json").read_text()
    loaded = [
        MllamaPipeline.from_pretrained(tmp_path / "with", device="cpu", draft=small, model=model)
        for model in (None, plain.model)
    ]
    for each in *loaded, copy.deepcopy(pipe), MllamaPipeline.from_pipe(pipe):
        assert each("Hi", temperature=1, **ENDLESS).stats.accepted_tokens > 20
    other = copy.copy(plain.processor)
    assert MllamaPipeline.from_pipe(plain, processor=other)("Hi", **SAME_LETTER).stats.drafted_tokens == 0
    with pytest.warns(UserWarning, match="draft model is left out"):
        MllamaPipeline.from_pipe(pipe, processor=other)


def test_the_flags(small, capsys):
    def run(*flags):
        sampling = "--temperature", "0", "--max-new-tokens", "30", "--logit-bias", '{"65": 100}'
        assert main(["generate", str(tiny.F16), "--prompt", "Hi", *sampling, *flags]) == 0
        out, err = capsys.readouterr()
        assert out == "b" * 30 + "\n"
        return "drafted tokens were accepted" in err

    assert [run(), run("--draft", "lookup"), run("--draft", str(small)), run("--no-draft")] == [True, True, True, False]


def test_the_benchmark_speculates_only_if_asked(load, monkeypatch):
    monkeypatch.setattr("mllama_gguf.engine.sampling.draw", lambda *_: torch.tensor(65))
    assert Bench(load()).decode().drafted_tokens == 0 < Bench(load(draft="lookup")).decode().accepted_tokens
