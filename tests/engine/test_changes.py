"""Whatever is done to a model between questions, the answer is that of a fresh pipeline."""

import copy
import os
import random
import shutil
from contextlib import ExitStack, suppress
from unittest import mock

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter

from mllama_gguf import GGUFError, MllamaPipeline
from mllama_gguf.engine import checksums
from support import logits, noise_for, tiny
from support.engine import finish, interrupted_at, start, step, work_of
from support.speculation import text_only_draft
from support.system import posix_only

pytestmark = pytest.mark.filterwarnings("ignore:mllama_gguf is (decoding module by module|encoding images in full)")

A, B = noise_for(1, 1), noise_for(1, 2)
LETTERS = {"temperature": 0, "max_new_tokens": 2, "logprobs": 0, "logit_bias": dict.fromkeys(range(64, 90), 50)}
LONG = LETTERS | {"max_new_tokens": 8}
CHANGED = "changed during this answer"


def answer(pipe, text="What?", image=A, **options):
    return pipe(text, image, **LETTERS | options).logprobs


def fresh(pipe):
    return MllamaPipeline(**pipe.components)


def scaling(factors):
    return lambda _, __, out: out * factors[0]


@pytest.fixture(scope="module")
def swappable(load, tmp_path_factory):
    """Two adapters under our own names, which are what `hotswap_adapter` looks for."""
    folders = [tmp_path_factory.mktemp("lora") for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(load().model, config).save_pretrained(folder)
    return folders


# Hooks


@pytest.mark.parametrize(
    ("part", "how"),
    [
        ("blk.1.cross_attn_v_proj", "hook"),
        ("v.blk.0", "hook"),
        ("token_embd", "pre-hook"),
        ("blk.0.attn_v", "forward"),
        ("mm", "global hook"),
    ],
)
def test_a_hook_acts_on_every_call_and_leaves_nothing_behind(load, part, how):
    pipe, factors = load(), [2]
    module, plain = pipe.model.get_submodule(part), answer(pipe)
    register = {
        "hook": lambda: module.register_forward_hook(scaling(factors)),
        "pre-hook": lambda: module.register_forward_pre_hook(lambda _, args: (args[0] // factors[0], *args[1:])),
        "forward": lambda: mock.patch.object(module, "forward", lambda *x, own=module.forward: own(*x) * factors[0]),
        "global hook": lambda: torch.nn.modules.module.register_module_forward_hook(
            lambda each, _, out: out * factors[0] if each is module else None
        ),
    }
    with register[how]():
        first = answer(pipe)
        factors[0] = 3
        assert plain != first != answer(pipe) == answer(fresh(pipe))
        answer(pipe, "Why?", B)
    with work_of(pipe) as work:
        assert answer(pipe) == plain
    assert set(work) == {1}
    assert answer(pipe, "Why?", B) == answer(fresh(pipe), "Why?", B)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_hook_on_the_whole_model_sees_every_token_of_every_row(load, wrapped):
    pipe, seen = load(), []
    if wrapped:
        pipe.model = peft.get_peft_model(pipe.model, peft.LoraConfig(target_modules=["q_proj"])).eval()
    pipe("Hello", raw=True, max_new_tokens=1)
    pipe.model.register_forward_pre_hook(lambda _, __, given: seen.append(given["batch"].ids), with_kwargs=True)
    pipe(["Hello", "Hello"], raw=True, max_new_tokens=1)
    assert [ids.numel() for ids in seen] == [6, 6]


def test_a_hook_on_the_tower_leaves_text_its_cache(load):
    pipe = load()
    pipe.model.v.blk[0].register_forward_hook(lambda *_: None)
    assert [pipe("Hi", raw=True, max_new_tokens=1).stats.cached_tokens for _ in range(2)] == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_hook_that_comes_after_compiling_acts_too(load, thin, dynamo, whole):
    def logprob(pipe):
        return answer(pipe, "Hi", None, max_new_tokens=1)[0][0].logprob

    pipe, eager = load(thin, kernels="torch"), load(thin, kernels="torch")
    (pipe.model if whole else pipe.model.blk[2]).compile(backend="eager")
    plain = logprob(pipe)
    for each in pipe, eager:
        each.model.blk[2].ffn_down.register_forward_hook(scaling([2]))
    assert plain != pytest.approx(logprob(eager)) == logprob(pipe)


@pytest.mark.parametrize("added", [False, True])
def test_a_hook_that_comes_or_goes_ends_an_open_stream(load, added):
    pipe = load()
    want = answer(pipe)
    pipe.reset()
    hook = None if added else pipe.model.blk[0].register_forward_hook(scaling([2]))
    next(stream := pipe.stream("What?", A, **LONG))
    hook = pipe.model.blk[0].register_forward_hook(scaling([2])) if added else hook.remove()
    with hook or ExitStack(), pytest.raises(RuntimeError, match=CHANGED):
        list(stream)
    assert answer(pipe) == want


@pytest.mark.parametrize("part", ["v.blk.0", "blk.0"])
@pytest.mark.parametrize("added", [False, True])
def test_a_stream_is_not_computed_again_under_other_hooks(load, part, added):
    pipe = load()
    module = pipe.model.get_submodule(part)
    hook = None if added else module.register_forward_hook(scaling([2]))
    next(stream := pipe.stream("What?", A, **LONG))
    module.register_forward_hook(scaling([2])) if added else hook.remove()
    pipe.reset()
    with pytest.raises(RuntimeError, match=CHANGED):
        list(stream)
    assert answer(pipe) == answer(fresh(pipe))


@pytest.mark.parametrize("parts", [["v.blk.0"], ["blk.0"], ["v.blk.0", "blk.0"]], ids=str)
def test_a_stream_outlasts_a_reset_under_the_same_hooks(load, parts):
    pipe = load()
    for part in parts:
        pipe.model.get_submodule(part).register_forward_hook(scaling([2]))
    want, stream = answer(pipe, **LONG), pipe.stream("What?", A, **LONG)
    next(stream), next(stream)
    pipe.reset()
    list(stream)
    assert stream.result.logprobs == want


@pytest.mark.parametrize("image", [A, None], ids=["encoded", "none"])
def test_a_hook_on_the_tower_spares_a_stream_with_no_image_to_encode(load, image):
    pipe = load()
    want = answer(pipe, image=image, **LONG)
    next(stream := pipe.stream("What?", image, **LONG))
    pipe.model.v.blk[0].register_forward_hook(scaling([2]))
    answer(pipe, "Why?", B) if image else pipe.reset()
    list(stream)
    assert stream.result.logprobs == want


def test_a_hook_may_remove_itself(load):
    pipe = load()
    hook = pipe.model.blk[0].register_forward_hook(lambda _, __, out: hook.remove() or 2 * out)
    assert len("".join(pipe.stream("What?", A, **LONG))) == 8
    assert answer(pipe) == answer(fresh(pipe))


@pytest.mark.parametrize("added", [False, True])
def test_an_image_begins_anew_if_a_hook_comes_or_goes_halfway(load, added):
    def hook():
        return pipe.model.v.blk[0].register_forward_hook(scaling([2]))

    pipe = load()
    handle = None if added else hook()
    request = start(pipe, "<|image|>What?", A)
    step(pipe, 3)
    handle = hook() if added else handle.remove()
    finish(pipe, request)
    finish(other := fresh(pipe), want := start(other, "<|image|>What?", A))
    assert torch.equal(request.seen[0], want.seen[0])


def test_a_patched_class_is_noticed(load):
    pipe, forward = load(), torch.nn.RMSNorm.forward
    plain = answer(pipe)
    with mock.patch.object(torch.nn.RMSNorm, "forward", lambda norm, x: 2 * forward(norm, x)):
        assert plain != answer(pipe) == answer(fresh(pipe))
    assert answer(pipe) == plain


# Writes of which torch keeps no record


def lora_weights(model):
    return [weight for name, weight in model.named_parameters() if "lora_" in name]


def optimizer_step(model):
    for weight in (weights := lora_weights(model)):
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(weights, 0.05, fused=True).step()


def swap_rows(weight):
    weight.data[[-1, -2]] = weight.data[[-2, -1]]


WRITES = {
    "hotswap": lambda model, folder: hotswap_adapter(model, str(folder), "default", torch_device="cpu"),
    "fused optimizer": lambda model, _: optimizer_step(model),
    "adapter": lambda model, _: model.blk[0].attn_v.lora_B.default.weight.data.mul_(-1),
    "two rows of an adapter": lambda model, _: swap_rows(model.blk[0].attn_v.lora_A.default.weight),
    "norm": lambda model, _: model.blk[0].attn_norm.weight.data.mul_(2),
    "gate": lambda model, _: model.blk[1].cross_attn_attn_gate.data.neg_(),
    "packed matrix": lambda model, _: model.blk[0].ffn_up.weight.data.zero_(),
    "the tower's norm": lambda model, _: model.v.post_ln.weight.data.mul_(2),
}


@pytest.fixture(scope="module")
def adapted(load, swappable):
    pipe = load()
    return pipe, peft.PeftModel.from_pretrained(pipe.model, swappable[0])


@pytest.mark.parametrize(
    ("write", "streaming"), [*((write, False) for write in WRITES), *((write, True) for write in list(WRITES)[:5])]
)
def test_a_write_is_noticed(adapted, swappable, write, streaming):
    pipe, model = adapted
    before = answer(pipe)
    if streaming:
        next(stream := pipe.stream("What?", A, **LONG))
    WRITES[write](model, swappable[not streaming])
    if streaming:
        with pytest.raises(RuntimeError, match=CHANGED):
            list(stream) if write == "two rows of an adapter" else next(stream)
    assert before != answer(pipe) == answer(fresh(pipe))


@pytest.mark.parametrize("setting", ["inference mode", "offloaded"])
def test_a_write_is_noticed_wherever_the_weights_are(load, setting):
    with torch.inference_mode(setting == "inference mode"):
        pipe = load()
        if setting == "offloaded":
            pipe.enable_model_cpu_offload(device="cpu")
        before = answer(pipe)
        assert pipe("What?", A, max_new_tokens=1).stats.cached_tokens
        pipe.model.blk[0].attn_norm.weight.data.mul_(2)
        assert before != answer(pipe) == answer(fresh(pipe))


def test_a_write_during_a_call_ends_it(pipe):
    def write(_, scores):
        pipe.model.blk[0].attn_norm.weight.data.mul_(1.1)
        return scores

    with pytest.raises(RuntimeError, match=CHANGED):
        answer(pipe, logits_processor=[write])


def test_a_decoding_step_hashes_nothing_and_text_never_reads_the_tower(load):
    def hashed(tokens):
        with mock.patch.object(checksums._Memory, "checksums", autospec=True, side_effect=real) as calls:
            answer(pipe, "Hi", None, max_new_tokens=tokens)
        return calls.call_count

    pipe, real = load(), checksums._Memory.checksums
    answer(pipe, "Hi", None)
    assert hashed(1) == hashed(9) == 2
    assert pipe._engine.worker.watch._tower_values is None


def test_the_checksum_for_other_devices():
    def checksum():
        return int(checksums.weighted_sum([each.view(-1).view(torch.uint8) for each in weights]))

    weights = [torch.randn(5, 6), torch.randn(3).half()]
    sums = [checksum()]
    assert sums == [checksum()]
    for write in lambda: swap_rows(weights[0]), weights[0].neg_, weights[1][-1:].zero_:
        write()
        sums.append(checksum())
    assert len(set(sums)) == 4


# Files


CALLS = {
    "pipeline": answer,
    "generate": lambda pipe: pipe.model.generate(**pipe.processor(text="Hi"), max_new_tokens=1),
    "forward": lambda pipe: pipe.model(**pipe.processor(text="Hi")),
    "forward with an image": logits,
}


@posix_only
@pytest.mark.parametrize(
    ("length", "options"),
    [(None, {}), (100, {}), (100, {"device_map": {"": "disk"}, "device": None})],
    ids=["as long", "shorter", "offloaded"],
)
def test_a_file_that_is_written_over_is_named_by_every_call(load, tmp_path, length, options):
    os.utime(path := shutil.copy(tiny.F16, tmp_path / "m.gguf"), (0, 0))
    pipe, read, other = load(path, **options), load(path, disable_mmap=True), load()
    next(stream := pipe.stream("What?", **LONG))
    path.write_bytes(tiny.F16.read_bytes()[::-1][:length])
    for call in lambda _: next(stream), *CALLS.values(), answer:
        with pytest.raises(GGUFError, match=r"m\.gguf has changed since it was loaded"):
            call(pipe)
    assert torch.equal(logits(read), logits(other))
    pipe.model = other.model
    assert answer(pipe) == answer(other)


@posix_only
def test_so_is_a_draft_models(load, tmp_path):
    pipe = load(draft=text_only_draft(path := tmp_path / "draft.gguf"))
    path.write_bytes(b"")
    with pytest.raises(GGUFError, match=r"draft\.gguf has changed"):
        answer(pipe)


@posix_only
def test_a_file_may_be_renamed_replaced_and_deleted(load, tmp_path):
    pipe = load(path := shutil.copy(tiny.F16, tmp_path / "m.gguf"))
    want = answer(pipe)
    path.rename(tmp_path / "old.gguf")
    shutil.copy(tiny.Q4_K_M, path)
    (tmp_path / "old.gguf").unlink()
    assert answer(pipe) == answer(copy.deepcopy(pipe)) == want


# All together


@pytest.mark.parametrize("seed", range(2))
def test_no_history_of_changes_and_interrupts_changes_an_answer(load, swappable, seed):
    chance, pipe, hooks, streams, factors = random.Random(seed), load(), [], [], [2.0]
    model = peft.PeftModel.from_pretrained(pipe.model, swappable[0])
    parts = "blk.0", "blk.1.cross_attn_k_proj", "blk.2.ffn_up", "v.blk.0", "mm"
    questions = [("What?", A), ("What is it?", A), ("What?", B), ("What?", None)]

    def ask():
        question = chance.choice(questions)
        assert answer(pipe, *question) == answer(fresh(pipe), *question)

    def interrupt():
        with suppress(KeyboardInterrupt), interrupted_at(chance.randrange(6000)):
            answer(pipe, *chance.choice(questions))

    def open_stream():
        question = chance.choice(questions)
        next(stream := pipe.stream(*question, **LONG))
        streams.append((stream, answer(fresh(pipe), *question, **LONG)))

    def finish_stream():
        stream, want = streams.pop()
        try:
            list(stream)
        except RuntimeError as error:
            assert "Ask again" in str(error)
        else:
            assert stream.result.logprobs == want

    def steer():
        while streams:  # What a hook does between two tokens is its own affair.
            finish_stream()
        factors[0] = chance.uniform(0.5, 2)

    def toggle_adapter():
        if "other" in pipe.model.peft_config:
            pipe.set_adapters(chance.choice(["default", ["default", "other"]]), chance.choice([0.5, 1]))
        else:
            pipe.load_lora_weights(swappable[1], "other")

    def toggle_hook():
        if hooks:
            hooks.pop().remove()
        else:
            hooks.append(pipe.model.get_submodule(chance.choice(parts)).register_forward_hook(scaling(factors)))

    changes = [
        *[toggle_hook] * 3,
        steer,
        toggle_adapter,
        lambda: hotswap_adapter(model, str(chance.choice(swappable)), "default", torch_device="cpu"),
        lambda: optimizer_step(model),
        lambda: chance.choice(lora_weights(model)).data.mul_(1.5),
        lambda: pipe.model.get_submodule(chance.choice(["blk.0.attn_norm", "v.post_ln"])).weight.data.mul_(1.1),
    ]
    for _ in range(10):
        chance.choice([ask, interrupt, open_stream])()
        chance.choice(changes)()
        chance.choice([ask, ask, interrupt, finish_stream if streams else ask])()
    while streams:
        finish_stream()
    ask()
