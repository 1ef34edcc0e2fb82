"""Encodes a conversation as token ids. Text that spells a special token stays text."""

import itertools
import re
from collections.abc import Container, Mapping
from typing import Any

from mllama_gguf.errors import InputError, warn_once
from mllama_gguf.processing import sandbox
from mllama_gguf.processing.messages import Turn
from mllama_gguf.processing.tokenizer import BOS, END_HEADER, END_OF_TURN, IMAGE, START_HEADER, Tokenizer
from mllama_gguf.processing.tools import Tools

_METAS_REFUSAL = "images is incompatible with system messages"
# A template reads a turn's content as a string or as a list of parts. These are the roles that it may want lists for.
_LISTED_ROLES = (), ("user",), ("user", "assistant", "ipython"), ("user", "assistant", "ipython", "system")
_TAG = re.compile(r"(</?\w{1,32}>)")
_OUR_VARIABLES = {"messages", "add_generation_prompt", "bos_token", "eos_token", "tools", "documents"}


def encode_chat(
    turns: list[Turn],
    tokenizer: Tokenizer,
    template: str,
    variables: Mapping[str, Any] | None = None,
    continuing: bool = False,
    *,
    add_generation_prompt: bool = True,
    tools: Tools | None = None,
) -> list[int]:
    """Ids up to where the answer starts, by `template` or else by Llama 3's format.

    The answer is a new turn of the assistant's, or if `continuing`, the rest of the last turn. With neither that nor
    `add_generation_prompt` there is no answer, and the ids end with the last turn.
    """
    check_variables(variables)
    generation_prompt = add_generation_prompt and not continuing
    if continuing and (turns[-1].role != "assistant" or turns[-1].parts[-1:] in ([], [None])):
        raise InputError("continue_final_message needs a last message that is the assistant's and ends with text.")
    if tools or any(turn.calls for turn in turns):
        if re.search(r"\btools\b" if tools else "tool_calls", template):
            renderer = _Renderer(turns, tokenizer, template, variables or {}, continuing, generation_prompt, tools)
            if ids := renderer.ids_if_complete():
                return ids
            warn_once(f"{tokenizer.path}: the chat template cannot render some tools or calls, which go in as text.")
        turns = _with_tools_as_text(turns, tools, tokenizer)
    if not template:
        if not tokenizer.is_llama_3:
            raise InputError(f"{tokenizer.path} has no chat template. Give the whole prompt, with raw=True or --raw.")
        if variables:
            warn_once(f"{tokenizer.path} has no chat template, so chat_template_kwargs have no effect.")
        return _encode_built_in(turns, tokenizer, continuing, generation_prompt)

    renderer = _Renderer(turns, tokenizer, template, variables or {}, continuing, generation_prompt)
    try:
        listed, left_out = renderer.content_format()
        ids = renderer.ids(listed)
    except sandbox.Refusal as refusal:
        # Meta's first template refuses a system message with an image, though the model takes one.
        if _METAS_REFUSAL in str(refusal):
            return _encode_built_in(turns, tokenizer, continuing, generation_prompt)
        raise
    placed, images = sum(token == tokenizer.image_id for token in ids), sum(turn.parts.count(None) for turn in turns)
    if images and not placed:
        warn_once("The file's chat template places no image. Using Llama 3's format instead.")
        return _encode_built_in(turns, tokenizer, continuing, generation_prompt)
    if placed != images:
        raise InputError(f"{tokenizer.path}: the chat template places {placed} images, and there are {images}.")

    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=None)
    if last_question in left_out:
        raise InputError(f"{tokenizer.path}: the chat template leaves out the user's text, or its end. See --raw.")
    for role in sorted({turns[index].role for index in left_out}):
        warn_once(f"{tokenizer.path}: the chat template leaves out the text of some {role} messages.")
    return ids


def check_variables(variables: object) -> None:
    if variables is None:
        return
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise InputError(f"chat_template_kwargs must map names to values, got {variables!r:.200}.")
    if "messages" in variables:
        raise InputError("chat_template_kwargs cannot replace the messages.")


