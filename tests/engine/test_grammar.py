"""Answers under `json_schema`, from a random model, are checked by the `jsonschema` package."""

import copy
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from mllama_gguf.apps.cli import main
from mllama_gguf.engine.grammar import check_schema
from mllama_gguf.engine.schemas import prepared
from support import noise_for, tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "label": {"enum": ["crème", "<|eot_id|>", "猫"]},
        "text": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 2},
        "score": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"type": "null"}]},
    },
    "required": ["label", "text", "tags", "score"],
    "$defs": {"tag": {"type": "string", "pattern": "^[a-f]{2}$"}},
}


def test_each_row_of_a_batch_follows_the_schema(load):
    result = load()(["Hi"] * 6, [noise_for(1, 1), *[None] * 5], json_schema=SCHEMA, temperature=1.5)
    assert result.finish_reasons == ["stop"] * 6
    assert len(set(result.texts)) == 6
    for text in result.texts:
        jsonschema.validate(json.loads(text), SCHEMA | {"additionalProperties": False})


@pytest.mark.parametrize(
    "joined", [{"allOf": [{"$ref": "#/$defs/b"}]}, {"$ref": "#/$defs/b"}, {"required": ["a", "b"]}]
)
def test_an_object_is_not_closed_against_what_it_needs(pipe, joined):
    a, b = ({"type": "object", "properties": {name: {"const": 1}}, "required": [name]} for name in "ab")
    text = pipe("Hi", json_schema=a | {"$defs": {"b": b}} | joined, max_new_tokens=14).texts[0]
    assert text[:6] in ('{"a": ', '{"b": ')
    assert '"a"' in text
    assert '"b"' in text


def test_greedy_takes_the_likeliest_token_that_is_allowed(pipe):
    digits = [pipe.processor.prompter.tokenizer.encode(digit)[0] for digit in "0123456789"]
    for prompt in "One", "Another prompt", "3":
        want = pipe.model(**pipe.processor(text=prompt)).logits[0, -1, digits].argmax()
        stream = pipe.stream(prompt, raw=True, json_schema=json.dumps({"enum": list(range(10))}), temperature=0)
        assert "".join(stream) == str(int(want))


def test_a_cut_off_answer_says_so_and_leaves_no_trace(pipe):
    free = pipe("Hi", temperature=0, max_new_tokens=4).sequences
    cut = pipe("Hi", json_schema=SCHEMA, max_new_tokens=4)
    assert (cut.finish_reasons, cut.texts) == (["length"], ['{"la'])
    assert copy.deepcopy(pipe)("Hi", temperature=0, max_new_tokens=4).sequences == free


def test_the_vocabulary_goes_with_its_pipeline(load):
    pipe = load()
    pipe("Hi", json_schema={}, max_new_tokens=2)
    tokenizer = weakref.ref(pipe.processor.prompter.tokenizer)
    del pipe
    gc.collect()
    assert tokenizer() is None


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "cannot be read"),
        ([], "must be a dict"),
        ({"const": object()}, "not JSON serializable"),
        ({"type": "colour"}, "colour"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be followed"),
        ({"$ref": "#/$defs/absent"}, "cannot be followed"),
        ({"description": "x" * (1 << 20)}, "1 MiB"),
    ],
)
def test_a_bad_schema(pipe, schema, message):
    with pytest.raises(ValueError, match=message):
        pipe.stream("Hi", json_schema=schema)


LINKS = {
    "objects": lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"]},
    "a property named $defs": lambda ref: {"type": "object", "properties": {"$defs": ref}},
    "references": lambda ref: ref,
    "arrays": lambda ref: {"type": "array", "items": ref},
    "choices": lambda ref: {"anyOf": [ref, {"type": "null"}]},
}


def chain(link, count, *, spelling="#/$defs/d{}", last=None):
    links = {f"d{i}": {"$anchor": f"d{i}"} | LINKS[link]({"$ref": spelling.format(i + 1)}) for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"$anchor": f"d{count}"} | (last or {"const": 1})}}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    "how", [{}, {"spelling": "#d{}"}, {"spelling": "#/%24defs/d{}"}, {"last": {"items": {"$ref": "#/$defs/d0"}}}]
)
def test_depth_is_limited_however_it_is_spelled(pipe, link, how):
    with pytest.raises(ValueError, match="limit of 1000 levels"):
        pipe.stream("Hi", json_schema=chain(link, 1000, **how))
    assert pipe("Hi", json_schema=chain(link, 150, **how), max_new_tokens=2).sequences[0]


def test_schemas_at_the_limits_need_no_deep_stack_of_their_caller(pipe):
    wide = {"type": "object", "properties": dict.fromkeys(map(str, range(2000)), True)}
    usual = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as thread:
            list(thread.map(check_schema, [chain("references", 990), chain("objects", 330), wide]))
    finally:
        threading.stack_size(usual)
    assert pipe("Hi", json_schema=wide, max_new_tokens=8).texts[0].startswith("{")
    for more in {"anyOf": [wide] * 6}, {"required": list(map(str, range(2001)))}:
        with pytest.raises(ValueError, match="limit of 10,000 properties, or 2,000 in one"):
            check_schema(more)
    for levels in 121, 5000:
        with pytest.raises(ValueError, match="limit of 120 levels"):
            check_schema('{"items": ' * levels + "{}" + "}" * levels)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1, "format": "uint64"},
        {"type": "number", "minimum": -1.7976931348623157e308, "exclusiveMaximum": 1.7976931348623157e308},
        {"type": "number", "minimum": 5e-324, "maximum": 3.4028235e38},
        {"type": "array", "items": {"const": {"format": "path", "maximum": 1e19}}, "minItems": 1, "maxItems": 1},
        {"allOf": [{"type": "string", "format": "path", "pattern": "^a$", "maxLength": 2**63 - 1}]},
        {"type": "string", "format": "date"},
    ],
)
def test_schemas_as_generators_write_them(pipe, schema):
    ending = dict.fromkeys(pipe.processor.prompter.tokenizer.stop_ids, 100)
    answer = json.loads(pipe("Hi", json_schema=schema, max_new_tokens=80, logit_bias=ending).texts[0])
    jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker(["date"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file(tmp_path, capsys, encoding):
    command = ["generate", str(tiny.F16), "--prompt", "Hi", "--json-schema", str(path := tmp_path / "s.json")]
    path.write_text('{"const": "é"}\r\n', encoding)
    assert (main(command), capsys.readouterr().out) == (0, '"é"\n')
    for text, cause in [
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"type": "string", "pattern": "(?=a)"}', "its pattern (?=a)"),
        ('{"type": "integer", "minimum": 1e30}', "its minimum"),
        ('{"properties": {"a": {}}, "required": 3}', "'required'"),
        ("{'a': 1}", "not JSON"),
    ]:
        path.write_text(text, encoding)
        assert main(command) == 1
        assert f"{path}: " in (error := capsys.readouterr().err)
        assert cause in error


def test_an_id_among_a_schemas_examples_does_not_make_it_deep():
    optional = {"anyOf": [{"$ref": "#/$defs/leaf"}, {"type": "null"}]}
    models = {f"m{index}": {"properties": dict.fromkeys("abcde", optional)} for index in range(50)}
    leaf = {"properties": {"id": {"const": 1}}, "examples": [{"id": "a1"}]}
    assert json.loads(prepared({"$ref": "#/$defs/m0", "$defs": models | {"leaf": leaf}}))["$defs"]["leaf"]["examples"]
