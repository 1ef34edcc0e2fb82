"""No chat template loses text: not a name, a missing one, or one that takes another form of content."""

from pathlib import Path

import jinja2
import pytest

from mllama_gguf.loaders import Metadata
from mllama_gguf.transformers.templates import chat_template
from mllama_gguf.transformers.tokenizer import chat_tokenizer, make_tokenizer
from support import llama

TEXTS = {"system": "Be brief.", "user": "A heron?", "assistant": "Yes."}
STRINGS = [{"role": role, "content": text} for role, text in TEXTS.items()]
LISTS = [
    {"role": role, "content": [{"type": "text", "text": half} for half in (text[:2], text[2:])]}
    for role, text in TEXTS.items()
]
BOS, EOS = llama.SPECIAL[1:]
TEKKEN = {"tokenizer.ggml.pre": "tekken"}
ROLES_ONLY = "{% for m in messages %}{{ m.role }}{% endfor %}"
NO_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"


def keys_with(template, others=()):
    keys = llama.vocabulary_keys() | {"tokenizer.chat_template": template} | dict(others)
    return Metadata(Path("m.gguf"), {key: value for key, value in keys.items() if value is not None})


def texts_of(tokenizer, **options):
    return {tokenizer.apply_chat_template(chat, tokenize=False, **options) for chat in (STRINGS, LISTS)}


@pytest.mark.parametrize("template", ["mistral-v7-tekken", None, ROLES_ONLY, NO_SYSTEM])
def test_mistral_gets_its_format(template, tmp_path):
    (tokenizer := make_tokenizer(keys_with(template, TEKKEN))).save_pretrained(tmp_path)
    for each in tokenizer, type(tokenizer).from_pretrained(tmp_path):
        assert texts_of(each) == {f"{BOS}[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]A heron?[/INST]Yes.{EOS}"}


@pytest.mark.parametrize(
    "template", ["chatml", None, ROLES_ONLY, "{{ messages[0].content * (not add_generation_prompt) }}"]
)
@pytest.mark.parametrize(("thinking", "end"), [(True, ""), (False, "<think>\n\n</think>\n\n")])
def test_qwen3_gets_its_format_and_the_switch_for_thinking(template, thinking, end):
    tokenizer = make_tokenizer(keys_with(template, {"general.architecture": "qwen3"}))
    turns = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in TEXTS.items())
    want = f"{turns}<|im_start|>assistant\n{end}"
    assert texts_of(tokenizer, add_generation_prompt=True, enable_thinking=thinking) == {want}
    with pytest.raises(jinja2.TemplateError, match="takes no tools"):
        texts_of(tokenizer, tools=[{"name": "add"}])


def test_the_other_names():
    gemma = "<start_of_turn>user\nBe brief.\n\nA heron?<end_of_turn>\n<start_of_turn>model\nYes.<end_of_turn>\n"
    meta = "".join(f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>" for role, text in TEXTS.items())
    for name, want in ("gemma", gemma), ("llama3", meta):
        assert texts_of(chat_tokenizer(keys_with(name), {})) == {BOS + want}


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ m.content + '' }}",
        "{{ m.content if m.content is string else '' }}",
        "{{ m.content[0].text }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ m.content if m.role == 'system' else m.content | map(attribute='text') | join }}",
    ],
)
def test_content_is_given_in_the_form_that_the_template_takes(content):
    keys = keys_with(f"{{% for m in messages %}}{content}|{{% endfor %}}", TEKKEN)
    assert texts_of(make_tokenizer(keys)) == {"Be brief.|A heron?|Yes.|"}
    assert chat_template(keys_with(mended := chat_template(keys))) == mended


def test_one_that_loses_nothing_is_kept():
    template = (
        "{% for m in messages %}{{ m.content if m.content is string else m.content | join('', 'text') }}{% endfor %}"
    )
    assert chat_template(keys_with(template, TEKKEN)) == template


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("vicuna", "m.gguf has only a name for its chat template, 'vicuna'"),
        (ROLES_ONLY, "leaves out the text of system messages"),
        (NO_SYSTEM, "leaves out the text of system messages"),
        (None, "chat_template is not set"),
    ],
)
def test_where_no_format_is_known_applying_it_names_the_cause(template, cause):
    with pytest.raises((jinja2.TemplateError, ValueError), match=cause):
        texts_of(chat_tokenizer(keys_with(template), {}))
