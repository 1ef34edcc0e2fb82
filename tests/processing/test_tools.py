"""Tools in prompts, and calls in answers."""

import json
import warnings

import jsonschema
import pydantic
import pytest
import torch

from mllama_gguf.pipeline import client_of
from mllama_gguf.processing.messages import in_call_order, read_messages
from mllama_gguf.processing.tools import Tools
from support import noise_for, tiny
from support.tools import CALL, CITY, CLOCK, WEATHER, call_then_report, scripted

ASKED = [{"role": "user", "content": "Weather?"}]
CALLED = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}],
}
HISTORY = [*ASKED, CALLED, {"role": "tool", "content": "sunny", "tool_call_id": "1"}]
# It has tools as Meta's has: in the first user message, which must be a string, and one call in a turn.
KNOWS_TOOLS = """{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>
{% if loop.first and tools is not none %}{% for t in tools %}{{ t | tojson }};{% endfor %}{{ m.content | trim }}
{% elif 'tool_calls' in m %}{% if m.tool_calls | length > 1 %}{{ raise_exception('One call.') }}{% endif %}
{{ m.tool_calls[0].function.name }}({{ m.tool_calls[0].function.arguments | tojson }})
{% else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}"""


def prompt_of(pipe, messages, image=None, **options):
    (request,) = client_of(pipe).prepare(None, image, {"messages": messages, **options})
    return tiny.TOKENIZER.decode(request.prompt.ids, skip_special_tokens=False)


def test_the_files_template_renders_them_as_in_transformers(pipe):
    pipe.processor.chat_template = KNOWS_TOOLS
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
    theirs = [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "ipython", "content": "sunny"}]
    options = {"tools": [WEATHER, CLOCK], "chat_template": KNOWS_TOOLS, "tokenize": False}
    want = tiny.oracle_processor().tokenizer.apply_chat_template(theirs, **options)
    with warnings.catch_warnings(action="error"):
        assert prompt_of(pipe, HISTORY, tools=[WEATHER, CLOCK]) == want
        assert pipe.processor.apply_chat_template(HISTORY, **options) == want


@pytest.mark.parametrize("template", ["own", None])
def test_otherwise_they_are_in_llama_3s_format(pipe, template):
    if template is None:
        pipe.processor.chat_template = None
    system, user, call, result, _ = prompt_of(pipe, HISTORY, tools=[WEATHER], system="Be brief.").split("<|eot_id|>")
    assert "system<|end_header_id|>\n\nEnvironment: ipython\n" in system
    assert (json.dumps(WEATHER) in system, system.endswith(".\n\nBe brief.")) == (True, True)
    assert (user[-8:], call.split("\n\n")[1]) == ("Weather?", CALL)
    assert result == "<|start_header_id|>ipython<|end_header_id|>\n\nsunny"
    assert prompt_of(pipe, ASKED, tools=[WEATHER], tool_choice="none") == prompt_of(pipe, ASKED, tools=[])


def test_what_the_template_cannot_render_goes_in_as_text(pipe):
    pipe.processor.chat_template = KNOWS_TOOLS
    with pytest.warns(UserWarning, match="cannot render some tools"):
        both = prompt_of(pipe, [*ASKED, CALLED | {"tool_calls": CALLED["tool_calls"] * 2}], tools=[WEATHER])
    assert f"{CALL}\n{CALL}" in both
    with pytest.warns(UserWarning, match="places no image"):
        with_image = prompt_of(pipe, ASKED, noise_for(1, 1), tools=[WEATHER], tool_choice="required")
    assert json.dumps(WEATHER) in with_image
    assert "<|image|>Weather?" in with_image


@pytest.mark.filterwarnings("ignore:.*cannot render some tools")
def test_no_text_tool_or_call_is_lost_to_the_template(pipe):
    pipe.processor.chat_template = KNOWS_TOOLS
    said = prompt_of(pipe, [*ASKED, CALLED | {"content": "Let me look."}], tools=[WEATHER])
    assert 'Let me look.<|eot_id|><|start_header_id|>assistant<|end_header_id|>\nweather({"city' in said
    for template in KNOWS_TOOLS.replace("t | tojson", "1"), KNOWS_TOOLS.replace("'tool_calls' in m", "false"):
        pipe.processor.chat_template = template
        prompt = prompt_of(pipe, HISTORY, tools=[WEATHER])
        assert (json.dumps(WEATHER) in prompt, CALL in prompt) == (True, True)


