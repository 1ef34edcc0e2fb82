"""Turns of a conversation to token ids. What people wrote is only ever text."""

import functools
import itertools
import json
import re
import time
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mllama_gguf.errors import warn_once
from mllama_gguf.processing.messages import Turn
from mllama_gguf.processing.tokenizer import BOS, END_HEADER, END_OF_TURN, IMAGE, START_HEADER, Tokenizer


class _Refusal(ValueError):
    """The template called `raise_exception`."""


def encode_chat(turns: list[Turn], tokenizer: Tokenizer, template: str) -> list[int]:
    """Ids up to where the assistant's answer starts, by `template` or else by Llama 3's format."""
    if not template:
        if not tokenizer.is_llama_3:
            raise ValueError(f"{tokenizer.path} has no chat template. Give the whole prompt, with raw=True or --raw.")
        return _encode_built_in(turns, tokenizer)
    images = sum(turn.parts.count(None) for turn in turns)
    try:
        ids = _encode_by_template(turns, tokenizer, template)
    except _Refusal:
        # Meta's first template refuses a system message with an image, though the model takes one.
        if images and any(turn.role == "system" for turn in turns):
            return _encode_built_in(turns, tokenizer)
        raise
    if sum(token == tokenizer.image_id for token in ids) != images:
        warn_once("The file's chat template does not place each image once. Using Llama 3's format instead.")
        return _encode_built_in(turns, tokenizer)
    return ids


def _encode_built_in(turns: list[Turn], tokenizer: Tokenizer) -> list[int]:
    def header(role: str) -> list[int]:
        return tokenizer.encode_raw(f"{START_HEADER}{role}{END_HEADER}\n\n")

    ids = [tokenizer.special[BOS]]
    for turn in turns:
        ids += header(turn.role)
        for part in turn.parts:
            ids += [tokenizer.special[IMAGE]] if part is None else tokenizer.encode(part)
        ids.append(tokenizer.special[END_OF_TURN])
    return ids + header("assistant")


def _encode_by_template(turns: list[Turn], tokenizer: Tokenizer, template: str) -> list[int]:
    # While the template runs, each character that could open a special token is swapped for an unused one.
    used = set(template).union(*(part for turn in turns for part in turn.parts if part))
    unused = (chr(code) for code in itertools.count(0xF0000) if chr(code) not in used)
    hide = {ord(opener): next(unused) for opener in {token[0] for token in tokenizer.special}}

    def content(turn: Turn) -> str | list[dict[str, str]]:
        if None not in turn.parts:
            return "".join(filter(None, turn.parts)).translate(hide)
        return [{"type": "image"} if p is None else {"type": "text", "text": p.translate(hide)} for p in turn.parts]

    def role(turn: Turn) -> str:
        return "tool" if turn.role == "ipython" and not tokenizer.is_llama_3 else turn.role

    def spelling(token: int | None) -> str:
        return "" if token is None else tokenizer.tokens[token]

    try:
        text = _compile(template).render(
            messages=[{"role": role(turn), "content": content(turn)} for turn in turns],
            add_generation_prompt=True,
            bos_token=spelling(tokenizer.bos_id),
            eos_token=END_OF_TURN if tokenizer.image_id else spelling(tokenizer.eos_id),
        )
    except _Refusal:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"{tokenizer.path}: the chat template failed: {error}. Use raw=True or --raw.") from error
    return tokenizer.encode_raw(text, restore={ord(stand_in): chr(code) for code, stand_in in hide.items()})


def _refuse(message: str) -> NoReturn:
    raise _Refusal(f"The file's chat template refuses this conversation: {message}")


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter escapes HTML and all but ASCII, which the model was not trained on."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    """In a sandbox, with the settings and helpers that templates from transformers count on."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    # transformers' `generation` block only marks the answers for training.
    template = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", template)
    return sandbox.from_string(template, globals={"raise_exception": _refuse, "strftime_now": time.strftime})
