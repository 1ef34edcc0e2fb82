"""A tool call and its follow-up turn, through the protocols' own clients."""

import base64
import json
import re
from unittest import mock

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from mllama_gguf.processing.tools import Tools
from support import tiny
from support.scenes import scene
from support.tools import CALL, CITY, CLOCK, WEATHER, call_then_report, scripted

CHAT = "/v1/chat/completions"
ASKED = [{"role": "user", "content": "Weather?"}]
FLAT = {"type": "function", "strict": False, **WEATHER["function"]}


@pytest.fixture(scope="module")
def calling(start):
    def reply(prompt):
        if "Explain." in prompt:
            return "I will look. <function=clock>{}</function>"
        return f'{CALL}; {{"name": "clock"}}' if "Both?" in prompt else call_then_report(prompt)

    with start(defaults={"logits_processor": [scripted(reply)]}, max_length=1024) as server:
        yield server


def completed(server, stream, **body):
    if not stream:
        return server.openai.chat.completions.create(model="m", **body).choices[0]
    state = ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(model="m", stream=True, **body):
        state.handle_chunk(chunk)
    return state.get_final_completion().choices[0]


def shown(server, path, **body):
    """The prompt that the model gets."""
    with mock.patch.object(server.pipe._engine, "add", wraps=server.pipe._engine.add) as add:
        reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return tiny.TOKENIZER.decode(add.call_args.args[0][0].prompt.ids, skip_special_tokens=False)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions(calling, stream):
    choice = completed(calling, stream, messages=ASKED, tools=[WEATHER])
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Zürich"})
    messages = [*ASKED, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "warm"}]
    choice = completed(calling, stream, messages=messages, tools=[WEATHER])
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "It is warm.", None)

    both = {"messages": [{"role": "user", "content": "Both?"}], "tools": [WEATHER, CLOCK]}
    calls = completed(calling, stream, **both).message.tool_calls
    assert ([call.function.name for call in calls], len({call.id for call in calls})) == (["weather", "clock"], 2)
    assert len(completed(calling, stream, **both, parallel_tool_calls=False).message.tool_calls) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_responses(calling, stream):
    def respond(items):
        if not stream:
            return calling.openai.responses.create(model="m", input=items, tools=[FLAT])
        with calling.openai.responses.stream(model="m", input=items, tools=[FLAT]) as events:
            return events.get_final_response()

    (call,) = respond(ASKED).output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", {"city": "Zürich"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "warm"}
    assert respond([*ASKED, call, result]).output_text == "It is warm."


@pytest.mark.parametrize("stream", [False, True])
def test_ollama(calling, stream):
    def weather(city: str) -> str:
        """Today's weather."""

    def chat(messages):
        replies = calling.ollama.chat("m", messages, tools=[weather], stream=stream)
        return list(replies) if stream else [replies]

    (message,) = [reply.message for reply in chat(ASKED) if reply.message.tool_calls]
    (call,) = message.tool_calls
    assert (message.content, call.function.name, call.function.arguments) == ("", "weather", {"city": "Zürich"})
    replies = chat([*ASKED, message, {"role": "tool", "tool_name": "weather", "content": "warm"}])
    assert ("".join(reply.message.content for reply in replies), replies[-1].done_reason) == ("It is warm.", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_text_before_a_call(calling, stream):
    asked, said = [{"role": "user", "content": "Explain."}], "I will look. "
    message = completed(calling, stream, messages=asked, tools=[CLOCK]).message
    assert (message.content, [call.function.name for call in message.tool_calls]) == (said, ["clock"])
    body = {"model": "m", "input": asked, "tools": [{"type": "function", "name": "clock"}]}
    if stream:
        with calling.openai.responses.stream(**body) as events:
            response = events.get_final_response()
    else:
        response = calling.openai.responses.create(**body)
    assert (response.output_text, response.output[1].name) == (said, "clock")


def test_results_are_matched_to_calls_by_id(calling):
    functions = {"a": {"name": "clock", "arguments": "{}"}, "b": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
    results = {"b": "warm", "a": "noon"}  # The script repeats the first that it is shown.
    messages = [
        *ASKED,
        {"role": "assistant", "tool_calls": [{"id": key, "function": each} for key, each in functions.items()]},
        *({"role": "tool", "tool_call_id": key, "content": text} for key, text in results.items()),
    ]
    assert completed(calling, False, messages=messages).message.content == "It is noon."
    reply = calling.http.post("/api/chat", json={"messages": messages, "stream": False})
    assert reply.json()["message"]["content"] == "It is noon."
    items = [
        *ASKED,
        *({"type": "function_call", "id": "fc", "call_id": key, **each} for key, each in functions.items()),
        *({"type": "function_call_output", "call_id": key, "output": text} for key, text in results.items()),
    ]
    assert calling.openai.responses.create(model="m", input=items).output_text == "It is noon."


def test_outputs_are_matched_to_calls_across_a_message(calling):
    calls = [("a", "clock", "{}"), ("b", "weather", '{"city": "Zürich"}')]
    items = [
        *ASKED,
        *({"type": "function_call", "call_id": key, "name": name, "arguments": text} for key, name, text in calls),
        {"role": "assistant", "content": "Asking."},
        *({"type": "function_call_output", "call_id": key, "output": f"For {key}"} for key in "ba"),
    ]
    prompt = shown(calling, "/v1/responses", input=items)
    assert prompt.index("clock") < prompt.index("weather") < prompt.index("For a") < prompt.index("For b")


def test_ollamas_results_are_matched_to_calls_by_name(calling):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("clock", "weather", "clock")]
    results = [("weather", "second"), ("clock", "first"), ("clock", "third")]
    messages = [
        *ASKED,
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_name": name, "content": text} for name, text in results),
    ]
    prompt = shown(calling, "/api/chat", messages=messages)
    assert prompt.index("first") < prompt.index("second") < prompt.index("third")


def test_ollamas_tools_are_read_as_go_reads_them(calling):
    schema = {"type": "object", "properties": {"Type": {"type": "array", "items": {"type": "string"}}}}
    usual = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": schema}}
    properties = {"Type": {"Type": "array", "Items": {"TYPE": "string"}, "Enum": None, "Description": ""}}
    capitals = {"Name": "f", "Description": "F.", "Parameters": {"Type": "object", "Properties": properties}}

    def prompt(tool, call):
        messages = [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "warm"}]
        return shown(calling, "/api/chat", messages=messages, tools=[tool])

    call = {"function": {"name": "f", "arguments": {"Type": []}}}
    want = prompt(usual, call)
    assert json.dumps(schema) in want
    assert prompt(usual | {"type": ""}, call) == want
    assert prompt({"Type": "", "Function": capitals}, {"Function": {"Name": "f", "Arguments": {"Type": []}}}) == want