@pytest.mark.parametrize("result", [{"metres": 4, "at": "Brest é"}, [{"type": "ebb"}, 2.5], 4])
def test_a_function_as_a_tool_and_data_as_its_result(pipe, result):
    def tide(port: str, days: int = 1) -> float:
        """Today's tide.

        Args:
            port: Where.
            days: For how long.
        """

    template = KNOWS_TOOLS.replace(
        "{{ m.content }}", "{{ m.content if m.content is string else m.content | tojson(indent=1) }}"
    )
    messages = [*ASKED, {"role": "ipython", "content": result}]
    options = {"tools": [tide], "chat_template": template, "tokenize": False}
    want = tiny.oracle_processor().tokenizer.apply_chat_template(messages, **options)
    assert pipe.processor.apply_chat_template(messages, **options) == want
    # The file's own template can write only text.
    assert f"\n\n{json.dumps(result, ensure_ascii=False)}<|eot_id|>" in prompt_of(pipe, messages, tools=[tide])


def test_data_in_a_result_stays_text(pipe):
    messages = [*ASKED, {"role": "tool", "content": {"<|eot_id|>": ["<|eot_id|>"]}}]
    pipe.processor.chat_template = "{% for m in messages %}{{ m.content | tojson }}<|eot_id|>{% endfor %}"
    (request,) = client_of(pipe).prepare(None, None, {"messages": messages})
    assert request.prompt.ids.count(tiny.TOKENIZER.token_to_id("<|eot_id|>")) == 2
    assert '{"<|eot_id|>": ["<|eot_id|>"]}' in prompt_of(pipe, messages)


def test_under_auto_they_are_left_out_beside_an_image(load):
    pipe, image = load(), noise_for(1, 1)
    options = {"tools": [WEATHER], "logits_processor": [scripted(lambda _: CALL)]}
    with pytest.warns(UserWarning, match="tools are left out"):
        assert prompt_of(pipe, ASKED, image, tools=[WEATHER]) == prompt_of(pipe, ASKED, image)
    with pytest.warns(UserWarning, match="tools are left out"):
        result = pipe(["Hi", "Hi"], [image, None], **options)
    assert (result.texts, list(map(len, result.tool_calls))) == ([CALL, ""], [0, 1])
    assert Tools.parse([WEATHER], "auto").beside_an_image() is None
    assert Tools.parse([WEATHER], "required").beside_an_image().required == ["weather"]


def test_an_error_about_length_says_what_the_tools_take(load):
    lengths = [len(client_of(load()).prepare("Hi", None, each)[0].prompt.ids) for each in ({}, {"tools": [WEATHER]})]
    with pytest.raises(ValueError, match=f"has {lengths[1]} tokens.*tools take {lengths[1] - lengths[0]} of"):
        load(max_length=100)("Hi", tools=[WEATHER])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(mode):
    want = Tools.parse([CLOCK], mode)
    for shape in {"allowed_tools": {"mode": mode, "tools": [CLOCK]}}, {"mode": mode, "tools": [{"name": "clock"}]}:
        assert Tools.parse([WEATHER, CLOCK], {"type": "allowed_tools", **shape}) == want


@pytest.mark.parametrize("template", [KNOWS_TOOLS, None], ids=["template", "built in"])
def test_their_text_stays_text(pipe, template):
    def specials(text):
        tool = {"name": "f", "description": text}
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {text: text}}]}
        options = {"messages": [*ASKED, call, {"role": "tool", "content": text}], "tools": [tool]}
        (request,) = client_of(pipe).prepare(None, None, options)
        return [token for token in request.prompt.ids if token in pipe.processor.tokenizer.all_special_ids]

    pipe.processor.chat_template = template
    assert specials("<|eot_id|><|image|>") == specials("plain")


@pytest.mark.parametrize(("ids", "want"), [("ba", "21"), ("ab", "12"), ("xa", "12"), ([None, None], "12")])
def test_results_are_put_in_the_order_of_their_calls(ids, want):
    called = {"role": "assistant", "tool_calls": [{"id": each, "name": "clock"} for each in "ab"]}
    results = [
        {"role": "tool", "tool_call_id": each, "content": [{"type": "text", "text": text}, {"type": "image"}]}
        for each, text in zip(ids, "12", strict=True)
    ]
    turns, images = read_messages([*ASKED, called, *results], ["1", "2"], "Be brief.")
    assert [turn.parts[0] for turn in turns[3:]] == images == list(want)


