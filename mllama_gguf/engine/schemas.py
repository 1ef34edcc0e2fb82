"""Reads a JSON schema, holds it to the limits, and puts it into the terms that llguidance takes."""

import functools
import graphlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from mllama_gguf.errors import InputError, LimitError
from mllama_gguf.processing.tools import Tools

Schema = Mapping[str, Any] | str | type  # The last is a pydantic model.

MAX_SCHEMA_BYTES = 1 << 20
MAX_NESTING = 120  # Of the JSON as it is written. llguidance's parser stops at 128.
MAX_DEPTH = 1000  # With each reference followed.
MAX_PROPERTIES = 10_000  # In all objects together. llguidance has 65,000 symbols, and each takes a few.
MAX_WIDTH = 2000  # The properties of one object. Compiling takes time by their square.

_DEFINITIONS = "$defs", "definitions"
_NAMING = "properties", "patternProperties", "dependentSchemas", "dependencies", *_DEFINITIONS  # Keys are names there.
_VALUES = "const", "default", "enum", "example", "examples"  # What these hold is no schema.
_JOINING, _OPENING = {"$ref", "anyOf", "oneOf"}, {"additionalProperties", "patternProperties", "minProperties"}
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # With the way that narrows.
_LARGEST, _SMALLEST = 2**63 - 1024, 1e-18  # The bounds that llguidance can spell.
_COUNTS, _LARGEST_COUNT = ("maxLength", "maxItems", "maxProperties"), 2**31 - 1


def prepared(schema: Schema) -> str:
    parsed = _parsed(schema)
    if _depth(parsed) > MAX_DEPTH:
        raise InputError(f"The JSON schema is deeper than the limit of {MAX_DEPTH} levels, with each $ref followed.")
    widths = [max(_count(each, "properties"), _count(each, "required")) for each, _ in _nested(parsed)]
    if sum(widths) > MAX_PROPERTIES or max(widths) > MAX_WIDTH:
        raise InputError(
            f"The JSON schema has more than the limit of {MAX_PROPERTIES:,} properties, or {MAX_WIDTH:,} in one object."
        )
    parts = list(_parts(parsed))
    _close(parts)
    for part in parts:
        _narrow(part)
        if isinstance(name := part.get("format"), str) and not _is_enforced(name[:100]):
            del part["format"]  # The specification makes an unknown format a mere note.
    return json.dumps(parsed)


def with_tools(schema: Schema | None, tools: Tools) -> Schema | None:
    """What an answer must follow: a required call, or with a `schema`, that or any call."""
    if schema is None and not tools.required:
        return None
    parts, choices = dict[str, Any](), list[dict[str, Any]]()
    for index, name in enumerate(tools.required or tools.functions):
        parts[f"tool{index}"] = arguments_schema(tools.functions[name])
        properties = {"name": {"const": name}, "parameters": {"$ref": f"#/$defs/tool{index}"}}
        choices.append({"type": "object", "properties": properties, "required": list(properties)})
        choices[-1]["additionalProperties"] = False
    if schema is not None and not tools.required:
        parts["answer"] = _parsed(schema)
        choices.append({"$ref": "#/$defs/answer"})
    for name, part in parts.items():  # Each was a document of its own.
        for key in "$id", "$schema":
            part.pop(key, None)
        for each in _referring(part):
            each["$ref"] = f"#/$defs/{name}{each['$ref'][1:]}"
    return {"anyOf": choices, "$defs": parts}


def arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {"type": "object"} | _parsed(function.get("parameters") or {})
    if not arguments.get("properties") and not arguments.keys() & {*_JOINING, *_OPENING, "allOf", "required"}:
        arguments["additionalProperties"] = False
    for part in _parts(arguments):
        if isinstance(types := part.get("type"), str) and "," in types:  # How Ollama's client writes a union.
            part["type"] = [each.strip() for each in types.split(",")]
    return arguments


