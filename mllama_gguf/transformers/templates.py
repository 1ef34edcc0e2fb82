"""Makes a file's chat template one that loses no text, for transformers to apply.

A file may hold only the name of a format that llama.cpp has built in, which Jinja would print in place of the
conversation. And a template takes a message's content as a string or as a list of parts, where callers pass either.
Each remedy is itself Jinja, so it is saved with the tokenizer and serves a processor too.
"""

import json
from collections.abc import Mapping
from typing import Any

from mllama_gguf.loaders import Metadata
from mllama_gguf.processing import sandbox
from mllama_gguf.processing.pre_tokenizers import SPLITTINGS


def _refusal(cause: str) -> str:
    return f"{{{{ raise_exception({json.dumps(cause, ensure_ascii=False)}) }}}}"


def _built_in(body: str, image: str = "") -> str:
    """In `body`, `text(message)` is a message's content of either kind."""
    picture = f"{{% elif part.type in ('image', 'image_url') %}}{image}" if image else ""
    return (
        "{% macro text(message) %}{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        f"{picture}{{% else %}}{_refusal('The built-in chat template cannot place this kind of content.')}"
        "{% endif %}{% endfor %}{% endif %}{% endmacro %}"
        "{% if tools or messages | selectattr('tool_calls') | list %}"
        f"{_refusal('The file has no usable chat template, and the built-in one takes no tools.')}{{% endif %}}{body}"
    )


CHATML = _built_in(
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + text(message) + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    image="<|vision_start|><|image_pad|><|vision_end|>",
)
_QWEN3 = (
    CHATML + "{% if add_generation_prompt and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
_TEKKEN = _built_in(
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}[SYSTEM_PROMPT]{{ text(message) }}[/SYSTEM_PROMPT]"
    "{% elif message.role == 'assistant' %}{{ text(message) + eos_token }}"
    "{% else %}[INST]{{ text(message) }}[/INST]{% endif %}{% endfor %}"
)
GEMMA = _built_in(  # It has no system turn: that text opens the user's.
    "{{ bos_token }}{% for message in messages %}{% if loop.first or loop.previtem.role != 'system' %}"
    "{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}{% endif %}"
    "{{ text(message) | trim + ('\\n\\n' if message.role == 'system' else '<end_of_turn>\\n') }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}",
    image="<start_of_image>",
)
LLAMA3 = _built_in(
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\\n\\n' + text(message) | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}",
    image="<|image|>",
)
_NAMED = {"chatml": CHATML, "mistral-v7-tekken": _TEKKEN, "gemma": GEMMA, "llama3": LLAMA3}

# Goes before a template. `takes` has, for each role, the forms of content whose text comes through.
_RESHAPING = (
    "{% set reshaped = namespace(messages=[]) %}{% for message in messages %}"
    "{% set forms = takes.get(message.role, ['string', 'parts']) %}{% set content = message.content %}"
    "{% if content and not forms %}"
    "{{ raise_exception('The chat template leaves out the text of ' + message.role + ' messages.') }}{% endif %}"
    "{% if content is string and 'string' not in forms %}"
    "{% set message = dict(message, content=[{'type': 'text', 'text': content}]) %}"
    "{% elif content and content is not string and 'parts' not in forms"
    " and not content | rejectattr('type', 'eq', 'text') | list %}"
    "{% set text = content | map(attribute='text') | join %}"
    "{% set message = dict(message, content=text if 'string' in forms else [{'type': 'text', 'text': text}]) %}"
    "{% endif %}{% set reshaped.messages = reshaped.messages + [message] %}{% endfor %}"
    "{% set messages = reshaped.messages %}{{ '' }}"
)
_TEXTS = "A heron stands in the reeds.", "A tractor rusts beside it."
_PARTS = [{"type": "text", "text": text} for text in _TEXTS]
_FORMS = {"string": (_TEXTS[0], _TEXTS[:1]), "part": (_PARTS[:1], _TEXTS[:1]), "parts": (_PARTS, _TEXTS)}


def is_tekken(keys: Metadata) -> bool:
    return SPLITTINGS.get(keys.get("tokenizer.ggml.pre", str, "default")) == SPLITTINGS["tekken"]


def chat_template(keys: Metadata) -> str | None:
    """The file's own if it loses nothing. Otherwise a mended or built-in one, or one that raises with the cause.

    None if the file has none and its family is not known.
    """
    own, family = keys.get("tokenizer.chat_template", str, ""), _family_template(keys)
    if not own.strip():
        return family
    if "{{" not in own and "{%" not in own:
        known = _NAMED.get(own.strip())
        cause = f"{keys.path.name} has only a name for its chat template, {own!r:.80}. Set chat_template."
        return family if known is CHATML and family is _QWEN3 else known or _refusal(cause)
    takes = _forms_taken(own)
    if all({"string", "parts"} <= set(forms) for forms in takes.values()):
        return own
    needed = ("user", "system") if family is _TEKKEN else ("user",)  # The roles that its pipelines write.
    if family and any(takes.get(role) == [] for role in needed):
        return family
    return f"{{% set takes = {json.dumps(takes)} %}}{_RESHAPING}{own}"


def _family_template(keys: Metadata) -> str | None:
    if keys.architecture.startswith("qwen"):
        return _QWEN3 if keys.architecture == "qwen3" else CHATML
    return _TEKKEN if is_tekken(keys) else None


def _forms_taken(template: str) -> dict[str, list[str]]:
    """By role. One that the template refuses in every form is left out, since that is no silent loss."""
    takes: dict[str, list[str]] = {}
    for role in "user", "system", "assistant":
        text = "Go on."
        content = text if "string" in takes.get("user", ["string"]) else [{"type": "text", "text": text}]
        user = [{"role": "user", "content": content}] * (role != "user")
        shown = {
            form: _shows(template, [*user * (role == "assistant"), {"role": role, "content": given}, *user], texts)
            for form, (given, texts) in _FORMS.items()
        }
        if any(each is not None for each in shown.values()):
            takes[role] = [form for form, each in shown.items() if each]
    return takes


def _shows(template: str, messages: list[Mapping[str, Any]], texts: tuple[str, ...]) -> bool | None:
    """Whether the `texts` come through, and not as a printed list. None if the template fails."""
    variables = {"messages": messages, "bos_token": "", "eos_token": "", "tools": None, "documents": None}
    try:
        render = sandbox.compiled(template).render
        results = [render(variables | {"add_generation_prompt": each}) for each in (False, True)]
    except Exception:  # A template is a program, and can fail in any way.
        return None
    return all(text in result and "'type': 'text'" not in result for result in results for text in texts)