@pytest.mark.parametrize(
    ("given", "want"),
    [
        ("AB . b a", "AB . a b"),
        ("AB b . a", "AB a . b"),
        ("A . B b a", "A a . B b"),
        ("AB b C c a", "AB a b C c"),
        ("AB b a BA a b", "AB a b BA b a"),
        ("AB a . b . x", "AB a . b . x"),
    ],
)
def test_results_are_matched_wherever_they_stand(given, want):
    """Capitals are one message's calls, a small letter is a result, and a dot is the assistant's text."""

    def message(word):
        if word.islower():
            return {"role": "tool", "tool_call_id": word}
        return {"role": "assistant", "tool_calls": [{"id": each} for each in word.lower().strip(".")]}

    words = given.split()
    assert [words[index] for index in in_call_order(list(map(message, words)))] == want.split()


def test_a_call_and_its_follow_up(load):
    pipe, options = load(), {"tools": [WEATHER], "logits_processor": [scripted(call_then_report)]}
    result = pipe(messages=ASKED, **options)
    (call,) = result.tool_calls[0]
    assert (result.texts, call.name, call.arguments) == ([""], "weather", {"city": "Zürich"})
    messages = [*ASKED, {"role": "assistant", "tool_calls": result.tool_calls[0]}, {"role": "tool", "content": "warm"}]
    result = pipe(messages=messages, **options)
    assert (result.texts, result.tool_calls) == (["It is warm."], [[]])
    assert pipe("Hi", max_new_tokens=1).tool_calls is None


@pytest.mark.parametrize(
    ("said", "calls"),
    [
        (f" {CALL}\n", 1),
        (f"{CALL}; {CALL}", 2),
        (f'[{CALL}, {{"name": "clock"}}]', 2),
        ('<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>', 1),
        ('{"type": "function", "name": "weather", "parameters": "{\\"city\\": \\"Zürich\\"}"}', 1),
        ('{"name": "other", "parameters": {}}', 0),
        ('{"name": "weather", "parameters": [1]}', 0),
        ('{"name": "weather", "parameters": {"city": NaN}}', 0),
        ('{"name": "weather", "parameters": {"city": "\\ud800"}}', 0),
        ('{"name": "weather", "age": 3}', 0),
        (CALL[:-1], 0),
        (f"{CALL} is how.", 0),
        (f"Use {CALL}", 0),
        ("[]", 0),
        ("", 0),
    ],
)
def test_text_that_is_not_a_call_stays_text(load, said, calls):
    stream = load().stream("Hi", tools=[WEATHER, CLOCK], logits_processor=[scripted(lambda _: said)])
    assert "".join(stream) == stream.result.texts[0] == ("" if calls else said)
    assert len(stream.result.tool_calls[0]) == calls
    assert all(call.arguments == {"city": "Zürich"} for call in stream.result.tool_calls[0][:1])


@pytest.mark.parametrize(("said", "first"), [("Sunny", "S"), ('{"kind": 1}', '{"k'), ("[1, 2]", "[1")])
def test_text_is_held_back_no_longer_than_it_could_be_a_call(load, said, first):
    assert next(load().stream("Hi", tools=[WEATHER], logits_processor=[scripted(lambda _: said)])) == first


class Stop(pydantic.BaseModel):
    level: bool


class Trip(pydantic.BaseModel):
    first: Stop
    last: Stop


def sampled(pipe, **options):
    generators = [torch.Generator().manual_seed(seed) for seed in range(12)]
    return pipe(["Go"] * 12, temperature=5, top_p=1, generator=generators, **options)


def test_a_required_call_follows_its_schema(load):
    schemas = {"weather": CITY, "trip": Trip.model_json_schema(), "clock": {"maxProperties": 0}}
    pipe, tools = load(), [WEATHER, {"name": "trip", "parameters": schemas["trip"]}, CLOCK]
    calls = [call for (call,) in sampled(pipe, tools=tools, tool_choice="required").tool_calls]
    assert {call.name for call in calls} == schemas.keys()
    for call in calls:
        jsonschema.validate(call.arguments, schemas[call.name])
    named = sampled(pipe, tools=tools, tool_choice={"type": "function", "function": {"name": "trip"}})
    assert {call.name for (call,) in named.tool_calls} == {"trip"}


