"""Seeded property tests: whatever a client sends, it gets an answer or a refusal in its protocol's shape."""

import base64
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mllama_gguf.apps.serving.ollama_fields import Chat, Generate, Options
from mllama_gguf.apps.serving.openai.chat import ChatCompletion
from mllama_gguf.apps.serving.openai.completions import Completion
from mllama_gguf.apps.serving.openai.response_fields import ResponseBody
from support.scenes import scene

IMAGE = base64.b64encode(scene("red circle")).decode()
WORDS = "", "json", "user", "text", "[img]", "[img-0]", "<|image|>", "\ud800", "\0", "http://", "file://[", "data:,"
NUMBERS = st.sampled_from([0, 1, -1, 2, 0.5, 40.5, 2**31, 2**63, -(2**63), 10**400, 1e308, -1e308, 5e-324])
TEXTS = st.sampled_from([*WORDS, IMAGE, IMAGE[:200]]) | st.text(max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


def mostly(usual):
    return st.integers(0, 9).flatmap(lambda roll: VALUES if roll == 9 else usual)


def some_of(fields, most=3):
    entries = st.sampled_from(sorted(fields)).flatmap(lambda name: st.tuples(st.just(name), mostly(fields[name])))
    return st.lists(entries, max_size=most).map(dict)


def keywords(inner):
    several, named = st.lists(inner, min_size=1, max_size=2), st.dictionaries(st.sampled_from("ab"), inner)
    return some_of(
        dict.fromkeys(["items", "additionalProperties", "not"], inner)
        | dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], several)
        | dict.fromkeys(["properties", "patternProperties", "$defs"], named)
        | dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], NUMBERS)
        | dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "maxProperties"], NUMBERS)
        | {
            "type": st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"]),
            "$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/a", "#/items", "#a", "#/anyOf/0", "other.json"]),
            "required": st.lists(st.sampled_from("abc"), unique=True),
            "pattern": st.sampled_from(["^a+$", "(", "(?=a)", "^[0-9]{2}$"]),
            "format": st.sampled_from(["date", "path"]),
            "const": VALUES,
            "enum": st.lists(VALUES, max_size=2),
        },
        most=4,
    )


SCHEMAS = st.recursive(keywords(st.booleans()), keywords, max_leaves=4)
ROLES = mostly(st.sampled_from(["user", "assistant", "system", "tool"]))
IMAGES = st.lists(mostly(st.just(IMAGE)), max_size=2)
PARTS = st.fixed_dictionaries(
    {"type": mostly(st.sampled_from(["text", "image_url", "refusal"])), "text": TEXTS, "refusal": TEXTS}
    | {"image_url": mostly(st.fixed_dictionaries({"url": TEXTS}))}
)


def messages(content, **optional):
    return st.lists(st.fixed_dictionaries({"role": ROLES, "content": mostly(content)}, optional=optional), max_size=3)


def fields_of(model, **usual):
    return dict.fromkeys([*model.model_fields, *model.unsupported], NUMBERS | st.booleans() | TEXTS) | usual


NAMES = mostly(st.sampled_from("fg"))
FUNCTIONS = st.fixed_dictionaries({"name": NAMES}, optional={"parameters": mostly(SCHEMAS), "arguments": VALUES})
TOOLS = st.lists(mostly(st.fixed_dictionaries({"function": mostly(FUNCTIONS)}) | FUNCTIONS), max_size=2)
ITEMS = st.fixed_dictionaries(
    {"type": mostly(st.sampled_from(["function_call", "function_call_output", "reasoning"]))}
    | {"name": NAMES, "arguments": mostly(st.just("{}")), "output": mostly(TEXTS)}
)
OLLAMAS = {
    "tools": TOOLS,
    "options": some_of(fields_of(Options, mirostat=NUMBERS)),
    "format": SCHEMAS,
    "stream": st.booleans(),
}
OPENAIS = {
    "response_format": SCHEMAS.map(lambda schema: {"type": "json_schema", "json_schema": {"schema": schema}}),
    "logit_bias": st.dictionaries(NUMBERS.map(str), NUMBERS, max_size=2),
    "chat_template_kwargs": st.dictionaries(st.sampled_from(["bos_token", "messages", "self", "a"]), VALUES),
    "stream": st.booleans(),
    "tools": TOOLS,
    "tool_choice": st.sampled_from(["required", "none", {"type": "function", "name": "f"}]),
}
BODIES = {
    "/api/generate": (
        {"prompt": TEXTS, "options": OLLAMAS["options"]},
        fields_of(Generate, **OLLAMAS, images=IMAGES, context=st.lists(NUMBERS, max_size=3)),
    ),
    "/api/chat": ({"messages": messages(TEXTS, images=IMAGES, tool_calls=TOOLS)}, fields_of(Chat, **OLLAMAS)),
    "/v1/chat/completions": (
        {"messages": messages(TEXTS | st.lists(PARTS, max_size=2), tool_calls=TOOLS)},
        fields_of(ChatCompletion, **OPENAIS),
    ),
    "/v1/completions": (
        {"prompt": mostly(TEXTS | st.lists(TEXTS, max_size=2) | st.lists(NUMBERS, max_size=2))},
        fields_of(Completion, **OPENAIS),
    ),
    "/v1/responses": (
        {"input": TEXTS | messages(TEXTS) | st.lists(ITEMS, max_size=3)},
        fields_of(ResponseBody, **OPENAIS, truncation=st.just("auto")),
    ),
}


@pytest.fixture(scope="module")
def server(start):
    with start("demo", max_length=40) as running:
        yield running


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=150)
@given(data=st.data())
def test_any_body(server, path, data):
    always, others = BODIES[path]
    body = data.draw(st.fixed_dictionaries(always)) | data.draw(some_of(others, most=2))
    reply = server.http.post(path, content=json.dumps(body))
    assert reply.status_code in (200, 400, 413), reply.text
    last = reply.text.strip().rpartition("\n")[2].removeprefix("data: ")
    if reply.status_code != 200:
        error = json.loads(last)["error"]
        assert isinstance(error["message"] if path.startswith("/v1/") else error, str)
    elif last != "[DONE]":
        assert any(map(json.loads(last).get, ["done", "choices", "output", "response"])) or "JSON schema" in last
        assert "The server failed" not in last


@settings(max_examples=200)
@given(schema=SCHEMAS)
def test_any_schema_is_followed_or_refused(server, schema):
    body = {"prompt": "Hi", "format": schema, "stream": False, "options": {"seed": 0}}
    reply = server.http.post("/api/generate", content=json.dumps(body))
    assert reply.status_code == 200 or (reply.status_code, "JSON schema" in reply.text) == (400, True), reply.text
    if reply.json().get("done_reason") == "stop":
        answer, checker = json.loads(reply.json()["response"]), jsonschema.Draft202012Validator
        if "$ref" not in json.dumps(schema) and checker(checker.META_SCHEMA).is_valid(schema):
            checker(schema).validate(answer)