def _with_tools_as_text(turns: list[Turn], tools: Tools | None, tokenizer: Tokenizer) -> list[Turn]:
    """The system message lists the tools in our own words, and a call is the assistant's text, in Llama 3's JSON."""
    turns = [
        Turn(role, [*parts, "\n" * any(parts) + "\n".join(call.text() for call in calls)] if calls else parts)
        for role, parts, calls in turns
    ]
    if tools is None:
        return turns
    own = turns.pop(0).parts if turns[0].role == "system" else []
    description = "Environment: ipython\n\n" * tokenizer.is_llama_3 + tools.description() + "\n\n" * any(own)
    return [Turn("system", [description, *own]), *turns]


def _encode_built_in(turns: list[Turn], tokenizer: Tokenizer, continuing: bool, generation_prompt: bool) -> list[int]:
    def header(role: str) -> list[int]:
        return tokenizer.encode_raw(f"{START_HEADER}{role}{END_HEADER}\n\n")

    ids = [tokenizer.special[BOS]]
    for turn in turns:
        ids += header(turn.role)
        for part in turn.parts:
            ids += [tokenizer.special[IMAGE]] if part is None else tokenizer.encode(part)
        ids.append(tokenizer.special[END_OF_TURN])
    return ids[:-1] if continuing else ids + header("assistant") * generation_prompt


class _Renderer:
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
        except RecursionError:
            raise InputError("chat_template_kwargs or the tools are nested too deeply.") from None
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
        """None if the template fails, or leaves out an image or the text of a turn that has no tool calls."""
        try:
            listed, left_out = self.content_format()
            ids = self.ids(listed)
        except InputError as error:
            if isinstance(error.__cause__, sandbox.BudgetExceeded):
                raise
            return None
        placed = sum(token == self._tokenizer.image_id for token in ids)
        has_images = placed == sum(turn.parts.count(None) for turn in self._turns)
        return ids if has_images and all(self._calls[index] for index in left_out) else None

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
                if isinstance(error.__cause__, sandbox.BudgetExceeded) or _METAS_REFUSAL in str(error):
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
        text = self._continued_text(listed) if self._continuing else self._render(self._turns, listed)
        read = sandbox.compiled(self._template).variables
        if not self._variables.keys() <= read:
            others = ", ".join(sorted(read - _OUR_VARIABLES)) or "none"
            warn_once(f"Some chat_template_kwargs have no effect. The template's own variables are: {others:.500}.")
        return self._tokenizer.encode_raw(text, restore={ord(new): chr(old) for old, new in self._escapes.items()})

    def _continued_text(self, listed: Container[str]) -> str:
        """The text up to the end of the last message's. As in transformers, a template that trims it still does."""
        *earlier, (role, parts, _) = self._turns
        marked = Turn(role, [*parts[:-1], f"{parts[-1]}{self._mark} "])
        text, found, after = self._render([*earlier, marked], listed).rpartition(self._mark)
        if not found:
            raise InputError(f"{self._tokenizer.path}: the chat template leaves out the message to be continued.")
        return text if after.startswith(" ") else text.rstrip()

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.translate(self._escapes)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list | tuple | set) else value

    def _render(self, turns: list[Turn], listed: Container[str]) -> str:
        tokenizer = self._tokenizer

        def content(turn: Turn) -> str | list[dict[str, str]]:
            if None not in turn.parts and turn.role not in listed:
                return "".join(filter(None, turn.parts))
            return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in turn.parts]

        def role(turn: Turn) -> str:
            return "tool" if turn.role == "ipython" and not tokenizer.is_llama_3 else turn.role

        def spelling(token: int | None) -> str:
            return "" if token is None else tokenizer.tokens[token]

        ours = {
            "messages": [
                {"role": role(turn), "content": content(turn)} | ({"tool_calls": calls} if calls else {})
                for turn, calls in zip(turns, self._calls, strict=True)
            ],
            "add_generation_prompt": self._generation_prompt,
            "bos_token": spelling(tokenizer.bos_id),
            "eos_token": spelling(tokenizer.end_of_turn_id),
            "tools": self._tools,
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
