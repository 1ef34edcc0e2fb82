"""OpenAI's `n`, text completions and Responses API, the models' names, and embeddings."""

import base64
import json
import re
from dataclasses import replace

import ollama
import openai
import pydantic
import pytest
import torch

from mllama_gguf.apps.serving.card import usual_names
from support.scenes import QUESTION, scene

HI = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{base64.b64encode(scene('red circle')).decode()}"}


def test_n_answers_are_those_of_n_seeds(babbling):
    def create(**more):
        return babbling.openai.chat.completions.create(model="m", messages=HI, max_tokens=6, temperature=2, **more)

    alone, reply = [create(seed=seed) for seed in (4, 5, 6)], create(seed=4, n=3)
    want = [each.choices[0].message.content for each in alone]
    assert [(choice.index, choice.message.content) for choice in reply.choices] == list(enumerate(want))
    assert reply.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)
    deltas = [chunk.choices[0] for chunk in create(seed=4, n=3, stream=True)]
    assert ["".join(each.delta.content or "" for each in deltas if each.index == row) for row in range(3)] == want
    assert sorted(each.index for each in deltas if each.finish_reason) == [0, 1, 2]
    assert len({choice.message.content for choice in create(n=20).choices}) > 1  # More than run together.


def test_text_completions(babbling):
    def create(prompt, **more):
        return babbling.openai.completions.create(model="m", prompt=prompt, temperature=0, **more)

    prompts = ["One<|eot_id|>", "Two"]
    want = babbling.pipe(prompts, raw=True, temperature=0, max_new_tokens=16, logprobs=2)
    ids = [babbling.pipe.processor(prompt).input_ids[0].tolist() for prompt in prompts]
    for given in prompts, ids:
        assert [choice.text for choice in create(given, n=2).choices] == [text for text in want.texts for _ in "ab"]
    assert create(ids[1]).usage.prompt_tokens == len(ids[1])
    assert create("Two", echo=True).choices[0].text == f"Two{want.texts[1]}"

    logprobs = create("Two", logprobs=2).choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx([each.logprob for each in want.logprobs[1]])
    assert (logprobs.text_offset[0], max(map(len, logprobs.top_logprobs))) == (3, 2)

    body = {
        "prompt": prompts,
        "temperature": 0,
        "echo": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    *chunks, last = babbling.http.post("/v1/completions", json=body).text.split("\n\n")[:-2]
    choices = [json.loads(chunk.removeprefix("data: "))["choices"][0] for chunk in chunks]
    assert ["".join(each["text"] for each in choices if each["index"] == row) for row in (0, 1)] == [
        prompt + text for prompt, text in zip(prompts, want.texts, strict=True)
    ]
    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == want.stats.new_tokens


def test_a_response_about_an_image(knowing):
    body = {"model": "m", "instructions": "Be brief.", "temperature": 0, "top_logprobs": 2}
    body["input"] = [{"role": "user", "content": [IMAGE, {"type": "input_text", "text": QUESTION}]}]
    response = knowing.openai.responses.create(**body)
    assert (response.output_text, response.status, response.usage.output_tokens) == ("A red circle.", "completed", 5)
    assert [each.token for each in response.output[0].content[0].logprobs] == ["A", " red", " circle", "."]

    events = list(knowing.openai.responses.create(**body, stream=True))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.type.removeprefix("response.") for each in events] == [
        *["created", "in_progress", "output_item.added", "content_part.added", *["output_text.delta"] * 4],
        *["output_text.done", "content_part.done", "output_item.done", "completed"],
    ]
    assert "".join(getattr(each, "delta", "") for each in events) == events[-1].response.output_text == "A red circle."

    later = [*body["input"], *response.output, {"role": "user", "content": "What color is it?"}]
    assert knowing.openai.responses.create(**body | {"input": later}).output_text == "It is red."
    short = knowing.openai.responses.create(**body, max_output_tokens=2)
    assert (short.output_text, short.status, short.incomplete_details.reason) == (
        "A red",
        "incomplete",
        "max_output_tokens",
    )