def _referring(root: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts whose `$ref` points within it. Whatever one points at is a schema, under any name."""
    found, seen, pending = dict[int, dict[str, Any]](), {id(root)}, [root]
    while pending:
        for each, _ in _nested(pending.pop(), _VALUES):
            if isinstance(each, dict) and isinstance(ref := each.get("$ref"), str) and f"{ref}/".startswith("#/"):
                found[id(each)] = each
                if id(place := _pointed(root, ref)) not in seen:
                    seen.add(id(place))
                    pending.append(place)
    return list(found.values())


def _parsed(schema: Schema) -> dict[str, Any]:
    """A copy, in JSON's own types."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, type) and hasattr(parsed, "model_json_schema"):
            parsed = parsed.model_json_schema()
        if not isinstance(parsed, Mapping):
            raise TypeError(f"it must be a dict, the text of a JSON object or a pydantic class, got {parsed!r:.80}")
        text = json.dumps(dict(parsed), allow_nan=False)
        copy = json.loads(text) if len(text) <= MAX_SCHEMA_BYTES else None
    except RecursionError:
        raise InputError(f"The JSON schema is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"The JSON schema cannot be read: {error}.") from None
    if copy is None:
        raise LimitError(f"The JSON schema is larger than the limit of {MAX_SCHEMA_BYTES >> 20} MiB.")
    if any(level > MAX_NESTING for _, level in _nested(copy)):
        raise InputError(f"The JSON schema is nested deeper than the limit of {MAX_NESTING} levels.")
    return copy


def _count(value: object, key: str) -> int:
    return len(found) if isinstance(value, dict) and isinstance(found := value.get(key), dict | list) else 0


def _nested(value: object, without: tuple[str, ...] = ()) -> Iterator[tuple[Any, int]]:
    """Each object and array in it, with its level. The keywords `without` are passed over."""
    pending = [(value, 1, True)]
    while pending:
        value, level, has_keywords = pending.pop()
        if isinstance(value, list):
            yield value, level
            pending += [(each, level + 1, True) for each in value]
        elif isinstance(value, dict):
            yield value, level
            for key, each in value.items():
                if not (has_keywords and key in without):
                    pending.append((each, level + 1, not (has_keywords and key in _NAMING)))


def _depth(root: dict[str, Any]) -> int:
    """At least the most levels that following references can go through, without coming to a definition twice."""
    objects = [each for each, _ in _nested(root) if isinstance(each, dict)]
    places = {ref: _pointed(root, ref) for each in objects if isinstance(ref := each.get("$ref"), str)}
    below = (each for each, level in _nested(root, _VALUES) if level > 1 and isinstance(each, dict))
    rebased = any(isinstance(each.get(key), str) for each in below for key in ("$id", "id"))
    if rebased or any(place is None for place in places.values()):
        # A reference by name or by address could lead to any other.
        return sum(level for each, level in _nested(root) if isinstance(each, dict) and "$ref" in each)

    levels: dict[int, int] = {}
    leads_to: dict[int, set[int]] = {}
    for place in {id(each): each for each in [root, *places.values()]}.values():
        inside = list(_nested(place, _DEFINITIONS))
        refs = (each.get("$ref") for each, _ in inside if isinstance(each, dict))
        levels[id(place)] = max((level for _, level in inside), default=1)
        leads_to[id(place)] = {id(places[ref]) for ref in refs if isinstance(ref, str)} - {id(place)}

    order, depths = graphlib.TopologicalSorter(leads_to), dict[int, int]()
    with suppress(graphlib.CycleError):
        order.prepare()
    while ready := order.get_ready():
        depths |= {each: levels[each] + max(map(depths.__getitem__, leads_to[each]), default=0) for each in ready}
        order.done(*ready)
    # Those that are left lead into a cycle, and may all lie on one path.
    return max(depths.values(), default=0) + sum(levels[each] for each in levels.keys() - depths.keys())


def _pointed(root: dict[str, Any], ref: str) -> Any:
    """What a JSON pointer within the document names, or None."""
    start, *steps = unquote(ref).split("/")
    place: Any = root
    try:
        for step in steps:
            place = place[int(step) if isinstance(place, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return place if start == "#" else None


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    """The schema and those within it, but no value that only looks like one, as under `const`."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key in "items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf":
            yield from _parts(schema.get(key))
        for key in "properties", "patternProperties", *_DEFINITIONS:
            if isinstance(named := schema.get(key), dict):
                yield from _parts(list(named.values()))


def _close(parts: list[dict[str, Any]]) -> None:
    """Objects get only the properties that they list, unless they say otherwise, as in Ollama."""
    listing = [part for part in parts if part.get("properties") and isinstance(part["properties"], dict)]
    # Where parts add up to one object, closing each would rule out the others' properties.
    if any("allOf" in part for part in parts) or any(part.keys() & _JOINING for part in listing):
        return
    for part in listing:
        required = part["required"] if _count(part, "required") else []
        if not part.keys() & _OPENING and all(str(name) in part["properties"] for name in required):
            part["additionalProperties"] = False


def _narrow(part: dict[str, Any]) -> None:
    """Generators write out the bounds of int64 or of a double. An answer within narrower ones still fits them."""
    for key, inwards in _BOUNDS.items():
        if not isinstance(bound := part.get(key), int | float):
            continue
        if bound * inwards > _LARGEST:
            raise InputError(f"The JSON schema cannot be followed: its {key} allows only numbers past 64 bits.")
        if abs(bound) > _LARGEST:
            part[key] = -inwards * _LARGEST
        elif 0 < abs(bound) < _SMALLEST:
            part[key] = inwards * _SMALLEST if bound * inwards > 0 else 0
    for key in _COUNTS:
        if type(part.get(key)) is int:
            part[key] = min(part[key], _LARGEST_COUNT)


@functools.lru_cache(maxsize=256)
def _is_enforced(name: str) -> bool:
    from llguidance import LLMatcher

    schema = json.dumps({"type": "string", "format": name.encode(errors="replace").decode()})
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
