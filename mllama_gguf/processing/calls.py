"""Tells an answer's tool calls from its text, as the answer is written. Llama writes a call in any of these forms:

    {"name": "weather", "parameters": {"city": "Oslo"}}, which may be nested under "function"
    <function=weather>{"city": "Oslo"}</function>
    [weather(city="Oslo")]
    brave_search.call(query="Oslo")
    <|python_tag|> and then a program, for the tool code_interpreter

`engine/call_grammar.py` must know how each of them begins.
"""

import ast
import itertools
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mllama_gguf.processing.tools import ToolCall, Tools, json_object

INTERPRETER = "code_interpreter"
TAG = "\ud800"  # Stands for the token <|python_tag|>. No decoded text has a surrogate, so none can pass for it.
SEPARATOR, MAX_SEPARATORS = r"[ \t\r\n;,\[\]]|</?tool_call>|</function>", 32

_ARGUMENTS = "parameters", "arguments"  # Llama's word, and that of most other models.
_MARKERS = TAG, "<function=", "<tool_call>"  # Only these begin a call after some text.
_JSON_OPENINGS = '{"name":', '{"type":"function"', '{"function":', *(f'{{"{key}":' for key in _ARGUMENTS)
_WINDOW = 512  # The characters that show whether a call begins.

_MARKER_START = re.compile(f"[<{TAG}]")
_BEFORE_CALLS = re.compile(f"(?:{SEPARATOR}){{0,{MAX_SEPARATORS}}}")
_BETWEEN_CALLS = re.compile(f"(?:{SEPARATOR}|{TAG})*")
_TAGGED_NAME, _PYTHON_NAME = re.compile(r"<function=([^>]+)>"), re.compile(r"([^\s(]+?)(?:\.call)?\(")
_KEYWORD, _AFTER_ARGUMENT = re.compile(r"\s*(?:([\w-]+)\s*=|\*\*)"), re.compile(r"\s*,?(\s*\))?")
_LEXEME = re.compile(r"""\s*(?:("{3}|'{3}|"|')(?:\\.|[^\\])*?\1|[\w.+-]+|[][{}(),:])""", re.DOTALL)
_JSON_WORDS = {"true": "True", "false": "False", "null": "None"}
_MEANT_AS_A_CALL = re.compile(r'\s*(?:\[?\s*\{\s*"|<function=|\[[\w.-]+\([\w-]+=|\w+\.call\(query=)')


class CallReader:
    """Holds text back for as long as it may be calls. They count only if nothing else follows them."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._held, self._has_text = tools, "", False
        in_python = (f"{name}{method}(" for name in tools.functions for method in ("", ".call"))
        self._openings = [*_MARKERS, *_JSON_OPENINGS, *in_python]

    def add(self, piece: str) -> str:
        """Returns what is now known to be text."""
        held = self._held + piece
        marked = (found.start() for found in _MARKER_START.finditer(held))
        places = itertools.chain(
            [] if self._has_text else [0], (at for at in marked if _may_open(held[at : at + _WINDOW], _MARKERS))
        )
        start = next((at for at in places if self._may_be_calls(held[at : at + _WINDOW])), len(held))
        self._held, self._has_text = held[start:], self._has_text or start > 0
        return held[:start].replace(TAG, "")

    def finish(self, *, is_whole: bool) -> tuple[str, list[ToolCall]]:
        """What was held back, as text or else as calls. `is_whole` is whether the model itself ended the answer."""
        calls = self._calls() or (self._program() if is_whole else [])
        return "" if calls else self._held.replace(TAG, ""), calls

    def _may_be_calls(self, text: str) -> bool:
        if INTERPRETER in self._tools.functions and text.lstrip().startswith(TAG):
            return True
        text = text.replace(TAG, "")
        text = text[_end_of(_BEFORE_CALLS, text, 0) :]
        return _may_open("".join(text.split()) if text.startswith("{") else text, self._openings)

    def _calls(self) -> list[ToolCall]:
        text, calls, at = self._held, list[ToolCall](), 0
        try:
            while (at := _end_of(_BETWEEN_CALLS, text, at)) < len(text):
                name, given, at = _call_at(text, at)
                if name not in self._tools.functions or (arguments := json_object(given)) is None:
                    return []
                calls.append(ToolCall(name, arguments))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # Those of `ast.literal_eval`.
            return []
        return calls

    def _program(self) -> list[ToolCall]:
        before, tag, code = self._held.partition(TAG)
        is_program = tag and not before.strip() and code.strip() and not _MEANT_AS_A_CALL.match(code)
        if not (is_program and takes_programs(self._tools)):
            return []
        properties = (self._tools.functions[INTERPRETER].get("parameters") or {}).get("properties")
        (name,) = properties if isinstance(properties, dict) and len(properties) == 1 else ["code"]
        return [ToolCall(INTERPRETER, {name: code.replace(TAG, "")})]


def takes_programs(tools: Tools) -> bool:
    """Whether a bare program is a call. It could not be held to a schema."""
    return INTERPRETER in tools.functions and INTERPRETER not in tools.strict


def _may_open(text: str, openings: Iterable[str]) -> bool:
    return any(opening.startswith(text) or text.startswith(opening) for opening in openings)


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    return _expect(pattern, text, at).end()


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := pattern.match(text, at)):
        raise ValueError(f"No call goes on at character {at}.")
    return found


def _call_at(text: str, at: int) -> tuple[str, Any, int]:
    """Its name, its arguments, and where it ends."""
    if text[at] == "{":
        value, end = json.JSONDecoder(strict=False).raw_decode(text, at)
        return *_json_call(value), end
    if tagged := _TAGGED_NAME.match(text, at):
        if text.startswith("</function>", tagged.end()):
            return tagged[1], {}, tagged.end()
        return tagged[1], *_literal_at(text, tagged.end())
    name = _expect(_PYTHON_NAME, text, at)
    return name[1], *_keywords_at(text, name.end())


def _json_call(value: dict[str, Any]) -> tuple[str, Any]:
    if value.pop("type", "function") == "function":
        match value:
            case {"function": dict(nested), **rest} if not rest and "function" not in nested:
                return _json_call(nested)
            case {"name": str(name), **rest} | {"function": str(name), **rest}:
                if len(rest) <= 1 and rest.keys() <= set(_ARGUMENTS):
                    return name, next(iter(rest.values()), {})
    raise ValueError("The object is no call.")


def _keywords_at(text: str, at: int) -> tuple[dict[str, Any], int]:
    """Up to the closing parenthesis. Python's own parser would refuse names such as `from` and `max-age`."""
    arguments = dict[str, Any]()
    while not (after := _expect(_AFTER_ARGUMENT, text, at))[1]:
        keyword = _expect(_KEYWORD, text, after.end())
        value, at = _literal_at(text, keyword.end())
        arguments |= {keyword[1]: value} if keyword[1] else value
    return arguments, after.end()


def _literal_at(text: str, at: int) -> tuple[Any, int]:
    """A value in JSON, in Python or in a mix of the two, and where it ends."""
    start, depth, in_python = at, 0, list[str]()
    while depth or not in_python:
        at = (found := _expect(_LEXEME, text, at)).end()
        lexeme = found[0].strip()
        depth += (lexeme in "([{") - (lexeme in ")]}")
        in_python.append(_JSON_WORDS.get(lexeme, lexeme))
    with suppress(ValueError):
        return json.loads(text[start:at], strict=False), at
    return ast.literal_eval(" ".join(in_python)), at
