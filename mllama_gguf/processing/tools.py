"""Tools in OpenAI's shapes: which of them an answer may call, and how a prompt describes them."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from diffusers.utils import BaseOutput

from mllama_gguf.errors import InputError, LimitError

MAX_TOOLS = 512

_SHOWN = "name", "description", "parameters", "return"  # transformers makes the last from a function's annotation.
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
        if (arguments := json_object(function.get("arguments") or {})) is None:
            raise InputError(f"The arguments of the call of {name!r:.80} are not a JSON object.")
        return cls(name, arguments)

    def text(self) -> str:
        return json.dumps({"name": self.name, "parameters": self.arguments}, ensure_ascii=False)


@dataclass(frozen=True)
class Tools:
    functions: dict[str, dict[str, Any]]  # By name: each one's name, description and parameters.
    required: Sequence[str] = ()  # The names of which the answer must call one. Empty if it may be text.
    strict: frozenset[str] = frozenset()  # Those whose calls follow their schemas even where no call is required.

    @classmethod
    def parse(cls, tools: Any, choice: Any) -> Self | None:
        """None if the answer can call none."""
        if choice == "none":
            return None
        if not isinstance(tools, list | tuple | None):
            raise InputError(f"tools must be a list, got {tools!r:.200}.")
        if len(tools or ()) > MAX_TOOLS:
            raise LimitError(f"There are {len(tools or ())} tools, and the limit is {MAX_TOOLS}.")
        given: dict[str, dict[str, Any]] = {}
        for function in map(_function, tools or ()):
            if given.setdefault(function["name"], function) is not function:
                raise InputError(f"Two tools are named {function['name']!r:.80}.")

        match choice:
            case {"type": "allowed_tools"}:
                given, choice = _allowed(given, choice)
        functions = {
            name: {key: each[key] for key in _SHOWN if each.get(key) is not None} for name, each in given.items()
        }
        match choice:
            case None | "auto":
                strict = frozenset(name for name, function in given.items() if function.get("strict") is True)
                return cls(functions, strict=strict) if functions else None
            case "required" if functions:
                return cls(functions, list(functions))
            case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
                _check_offered([name], functions)
                return cls(functions, [name])
        raise InputError(
            "tool_choice is 'auto' or 'none', or with tools, 'required', {'type': 'function', 'function': "
            f"{{'name': NAME}}}} or of the type 'allowed_tools'. It is {choice!r:.200}."
        )

    def beside_an_image(self) -> Self | None:
        """Llama 3.2 Vision makes no call of its own accord there, and a list of tools can take minutes to prefill."""
        return self if self.required else None

    @property
    def listed(self) -> list[dict[str, Any]]:
        """As chat templates take them."""
        return [{"type": "function", "function": function} for function in self.functions.values()]

    def description(self) -> str:
        """For a system message. If the list came last, a small model would answer with a copy of it."""
        listing = (json.dumps(each, ensure_ascii=False) for each in self.listed)
        return "\n\n".join(["You can call these functions:", *listing, _INSTRUCTIONS])


def _allowed(functions: dict[str, dict[str, Any]], choice: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], str]:
    """The functions that it allows, and its mode. Chat completions nest these, and the Responses API does not."""
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
            names = {_function(tool)["name"] for tool in tools}
            _check_offered(names, functions)
            return {name: function for name, function in functions.items() if name in names}, mode
    raise InputError(f"allowed_tools has a mode, 'auto' or 'required', and a list of tools, got {choice!r:.200}.")


def _check_offered(names: Iterable[str], functions: Mapping[str, Any]) -> None:
    if unknown := sorted(name for name in names if name not in functions):
        raise InputError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools.")


def _function(tool: Any) -> dict[str, Any]:
    """From the shape of chat completions, the flat one of the Responses API, or a Python function."""
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        tool = get_json_schema(tool)
    if not isinstance(tool, Mapping) or (tool.get("type") or "function") != "function":
        raise InputError(f"Only tools of the type 'function' are supported, got {tool!r:.200}.")
    function = json_object(tool.get("function", tool)) or {}
    if not (isinstance(name := function.get("name"), str) and name):
        raise InputError(f"A tool needs a function with a name, all in JSON's types, got {tool!r:.200}.")
    if not isinstance(function.get("parameters") or {}, dict):
        raise InputError(f"The parameters of the tool {name!r:.80} must be a JSON schema.")
    return function


def json_object(given: Any) -> dict[str, Any] | None:
    """A copy of a mapping, or what text spells, if that is a JSON object that every client can read."""
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(given) if isinstance(given, str) else given
        if isinstance(value, Mapping):
            return json.loads(json.dumps(dict(value), ensure_ascii=False, allow_nan=False).encode())
    return None
