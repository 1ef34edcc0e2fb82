"""logprobs, biases, processors, continuing a message, and progress, through the pipeline."""

import itertools
from unittest import mock

import pytest
import transformers

from mllama_gguf.apps.cli import main
from mllama_gguf.pipeline import client_of
from support import noise_for, tiny
from support.engine import budgets
from support.scenes import QUESTION, scene

IMAGE = noise_for(1, 2)


def test_logprobs_are_the_models_own(pipe, oracles):
    text = "<|begin_of_text|><|image|>Hello"
    shaping = {"temperature": 2.0, "repetition_penalty": 1.5, "logit_bias": {"70": 100}, "max_new_tokens": 3}
    result = pipe([text, "Hi"], [IMAGE, None], raw=True, logprobs=4, **shaping)
    want = tiny.oracle_logits(oracles[tiny.F16], text + "gg", [IMAGE]).squeeze(0)[-3:].log_softmax(-1)
    assert list(map(len, result.logprobs)) == [3, 3]
    for step, row in zip(result.logprobs[0], want, strict=True):
        assert (step.id, step.text, step.logprob) == (70, "g", pytest.approx(float(row[70]), abs=1e-4))
        assert [token for token, _ in step.top] == row.topk(4).indices.tolist()
        assert [logprob for _, logprob in step.top] == pytest.approx(row.topk(4).values.tolist(), abs=1e-4)
    assert pipe("Hi", logprobs=0, max_new_tokens=1).logprobs[0][0].top == []
    assert pipe("Hi", max_new_tokens=1).logprobs is None


def test_penalties_follow_openais_formula(pipe):
    def text(**penalty):
        return pipe("Hi", temperature=0, max_new_tokens=4, logit_bias={64: 100, 65: 60}, **penalty).texts[0]

    assert (text(), text(presence_penalty=55), text(frequency_penalty=27)) == ("aaaa", "abaa", "aaba")


def test_transformers_processors_work_with_an_image(pipe):
    greedy = {"temperature": 0, "max_new_tokens": 8}
    theirs = transformers.LogitsProcessorList([transformers.RepetitionPenaltyLogitsProcessor(0.5)])
    want = pipe("What?", IMAGE, repetition_penalty=0.5, **greedy).sequences
    assert (
        pipe("What?", IMAGE, logits_processor=theirs, **greedy).sequences
        == want
        != pipe("What?", IMAGE, **greedy).sequences
    )


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_an_infinite_score_forces_its_token(pipe, temperature):
    forcing = [transformers.SequenceBiasLogitsProcessor([[[65], float("inf")]])]
    assert pipe("Hi", logits_processor=forcing, temperature=temperature, max_new_tokens=2).sequences == [[65, 65]]


def test_a_processor_that_writes_in_place_leaves_the_logprobs_alone(pipe):
    plain = pipe("Hi", logprobs=1, max_new_tokens=1).logprobs[0][0].top
    pipe.reset()
    changed = pipe("Hi", logprobs=1, max_new_tokens=1, logits_processor=[lambda _, scores: scores.neg_()])
    assert changed.logprobs[0][0].top == plain


def test_continuing_the_final_message(demo):
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "A green"}]
    result = demo(messages=messages, image=scene("green triangle"), continue_final_message=True, temperature=0)
    assert result.texts == [" triangle."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprobs": 21}, "0 to 20"),
        ({"logprobs": True}, "0 to 20"),
        ({"logit_bias": {"cat": 1}}, "token ids"),
        ({"logit_bias": {10**6: 1}}, "outside the vocabulary"),
        ({"logit_bias": {1: float("nan")}}, "numbers up to 100"),
        ({"logit_bias": [1]}, "must map"),
        ({"presence_penalty": "high"}, "presence_penalty"),
        ({"logits_processor": [3]}, "callables"),
        ({"logits_processor": [lambda *_: None]}, "must return scores"),
        ({"continue_final_message": True}, "needs messages"),
        (
            {"prompt": None, "messages": [{"role": "user", "content": "Hi"}], "continue_final_message": True},
            "assistant",
        ),
        ({"continue_final_message": True, "json_schema": {}}, "cannot continue"),
    ],
)
def test_bad_keywords_are_named(pipe, options, message):
    with pytest.raises(ValueError, match=message):
        pipe(**{"prompt": "Hi"} | options)


def test_the_flags(capsys):
    flags = "--logit-bias", '{"64": 100, "65": 60}', "--presence-penalty", "55", "--temperature", "0", "--logprobs", "2"
    assert main(["generate", str(tiny.F16), "--prompt", "Hi", "--max-new-tokens", "3", *flags]) == 0
    out, err = capsys.readouterr()
    assert out == "aba\n"
    assert [line.split()[1:3] for line in err.splitlines()[:2]] == [['"a"', "(64)"], ['"b"', "(65)"]]


@pytest.mark.parametrize("precision", ["auto", "full"])
def test_the_time_left_counts_down(load, precision):
    """On a clock that gives each step one second."""
    pipe, seen = load(vision_precision=precision), []
    client = client_of(pipe)
    with budgets(chunk=20), mock.patch("mllama_gguf.engine.worker.time") as clock:
        clock.perf_counter.side_effect = itertools.count()
        (request,) = client.prepare("x" * 98 + "<|image|>", IMAGE, {"raw": True, "max_new_tokens": 2})
        request.call.on_progress = seen.append
        client.complete([request])
    vision, text = pipe.model.v.config, pipe.model.text_config
    per_layer, projector = (1, 0) if pipe.model.allows_int8 else (1 + 3, 2)  # Floats go by tiles.
    parts = (vision.layers + vision.global_layers) * per_layer + projector + 1 + len(text.cross_layers)
    assert [each.stage for each in seen] == ["encoding an image"] * parts + ["prefill"] * 5
    assert seen[0].seconds_left is None
    assert [each.seconds_left for each in seen[-4:]] == pytest.approx([4, 3, 2, 1], rel=0.25)


def test_the_pipelines_bar_shows_the_wait(demo, capsys):
    demo.set_progress_bar_config(mininterval=0)
    demo(QUESTION, scene("red circle"))
    err = capsys.readouterr().err
    assert err.index("encoding an image, 00:") < err.index("prefill, 00:") < err.rindex("it/s]")
