"""Calls in each form that a model writes, and the grammar that holds strict ones to their schemas."""

import random
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from mllama_gguf.engine.answer import Answer
from mllama_gguf.engine.grammar import guide_for
from mllama_gguf.loaders import Metadata
from mllama_gguf.processing.tokenizer import Tokenizer
from mllama_gguf.processing.tools import MAX_TOOLS, Tools
from support import llama
from support.tools import CALL, CITY, CLOCK, WEATHER
from toy.vocabulary import train_tokenizer

TAG, END = "<|python_tag|>", "<|eom_id|>"
OSLO, NOON = ("weather", {"city": "Oslo"}), ("clock", {})
INTERPRETER = {"name": "code_interpreter", "parameters": {"properties": {"source": {"type": "string"}}}}
# Each form, around the arguments' JSON.
FORMS = [
    '{"name": "weather", "parameters": %s}',
    '{"type": "function", "function": {"name": "weather", "parameters": %s}}',
    '{\n  "function": {\n    "name": "weather",\n    "arguments": %s\n  }\n}',
    '{"type":"function","function":"weather","parameters":%s}',
    '{"parameters": %s, "name": "weather"}',
    '{"function": {"arguments": %s, "name": "weather"}}',
    "<function=weather>%s</function>",
    '<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>',
    "[weather(**%s)]",
    "weather.call(**%s)",
]


def tokenizer_with(*added):
    """As in Llama's vocabulary, tokens such as `(city` and `"}` reach from a call's name into what follows."""
    theirs = train_tokenizer([*(form % "{}" for form in FORMS), CALL, '[weather(city="Oslo")] {"name": "weather"}'])
    theirs.add_tokens([AddedToken(token, normalized=False) for token in (TAG, *added)])
    keys = llama.vocabulary_keys(theirs) | {"tokenizer.ggml.pre": "llama-bpe"}
    del keys["tokenizer.ggml.bos_token_id"], keys["tokenizer.ggml.eos_token_id"]
    tokens = keys["tokenizer.ggml.tokens"]
    keys["tokenizer.ggml.token_type"] = [3 if each[:2] == "<|" else 4 if each in added else 1 for each in tokens]
    return Tokenizer(Metadata(Path("m.gguf"), keys))


TOKENIZER, WITH_ADDED = tokenizer_with(), tokenizer_with("<tool_call>", "</tool_call>", "<think>", "<box>")


def offered(*more, strict=False):
    return Tools.parse([WEATHER["function"] | {"strict": strict}, CLOCK, *more], None)


def read(tokens, tools, tokenizer=TOKENIZER, limit=9999):
    """The text as it was streamed, and the calls."""
    answer = Answer(tokenizer, limit, (), tools=tools)
    text = "".join(map(answer.add, tokenizer.encode_raw(tokens) if isinstance(tokens, str) else tokens))
    assert (text, bool(answer.finish_reason)) == (answer.text, True)
    return text, [(call.name, call.arguments) for call in answer.tool_calls]


@pytest.mark.parametrize("tag", ["", TAG])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_a_call_only_of_a_tool_that_was_offered(form, tag):
    said = form % '{"city": "Oslo"}'
    assert read(tag + said + END, offered()) == ("", [OSLO])
    assert read(f"{tag}{said}\n{said}{END}", offered(INTERPRETER)) == ("", [OSLO, OSLO])
    assert read(tag + said + END, Tools.parse([CLOCK], None)) == (said, [])


@pytest.mark.parametrize(
    ("said", "text", "calls"),
    [
        ("[weather(city='Oslo'), clock()]", "", [OSLO, NOON]),
        ('weather(\n  city = "Oslo",\n)', "", [OSLO]),
        (
            "[max-age(from=-1.5e3, a=(True, null, {'b': ')'}))]",
            "",
            [("max-age", {"from": -1500, "a": [True, None, {"b": ")"}]})],
        ),
        ('[weather(city="""a\n"b" """, more="")]', "", [("weather", {"city": 'a\n"b" ', "more": ""})]),
        ("<function=weather>{'city': 'Oslo'}", "", [OSLO]),
        ("<function=clock></function>", "", [NOON]),
        (f'Let me look.{TAG}{{"name": "clock"}}', "Let me look.", [NOON]),
        ("If 1 < 2: <function=clock>{}</function>", "If 1 < 2: ", [NOON]),
        ('So.\n<tool_call>{"name": "clock"}</tool_call>', "So.\n", [NOON]),
        (f"{TAG}weather(place)\nprint({{1}})", "", [("code_interpreter", {"source": "weather(place)\nprint({1})"})]),
        (f'{TAG}wolfram_alpha.call(query="pi")', 'wolfram_alpha.call(query="pi")', []),
        (f'{TAG}{{"name": "other"}}', '{"name": "other"}', []),
        (TAG, "", []),
    ],
)
def test_what_is_read(said, text, calls):
    assert read(said + END, offered(INTERPRETER, {"name": "max-age"})) == (text, calls)