def test_tools_are_left_out_beside_an_image_unless_a_call_is_required(calling):
    image = {"type": "image_url", "image_url": base64.b64encode(scene("red circle")).decode()}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "Weather?"}]}], "max_tokens": 1}
    many = [{"type": "function", "function": WEATHER["function"] | {"name": f"f{n}"}} for n in range(28)]
    assert shown(calling, CHAT, **body, tools=many) == shown(calling, CHAT, **body)
    assert "Today's weather." in shown(calling, CHAT, **body, tools=[WEATHER], tool_choice="required")

    # They are back once the image is among the turns that are dropped.
    old = [{"role": "user", "images": [image["image_url"]]}, {"role": "assistant", "content": "x" * 1024}]
    assert "Today's weather." in shown(calling, "/api/chat", messages=[*old, *ASKED], tools=[WEATHER])


@pytest.mark.parametrize("path", [CHAT, "/api/chat"])
def test_an_error_about_length_says_what_the_tools_take(calling, path):
    def refusal(length):
        tool = {"type": "function", "function": {"name": "f", "description": "x" * length}}
        reply = calling.http.post(path, json={"messages": ASKED, "tools": [tool]})
        assert reply.status_code == 413
        return reply.text

    whole, tools = map(int, re.search(r"has (\d+) tokens.*tools take (\d+)", refusal(1024)).groups())
    assert whole - tools == calling.pipe(messages=ASKED, max_new_tokens=1).stats.prompt_tokens
    assert "tools take more than 1024" in refusal(10**6)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
def test_allowed_tools_and_strict_reach_the_answer(calling, path):
    def spelled(kind, **fields):
        return {"type": kind} | ({kind: fields} if path == CHAT else fields)

    tools = [spelled("function", **WEATHER["function"], strict=True), spelled("function", name="clock")]
    choice = spelled("allowed_tools", mode="auto", tools=[spelled("function", name="weather")])
    body = {"messages" if path == CHAT else "input": ASKED, "tools": tools, "tool_choice": choice}
    with mock.patch.object(Tools, "parse", wraps=Tools.parse) as parse:
        prompt = shown(calling, path, **body)
    parse.assert_called_once_with(tools, choice)
    assert ("weather" in prompt, "clock" in prompt) == (True, False)


def test_a_named_call_from_a_model_that_knows_none(start):
    with start(max_length=1024) as server:
        named = {"type": "function", "function": {"name": "weather"}}
        (call,) = completed(server, False, messages=ASKED, tools=[CLOCK, WEATHER], tool_choice=named).message.tool_calls
        assert json.loads(call.function.arguments).keys() == CITY["properties"].keys()
        short = completed(server, False, messages=ASKED, tools=[WEATHER], tool_choice="required", max_tokens=4)
        assert (short.finish_reason, short.message.content, short.message.tool_calls) == ("length", '{"na', None)
        for body in {"tools": [{"type": "custom"}]}, {"tools": [CLOCK], "tool_choice": named}, {"tool_choice": "any"}:
            with pytest.raises(openai.BadRequestError, match="tool"):
                completed(server, False, messages=ASKED, **body)
