"""Runs a chat template on a conversation, and finds what the template leaves out."""

import itertools
import json
import re
from collections.abc import Container, Mapping
from typing import Any

from mllama_gguf.errors import InputError, warn_of_loss
from mllama_gguf.processing import sandbox
from mllama_gguf.processing.messages import JsonText, Turn
from mllama_gguf.processing.tokenizer import Tokenizer
from mllama_gguf.processing.tools import Tools

METAS_REFUSAL = "images is incompatible with system messages"
# A template reads a turn's content as a string or as a list of parts. These are the roles that it may want lists for.
_LISTED_ROLES = (), ("user",), ("user", "assistant", "ipython"), ("user", "assistant", "ipython", "system")
_TAG = re.compile(r"(</?\w{1,32}>)")
_OUR_VARIABLES = {"messages", "add_generation_prompt", "bos_token", "eos_token", "tools", "documents"}


class Renderer:
    """While the template runs, each character that could open a special token is swapped for an unused one."""

    def __init__(
        self,
        turns: list[Turn],
        tokenizer: Tokenizer,
        template: str,
        variables: Mapping[str, Any],
        continuing: bool,
        generation_prompt: bool,
        tools: Tools | None = None,
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._continuing, self._generation_prompt = continuing, generation_prompt
        try:
            calls = [[{"type": "function", "function": dict(call)} for call in turn.calls] for turn in turns]
            values = [variables, tools and tools.listed, calls]
            used = set(template).union(*(part for turn in turns for part in turn.parts if part), *_strings(values))
            unused = (chr(code) for code in range(0xF0000, 0x110000) if chr(code) not in used)
            openers = {token[0] for token in tokenizer.special}
            self._mark, *placeholders = itertools.islice(unused, len(openers) + 1)
            self._escapes = dict(zip(map(ord, openers), placeholders, strict=True))
            self._variables, self._tools, self._calls = self._escaped(values)
            self._results = {  # By turn: tools' results that are objects or lists.
                index: self._escaped(json.loads(part))
                for index, (role, parts, _) in enumerate(turns)
                for part in parts
                if role == "ipython" and isinstance(part, JsonText) and part[0] in "{["
            }
        except RecursionError:
            raise InputError("chat_template_kwargs, the tools or their results are nested too deeply.") from None
        except ValueError:
            raise InputError("The text holds nearly every private-use character of Unicode.") from None
        self._tags = set(_TAG.findall(template))
        self._turns = [Turn(role, [part and self._text(role, part) for part in parts]) for role, parts, _ in turns]

    def _text(self, role: str, text: str) -> str:
        """A tag that the template looks for, such as </think>, stays. If it is a token, only the model's own does."""

        def stays(tag: str) -> bool:
            own = role == "assistant" and tag in ("<think>", "</think>")
            return tag in self._tags and (own or tag not in self._tokenizer.special)

        pieces = enumerate(_TAG.split(text))
        return "".join(piece if index % 2 and stays(piece) else self._escaped(piece) for index, piece in pieces)

    def ids_if_complete(self) -> list[int] | None:
        """None if the template fails, or leaves out an image, some text, a tool or a call."""
        try:
            listed, left_out = self.content_format()
            if left_out or not self._shows_functions(listed):
                return None
            ids = self.ids(listed)
        except InputError as error:
            if isinstance(error.__cause__, sandbox.BudgetExceeded):
                raise
            return None
        placed = sum(token == self._tokenizer.image_id for token in ids)
        return ids if placed == sum(turn.parts.count(None) for turn in self._turns) else None

    def _shows_functions(self, listed: Container[str]) -> bool:
        """Whether a mark after the name of each tool and call comes through."""
        marks = list[str]()

        def marked(entry: dict[str, Any]) -> dict[str, Any]:
            marks.append(str(len(marks)))
            name = f"{entry['function']['name']}{self._mark}{marks[-1]}{self._mark}"
            return entry | {"function": entry["function"] | {"name": name}}

        tools, calls = self._tools and list(map(marked, self._tools)), [list(map(marked, own)) for own in self._calls]
        return set(self._run(self._messages(self._turns, listed, calls), tools).split(self._mark)) >= set(marks)

    def _shows_results(self, listed: Container[str]) -> bool:
        """Whether the template writes a result that is an object or a list. Otherwise it gets their JSON."""
        marked = dict[int, Any]()
        for index, result in self._results.items():
            entry = {"result": f"{self._mark}{index}{self._mark}"}
            marked[index] = entry if isinstance(result, dict) else [entry]
        try:
            return set(self._render(self._turns, listed, marked).split(self._mark)) >= set(map(str, marked))
        except InputError as error:
            if isinstance(error.__cause__, sandbox.BudgetExceeded):
                raise
            return False

    def content_format(self) -> tuple[Container[str], set[int]]:
        """The roles whose content goes in as lists, and the turns whose text the template leaves out even so.

        It looks for a mark after each text, which itself might be trimmed, escaped, or a word of the template's own.
        """
        last = len(self._turns) - 1, len(self._turns[-1].parts) - 1
        marks = {
            (index, place): f"{index}.{place}"
            for index, turn in enumerate(self._turns)
            for place, part in enumerate(turn.parts)
            if part or (self._continuing and (index, place) == last)
        }
        marked = [Turn(role, list(parts)) for role, parts, _ in self._turns]
        for (index, place), mark in marks.items():
            marked[index].parts[place] = f"{marked[index].parts[place]}{self._mark}{mark}{self._mark}"
        forms, errors = [], []
        for listed in _LISTED_ROLES:
            try:
                shown = set(self._render(marked, listed).split(self._mark))
            except InputError as error:
                if isinstance(error.__cause__, sandbox.BudgetExceeded) or METAS_REFUSAL in str(error):
                    raise
                errors.append(error)
                continue
            forms.append((listed, {index for (index, _), mark in marks.items() if mark not in shown}))
            if not forms[-1][1]:
                break
        if not forms:
            raise next((error for error in errors if isinstance(error, sandbox.Refusal)), errors[0])
        return min(forms, key=lambda form: len(form[1]))

    def ids(self, listed: Container[str]) -> list[int]:
        results = self._results if self._results and self._shows_results(listed) else {}
        text = self._continued_text(listed, results) if self._continuing else self._render(self._turns, listed, results)
        read = sandbox.compiled(self._template).variables
        if not self._variables.keys() <= read:
            others = ", ".join(sorted(read - _OUR_VARIABLES)) or "none"
            warn_of_loss(f"Some chat_template_kwargs have no effect. The template's own variables are: {others:.500}.")
        return self._tokenizer.encode_raw(text, restore={ord(new): chr(old) for old, new in self._escapes.items()})

    def _continued_text(self, listed: Container[str], results: Mapping[int, Any]) -> str:
        """The text up to the end of the last message's. As in transformers, a template that trims it still does."""
        *earlier, (role, parts, _) = self._turns
        marked = Turn(role, [*parts[:-1], f"{parts[-1]}{self._mark} "])
        text, found, after = self._render([*earlier, marked], listed, results).rpartition(self._mark)
        if not found:
            raise InputError(f"{self._tokenizer.path}: the chat template leaves out the message to be continued.")
        return text if after.startswith(" ") else text.rstrip()

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.translate(self._escapes)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list | tuple | set) else value

    def _render(self, turns: list[Turn], listed: Container[str], results: Mapping[int, Any] | None = None) -> str:
        messages = self._messages(turns, listed, self._calls)
        for index, result in (results or {}).items():
            messages[index]["content"] = result
        return self._run(messages, self._tools)

    def _messages(self, turns: list[Turn], listed: Container[str], calls: list[Any]) -> list[dict[str, Any]]:
        def content(turn: Turn) -> str | list[dict[str, str]]:
            if None not in turn.parts and turn.role not in listed:
                return "".join(filter(None, turn.parts))
            return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in turn.parts]

        def role(turn: Turn) -> str:
            return "tool" if turn.role == "ipython" and not self._tokenizer.is_llama_3 else turn.role

        return [
            {"role": role(turn), "content": content(turn)} | ({"tool_calls": own} if own else {})
            for turn, own in zip(turns, calls, strict=True)
        ]

    def _run(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
        tokenizer = self._tokenizer

        def spelling(token: int | None) -> str:
            return "" if token is None else tokenizer.tokens[token]

        ours = {
            "messages": messages,
            "add_generation_prompt": self._generation_prompt,
            "bos_token": spelling(tokenizer.bos_id),
            "eos_token": spelling(tokenizer.end_of_turn_id),
            "tools": tools,
            "documents": None,
        }
        try:
            return sandbox.compiled(self._template).render(ours | self._variables)
        except sandbox.Refusal:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"{tokenizer.path}: the chat template failed: {error!s:.300}. Use raw=True or --raw."
            ) from error


def _strings(value: object) -> list[str]:
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return [text for each in value for text in _strings(each)]
    return [value] if isinstance(value, str) else []