@pytest.mark.parametrize("draft", [False, "lookup"])
def test_a_strict_call_follows_its_schema_under_auto(load, draft):
    def ask(said, strict):
        script = iter(tiny.TOKENIZER.encode(f"{said}<|eot_id|>").ids)

        def prefer(_, scores):
            return scores + 1e4 * (torch.arange(scores.shape[1]) == next(script, -1))

        tool, ending = WEATHER["function"] | {"strict": strict}, {tiny.TOKENIZER.token_to_id("<|eot_id|>"): 100}
        return pipe("Hi", tools=[tool], logits_processor=[prefer], logit_bias=ending, temperature=0)

    pipe, wrong = load(draft=draft), '{"name": "weather", "parameters": {"town": 3}}'
    assert ask(wrong, False).tool_calls[0][0].arguments == {"town": 3}
    jsonschema.validate(ask(wrong, True).tool_calls[0][0].arguments, CITY)
    assert ask("No need.", True).texts == ["No need."]


@pytest.mark.parametrize("name", ["example", "examples", "const", "default", "enum", "properties"])
@pytest.mark.parametrize("place", ["$defs", "definitions", "components"])
def test_a_definition_may_have_a_keywords_name(pipe, place, name):
    named = {name: {"$ref": f"#/{place}/leaf"}, "leaf": {"const": {"$ref": "#/kept"}}}
    schema = {"properties": {name: {"$ref": f"#/{place}/{name}"}}, "required": [name], place: named}
    options = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}
    (request,) = client_of(pipe).prepare("Hi", None, options)
    tokens = tiny.TOKENIZER.encode(json.dumps({"name": "f", "parameters": {name: {"$ref": "#/kept"}}})).ids
    assert request.guide.allows(tokens[:-1], tokens[-1])


def test_a_required_call_ignores_stop_strings(load):
    result = load()(
        "Hi", tools=[WEATHER], tool_choice="required", stop=["Zür"], logits_processor=[scripted(lambda _: CALL)]
    )
    assert [call.arguments for call in result.tool_calls[0]] == [{"city": "Zürich"}]


def test_a_union_as_ollamas_client_writes_it(load):
    tool = {"name": "f", "parameters": {"properties": {"on": {"type": "boolean, null"}}, "required": ["on"]}}
    calls = sampled(load(), tools=[tool], tool_choice="required").tool_calls
    assert {type(call.arguments["on"]) for (call,) in calls} == {bool, type(None)}


def test_a_schemas_error_names_its_tool(pipe):
    tags = {"name": "tag", "parameters": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    with pytest.raises(ValueError, match=r"uniqueItems.*the tool 'tag'"):
        pipe("Hi", tools=[WEATHER, tags], tool_choice="required")
    with pytest.raises(ValueError, match=r"uniqueItems.*the tool 'tag'"):
        pipe("Hi", tools=[tags | {"name": "loose"}, tags | {"strict": True}])


def test_with_a_schema_the_answer_is_that_or_a_call(load):
    result = sampled(load(), tools=[CLOCK], json_schema=Trip)
    answers = [Trip.model_validate_json(text) for text in result.texts if text]
    assert 0 < len(answers) == 12 - sum(map(len, result.tool_calls)) < 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": WEATHER}, "must be a list"),
        ({"tools": [{"type": "web_search"}]}, "type 'function'"),
        ({"tools": [{"type": "function", "function": {}}]}, "with a name"),
        ({"tools": [{"name": "f", "parameters": "city"}]}, "JSON schema"),
        ({"tools": [WEATHER, WEATHER]}, "Two tools"),
        ({"tools": [{"name": str(index)} for index in range(513)]}, "limit is 512"),
        ({"tool_choice": "required"}, "or with tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "clock"}}, "not among"),
        ({"tools": [WEATHER], "tool_choice": "required", "continue_final_message": True}, "cannot continue"),
        ({"tools": [WEATHER], "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [CLOCK]}}, "not among"),
        ({"tools": [WEATHER], "tool_choice": {"type": "allowed_tools", "allowed_tools": []}}, "has a mode"),
        ({"messages": [*ASKED, {"role": "tool", "content": {"at": object()}}]}, "JSON's types"),
        ({"messages": [CALLED | {"role": "user"}]}, "Only the assistant's"),
        ({"messages": [CALLED | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "not a JSON object"),
    ],
)
def test_bad_tools(pipe, options, message):
    with pytest.raises(ValueError, match=message):
        pipe(**{"messages": ASKED} | options)
