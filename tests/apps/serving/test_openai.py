"""The real `openai` client, which checks each reply against its own types."""

import base64
import json
from typing import Literal

import openai
import pydantic
import pytest
import torch

from support.scenes import QUESTION, scene

HI = [{"role": "user", "content": "Hi"}]


def about(data):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    image = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]


def ask(server, messages=HI, **options):
    return server.openai.chat.completions.create(model="any name", messages=messages, **options)


def text(server, **options):
    return ask(server, **{"temperature": 0, "max_tokens": 12} | options).choices[0].message.content


def test_an_answer_and_its_usage(knowing, demo):
    reply, want = (
        ask(knowing, about(scene("red circle")), temperature=0),
        demo(QUESTION, scene("red circle"), temperature=0),
    )
    assert (reply.model, reply.choices[0].message.content) == ("demo:latest", "A red circle.")
    assert reply.choices[0].finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        want.stats.prompt_tokens,
        want.stats.new_tokens,
    )


def test_a_stream(knowing):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_completion_tokens": 3, "temperature": 0}
    first, *middle, end, usage = ask(knowing, about(scene("blue square")), **options)
    assert first.choices[0].delta.role == "assistant"
    assert [chunk.choices[0].delta.content for chunk in middle] == ["A", " blue", " square"]
    assert (end.choices[0].finish_reason, usage.choices, usage.usage.completion_tokens) == ("length", [], 3)
    raw = knowing.http.post("/v1/chat/completions", json={"messages": HI, "stream": True, "max_tokens": 1})
    assert raw.headers["content-type"].startswith("text/event-stream")
    assert raw.text.endswith('"finish_reason": "length"}]}\n\ndata: [DONE]\n\n')


def test_models(knowing):
    assert [model.id for model in knowing.openai.models.list()] == ["demo:latest", "llama3.2-vision:latest"]
    assert knowing.openai.models.retrieve("demo").id == "demo"
    with pytest.raises(openai.NotFoundError, match="demo:latest") as caught:
        knowing.openai.models.retrieve("org/name")
    assert caught.value.code == "model_not_found"


def test_sampling_is_the_pipelines(babbling, load):
    messages = [{"role": "developer", "content": "Be brief."}, *HI, {"role": "assistant", "content": "Yes?"}, *HI]
    own, extra = {"temperature": 1.3, "top_p": 0.8}, {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2}
    want = load()(messages=messages, max_new_tokens=12, generator=torch.Generator().manual_seed(7), **own, **extra)
    assert text(babbling, messages=messages, seed=7, extra_body=extra, **own) == want.texts[0]


def test_stops_biases_and_penalties(babbling):
    a, b = babbling.pipe.processor.prompter.tokenizer.encode("ab")
    bias = {"logit_bias": {str(a): 100, str(b): 60}, "max_tokens": 4}
    assert text(babbling, **bias) == "aaaa"
    assert text(babbling, **bias, stop=["aaa"]) == ""
    assert text(babbling, **bias, presence_penalty=55) == "abaa"
    assert text(babbling, **bias, frequency_penalty=27) == "aaba"


def test_json(babbling):
    class Tag(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        sure: bool

    reply = babbling.openai.chat.completions.parse(model="m", messages=HI, response_format=Tag, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Tag)
    closing = {str(token): 50 for token in babbling.pipe.processor.prompter.tokenizer.encode("}")}
    assert json.loads(text(babbling, response_format={"type": "json_object"}, logit_bias=closing)) == {}


def test_logprobs_and_cached_tokens(knowing, demo):
    data, options = scene("red square", 9), {"temperature": 0, "logprobs": True, "top_logprobs": 3}
    want = demo(QUESTION, data, temperature=0, logprobs=3).logprobs[0][:-1]
    first, again = ask(knowing, about(data), **options), ask(knowing, about(data), **options)
    whole = first.choices[0].logprobs.content
    assert [(bytes(each.bytes).decode(), each.logprob) for each in whole] == [(x.text, x.logprob) for x in want]
    assert [top.logprob for top in whole[1].top_logprobs] == [logprob for _, logprob in want[1].top]
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, again)]
    assert cached[0] < cached[1] == again.usage.prompt_tokens - 1

    # Tokens whose text is held back for a stop string come with the next piece.
    chunks = [chunk.choices[0] for chunk in ask(knowing, about(data), stream=True, stop=" red fox", **options)]
    assert [each for chunk in chunks if chunk.logprobs for each in chunk.logprobs.content] == whole
    assert ask(knowing).choices[0].logprobs is None


def test_continuing_the_final_message(knowing):
    messages = [*about(scene("green triangle")), {"role": "assistant", "content": "A green"}]
    assert text(knowing, messages=messages, extra_body={"continue_final_message": True}) == " triangle."
    as_for_vllm = {"continue_final_message": True, "add_generation_prompt": False}
    assert text(knowing, messages=messages, extra_body=as_for_vllm) == " triangle."


def test_what_asks_nothing_is_accepted(babbling):
    empty = {
        "tools": [],
        "tool_choice": "none",
        "n": 1,
        "logprobs": False,
        "stop": None,
        "logit_bias": {},
        "user": "me",
    }
    hints = {"keep_alive": "5m", "top_k": -1, "presence_penalty": None, "response_format": {"type": "text"}}
    assert text(babbling, **empty, extra_body=hints) == text(babbling)
    off = {"bad_words": [], "skip_special_tokens": True, "include_stop_str_in_output": False, "length_penalty": 1.0}
    assert text(babbling, extra_body=off | {"add_generation_prompt": True, "priority": 0}) == text(babbling)
    assert text(babbling, tools=[{"type": "function"}], tool_choice="none") == text(babbling)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"n": 129}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"add_special_tokens": True}, "add_special_tokens"),
        ({"bad_words": ["cat"]}, "bad_words"),
        ({"allowed_token_ids": [1]}, "allowed_token_ids"),
        ({"truncate_prompt_tokens": 4}, "truncate_prompt_tokens"),
        ({"include_stop_str_in_output": True}, "include_stop_str_in_output"),
        ({"skip_special_tokens": False}, "skip_special_tokens"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"samplers": ["top_k"]}, "samplers"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"response_format": {"json_schema": {"schema": {}}}}, "response_format.type"),
        ({"top_p": 2}, "top_p"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages.0.content.0"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, None),
        ({"messages": about(b"no image")}, None),
    ],
)
def test_refusals(babbling, body, param):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(babbling, stream=True, extra_body=body)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)


def test_an_unknown_route(babbling):
    with pytest.raises(openai.NotFoundError, match="no POST /v1/moderations"):
        babbling.openai.moderations.create(input="Hi")


def test_a_refusal_is_what_the_assistant_said(babbling):
    def after(**answer):
        return text(babbling, messages=[*HI, {"role": "assistant", **answer}, *HI])

    want = after(content="No.")
    assert after(content=[{"type": "refusal", "refusal": "No."}]) == after(content=None, refusal="No.") == want


def test_a_json_schema_may_have_only_a_name(babbling):
    named = {"type": "json_schema", "json_schema": {"name": "anything"}}
    assert text(babbling, response_format=named) == text(babbling, response_format={"type": "json_object"})


@pytest.mark.parametrize("length", [300, 10**6])
def test_a_prompt_that_is_too_long_has_openais_code(babbling, length):
    with pytest.raises(openai.APIStatusError) as caught:
        ask(babbling, [{"role": "user", "content": "x " * length}])
    assert (caught.value.status_code, caught.value.code) == (413, "context_length_exceeded")
