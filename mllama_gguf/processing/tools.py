"""Tools in OpenAI's shapes: how a prompt describes them, and how a call is told from text."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from diffusers.utils import BaseOutput

from mllama_gguf.errors import InputError, LimitError

MAX_TOOLS = 512

_ARGUMENTS = "parameters", "arguments"  # Llama's word, and that of most other models.
_BETWEEN_CALLS = re.compile(r"(?:[\s;,]|</?tool_call>)*")
# How a call may begin, without white space.
_OPENINGS = [
    "".join(parts)
    for parts in itertools.product(
        ["", "<tool_call>"], ["{", "[{"], ['"name":', '"type":"function"', *(f'"{key}":' for key in _ARGUMENTS)]
    )
]
_INSTRUCTIONS = (
    'If one of them is needed, answer with nothing but a JSON object of the form {"name": "function_name", '
    '"parameters": {"argument": "value"}}, and its result comes in the next message. Otherwise answer in plain text.'
)


@dataclass
class ToolCall(BaseOutput):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def read(cls, given: Any) -> Self:
        """One of an earlier message's. Its arguments may be the text of a JSON object."""
        function = given.get("function", given) if isinstance(given, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            raise InputError(f"A tool call has a function with a name and arguments, got {given!r:.200}.")
        if (arguments := _json_object(function.get("arguments") or {})) is None:
            raise InputError(f"The arguments of the call of {name!r:.80} are not a JSON object.")
        return cls(name, arguments)

    def text(self) -> str:
        return json.dumps({"name": self.name, "parameters": self.arguments}, ensure_ascii=False)


@dataclass(frozen=True)
class Tools:
    functions: dict[str, dict[str, Any]]  # By name: each one's name, description and parameters.
    required: Sequence[str] = ()  # The names of which the answer must call one. Empty if it may be text.

    @classmethod
    def parse(cls, tools: Any, choice: Any) -> Self | None:
        """None if the answer can call none."""
        if choice == "none":
            return None
        if not isinstance(tools, list | tuple | None):
            raise InputError(f"tools must be a list, got {tools!r:.200}.")
        if len(tools or ()) > MAX_TOOLS:
            raise LimitError(f"There are {len(tools or ())} tools, and the limit is {MAX_TOOLS}.")
        functions: dict[str, dict[str, Any]] = {}
        for function in map(_function, tools or ()):
            if functions.setdefault(function["name"], function) is not function:
                raise InputError(f"Two tools are named {function['name']!r:.80}.")
        match choice:
            case None | "auto":
                return cls(functions) if functions else None
            case "required" if functions:
                return cls(functions, list(functions))
            case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
                if name not in functions:
                    raise InputError(f"tool_choice names {name!r:.80}, which is not among the tools.")
                return cls(functions, [name])
        raise InputError(
            "tool_choice is 'auto' or 'none', or with tools, 'required' or {'type': 'function', 'function': "
            f"{{'name': NAME}}}}. It is {choice!r:.200}."
        )

    @property
    def listed(self) -> list[dict[str, Any]]:
        """As chat templates take them."""
        return [{"type": "function", "function": function} for function in self.functions.values()]

    def description(self) -> str:
        """For a system message. If the list came last, a small model would answer with a copy of it."""
        listing = (json.dumps(each, ensure_ascii=False) for each in self.listed)
        return "\n\n".join(["You can call these functions:", *listing, _INSTRUCTIONS])

    def calls(self, text: str) -> list[ToolCall]:
        """Empty unless all of the text is calls of these tools."""
        decoder, found, at = json.JSONDecoder(), list[Any](), 0
        try:
            while (at := _BETWEEN_CALLS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
                value, at = decoder.raw_decode(text, at)
                found += value if isinstance(value, list) else [value]
        except (ValueError, RecursionError):
            return []
        calls = [call for call in map(self._call, found) if call]
        return calls if len(calls) == len(found) else []

    def _call(self, value: Any) -> ToolCall | None:
        match value:
            case {"name": str(name), **rest} if name in self.functions and rest.pop("type", "function") == "function":
                if len(rest) <= 1 and rest.keys() <= set(_ARGUMENTS):
                    arguments = _json_object(next(iter(rest.values()), {}))
                    return None if arguments is None else ToolCall(name, arguments)
        return None


def may_begin_a_call(text: str) -> bool:
    start = "".join(text[:256].split())
    return any(opening.startswith(start) or start.startswith(opening) for opening in _OPENINGS)


def _function(tool: Any) -> dict[str, Any]:
    """From the shape of chat completions, or the flat one of the Responses API."""
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise InputError(f"Only tools of the type 'function' are supported, got {tool!r:.200}.")
    function = _json_object(tool.get("function", tool)) or {}
    if not (isinstance(name := function.get("name"), str) and name):
        raise InputError(f"A tool needs a function with a name, all in JSON's types, got {tool!r:.200}.")
    if not isinstance(function.get("parameters") or {}, dict):
        raise InputError(f"The parameters of the tool {name!r:.80} must be a JSON schema.")
    return {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}


def _json_object(given: Any) -> dict[str, Any] | None:
    """A copy of a mapping, or what text spells, if that is a JSON object that every client can read."""
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(given) if isinstance(given, str) else given
        if isinstance(value, Mapping):
            return json.loads(json.dumps(dict(value), ensure_ascii=False, allow_nan=False).encode())
    return None