@pytest.mark.parametrize(
    "said",
    [
        "weather is fine",
        "clock() tells the time.",
        "Call clock()",
        "[weather('Oslo')]",
        "[weather(city=place)]",
        "[weather(city=open('f'))]",
        "[weather(city={1})]",
        "[weather(city='Oslo'), other()]",
        f"[weather(city={'(' * 300}{')' * 300})]",
        "<function=weather>[1]</function>",
        "a <function f at 0x1> <func",
        "print(1)",
        f"{TAG}print(1)",
    ],
    ids=lambda said: said[:40],
)
def test_what_stays_text(said):
    tokens = [*TOKENIZER.encode(said), TOKENIZER.special[END]]  # Text that spells the tag is no tag.
    assert read(tokens, offered(INTERPRETER)) == (said, [])


def test_half_a_program_is_no_call():
    tokens = TOKENIZER.encode_raw(f"{TAG}remove(folder)")
    assert read(tokens, offered(INTERPRETER), limit=len(tokens)) == ("remove(folder)", [])


def is_allowed(said, tools, tokenizer=TOKENIZER):
    guide, tokens = guide_for(None, tools, tokenizer), tokenizer.encode_raw(said + END)
    return not any(guide.ruled_out(tokens[:at], len(tokenizer.tokens))[token] for at, token in enumerate(tokens))


@pytest.mark.parametrize("form", FORMS)
def test_a_strict_call_is_held_to_its_schema_in_each_form(form):
    tools, right, wrong = offered(strict=True), form % '{"city": "Oslo"}', form % '{"city": 3}'
    for tokenizer in TOKENIZER, WITH_ADDED:
        for before in "", f"Well.{TAG}", '{"name": "clock", "parameters": {"any": 1}}; ':
            assert is_allowed(before + right, tools, tokenizer)
            assert not is_allowed(before + wrong, tools, tokenizer)
    assert not is_allowed(form % "{}", tools)


@pytest.mark.parametrize(
    ("said", "allowed"),
    [
        ("", True),
        ("weather (as in rain) is <b>fine</b>.\n<think>日<box>", True),
        ('{"name": "Ann", "age": 3}', True),
        ('[{"name": "weathervane"}]', True),
        (f"{TAG}print(1)", True),
        ('Well. <function=weather>{"city": "Oslo"}</function>', True),
        ("Well. <function=weather>{}</function>", False),
        ('{"name": "weather"}', False),
        ("[weather(city=3)]", False),
        ("""[clock(zone="a)", at=(1, 2)), clock(zone='b')]""", True),
        ("[clock(), weather(city=3)]", False),
        (f'{TAG}{{"name": "weather"}}', False),
        (f"{CALL} is how.", False),
        (CALL + " " * 200, False),
    ],
)
def test_text_is_free_until_a_call_begins(said, allowed):
    assert is_allowed(said, offered(INTERPRETER, strict=True), WITH_ADDED) == allowed


def test_a_strict_interpreter_takes_no_bare_program():
    assert not is_allowed(f"{TAG}print(1)", offered(INTERPRETER | {"strict": True}))
    assert guide_for(None, offered(INTERPRETER), TOKENIZER) is None


@settings(max_examples=15)
@given(st.sampled_from(FORMS), st.sampled_from(["", TAG, "So ", f"So{TAG}", " ["]), st.integers(0, 999))
def test_a_model_that_breaks_the_schema_makes_no_call_that_does(form, before, seed):
    """It says what it wants while it may, and then anything that is allowed."""
    tools, rng, count = offered(strict=True), random.Random(seed), len(TOKENIZER.tokens)
    guide, wanted, tokens = (
        guide_for(None, tools, TOKENIZER),
        TOKENIZER.encode_raw(before + form % '{"town": 3}' + END),
        [],
    )
    while len(tokens) < 120 and TOKENIZER.stop_ids.isdisjoint(tokens[-1:]):
        allowed = (~guide.ruled_out(tokens, count)).nonzero().flatten().tolist()
        wanted = wanted if wanted and wanted[0] in allowed else [rng.choice(allowed)]
        tokens.append(wanted.pop(0))
    for name, arguments in read(tokens, tools, limit=120)[1]:
        jsonschema.validate(arguments, CITY if name == "weather" else {})


def test_the_most_tools_may_all_be_strict():
    many = [{"name": f'é/"{index}', "parameters": CITY, "strict": True} for index in range(MAX_TOOLS)]
    tools, call = Tools.parse(many, None), '{"name": "é/\\"511", "parameters": {"city":'
    guide, start = guide_for(None, tools, TOKENIZER), TOKENIZER.encode(call)
    assert not guide.ruled_out([], len(TOKENIZER.tokens))[start[0]]
    assert [guide.allows(start, *TOKENIZER.encode(value)) for value in " 1"] == [True, False]
