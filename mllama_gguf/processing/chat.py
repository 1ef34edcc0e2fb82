"""Encodes a conversation as token ids. Text that spells a special token stays text."""

import functools
import re
from collections.abc import Container, Mapping
from typing import Any

from mllama_gguf.errors import InputError, warn_of_loss, warn_once
from mllama_gguf.processing import sandbox
from mllama_gguf.processing.messages import Turn
from mllama_gguf.processing.renderer import METAS_REFUSAL, Renderer
from mllama_gguf.processing.tokenizer import BOS, END_HEADER, END_OF_TURN, IMAGE, START_HEADER, Tokenizer
from mllama_gguf.processing.tools import Tools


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
    renderer_of = functools.partial(
        Renderer,
        tokenizer=tokenizer,
        template=template,
        variables=variables or {},
        continuing=continuing,
        generation_prompt=generation_prompt,
    )
    if tools or any(turn.calls for turn in turns):
        if re.search(r"\btools\b" if tools else "tool_calls", template):
            ended = len(turns) - continuing
            apart = _with_calls_apart(turns[:ended]) + turns[ended:]
            for each in [turns] if apart == turns else [turns, apart]:
                if ids := renderer_of(each, tools=tools).ids_if_complete():
                    return ids
            warn_once(f"{tokenizer.path}: the chat template cannot render some tools or calls, which go in as text.")
        turns = _with_tools_as_text(turns, tools, tokenizer)
    if not template:
        if not tokenizer.is_llama_3:
            raise InputError(f"{tokenizer.path} has no chat template. Give the whole prompt, with raw=True or --raw.")
        if variables:
            warn_of_loss(f"{tokenizer.path} has no chat template, so chat_template_kwargs have no effect.")
        return _encode_built_in(turns, tokenizer, continuing, generation_prompt)

    renderer = renderer_of(turns)
    try:
        listed, left_out = renderer.content_format()
        if (reworded := _as_the_users(turns, left_out)) != turns:
            turns, renderer = reworded, renderer_of(reworded)
            listed, left_out = renderer.content_format()
        ids = renderer.ids(listed)
    except sandbox.Refusal as refusal:
        # Meta's first template refuses a system message with an image, though the model takes one.
        if METAS_REFUSAL in str(refusal):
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
        warn_of_loss(f"{tokenizer.path}: the chat template leaves out the text of some {role} messages.")
    return ids


def check_variables(variables: object) -> None:
    if variables is None:
        return
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise InputError(f"chat_template_kwargs must map names to values, got {variables!r:.200}.")
    if "messages" in variables:
        raise InputError("chat_template_kwargs cannot replace the messages.")


def _with_calls_apart(turns: list[Turn]) -> list[Turn]:
    """A turn with both text and calls becomes two, since Meta's template would show only its calls."""
    apart = list[Turn]()
    for role, parts, calls in turns:
        apart += [Turn(role, parts), Turn(role, [], calls)] if calls and any(parts) else [Turn(role, parts, calls)]
    return apart


def _as_the_users(turns: list[Turn], left_out: Container[int]) -> list[Turn]:
    """For a template that knows no system messages or no results: the user says them, together with what is next."""
    reworded, joining = list[Turn](), False
    for index, turn in enumerate(turns):
        is_moved = index in left_out and turn.role in ("system", "ipython")
        if joining and (is_moved or turn.role == "user"):
            reworded[-1] = Turn("user", [*reworded[-1].parts, "\n\n", *turn.parts])
        else:
            reworded.append(Turn("user", turn.parts) if is_moved else turn)
        joining = is_moved
    return reworded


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