def test_a_response_in_a_schema(babbling):
    class Verdict(pydantic.BaseModel):
        safe: bool

    assert isinstance(
        babbling.openai.responses.parse(model="m", input="Hi", text_format=Verdict).output_parsed, Verdict
    )


def test_a_response_that_fails_while_it_streams(start):
    with start(defaults={"logits_processor": [lambda _, scores: scores - torch.inf]}) as server:
        *_, last = server.openai.responses.create(model="m", input="Hi", stream=True)
    assert (last.type, "no token" in last.response.error.message) == ("response.failed", True)


def test_a_last_message_is_continued_when_asked(babbling):
    messages = [*HI, {"role": "assistant", "content": "Well"}]
    (want,) = babbling.pipe(messages=messages, continue_final_message=True, temperature=0, max_new_tokens=5).texts
    for body in (
        {"messages": [*HI, messages[1] | {"prefix": True}]},
        {"messages": messages, "continue_final_message": True},
    ):
        reply = babbling.http.post("/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": 5}).json()
        assert reply["choices"][0]["message"]["content"] == want
    more = {"temperature": 0, "max_output_tokens": 5, "extra_body": {"continue_final_message": True}}
    assert babbling.openai.responses.create(model="m", input=messages, **more).output_text == want


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("completions", {"prompt": "a", "echo": True, "logprobs": 0}, 400, "echo with logprobs"),
        ("completions", {"prompt": "a", "add_special_tokens": False}, 400, "add_special_tokens"),
        ("completions", {"prompt": "a", "allowed_token_ids": [1]}, 400, "allowed_token_ids"),
        ("responses", {"input": "a", "max_tokens": 1}, 400, "max_tokens"),
        ("completions", {"prompt": [10**6]}, 400, "outside the vocabulary"),
        ("completions", {"prompt": []}, 400, "no tokens"),
        ("completions", {"prompt": "<|image|>"}, 400, "0 images"),
        ("completions", {"prompt": ["a"] * 3, "n": 100}, 400, "limit is 256"),
        ("completions", {"prompt": ["a", "x" * 300]}, 413, "context_length_exceeded"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, 400, "stores nothing"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, 400, "type 'function'"),
        ("responses", {"input": "a", "reasoning": {"effort": "high"}}, 400, "effort"),
        ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, 400, "item_reference"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, 400, "input_file"),
        ("responses", {"input": "x" * 300}, 413, "context_length_exceeded"),
    ],
)
def test_refusals(babbling, path, body, status, message):
    reply = babbling.http.post(f"/v1/{path}", json=body)
    assert (reply.status_code, message in reply.text) == (status, True), reply.text


def test_there_are_no_embeddings(babbling):
    with pytest.raises(openai.BadRequestError, match="has no embeddings"):
        babbling.openai.embeddings.create(model="m", input="a")
    for embed in babbling.ollama.embed, babbling.ollama.embeddings:
        with pytest.raises(ollama.ResponseError, match="has no embeddings"):
            embed("m", "a")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 1}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
        ("/api/chat", {"messages": HI, "options": {"num_predict": 1}}),
        ("/api/generate", {}),
    ],
)
def test_a_reply_names_the_model_that_answered(knowing, path, body):
    for asked, named in ("my-ocr-lora", "demo:latest"), ("Llama3.2-Vision", "Llama3.2-Vision"):
        for stream in False, True:
            reply = knowing.http.post(path, json=body | {"model": asked, "stream": stream})
            assert set(re.findall(r'"model": ?"(.*?)"', reply.text)) == {named}


def test_names(start):
    with start(names=["eyes", "org/eyes:v2"]) as server:
        assert [model.id for model in server.openai.models.list()] == ["eyes", "org/eyes:v2", "llama3.2-vision:latest"]
        assert server.ollama.list().models[0].model == "eyes:latest"
        config = server.pipe.model.text_config
    assert [name.partition(":")[2] for name in usual_names(replace(config, layers=40, width=4096), "Q4_K_M")] == [
        "latest",
        "11b",
        "11b-instruct-q4_K_M",
    ]
    assert usual_names(replace(config, layers=100, width=8192), "F16")[-1] == "llama3.2-vision:90b-instruct-fp16"
