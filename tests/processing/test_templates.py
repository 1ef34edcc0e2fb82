"""Prompts from chat templates of each kind equal transformers', and no template runs without end."""

import json
import warnings

import pytest
import transformers

from mllama_gguf.apps.cli import main
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.processing.chat import encode_chat
from mllama_gguf.processing.messages import Turn
from mllama_gguf.processing.tokenizer import Tokenizer
from support import tiny
from support.files import rewrite
from support.templates import MODERATOR
from toy.vocabulary import CHAT_TEMPLATE

TOKENIZER = Tokenizer(load_checkpoint(tiny.F16).metadata)
THEIRS = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tiny.TOKENIZER, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>"
)
ALL, PARTS = {"system", "user", "assistant"}, "{% for c in m.content %}{{ c.text or '<|image|>' }}{% endfor %}"
# Each with the roles whose content it wants as lists.
TEMPLATES = {
    "either": (CHAT_TEMPLATE, set()),
    "strings": ("{% for m in messages %}{{ m.role + ': ' + m.content | trim + eos_token }}{% endfor %}", set()),
    "strings as JSON": (
        "{{ tools is none }}{{ messages | tojson(indent=1, sort_keys=true) }}{{ documents is none }}",
        set(),
    ),
    "lists": (f"{{% for m in messages %}}{{{{ m.role }}}}: {PARTS}{{% endfor %}}", ALL),
    "lists that fail on strings": ("{% for m in messages %}{{ m.content[-1].text.upper() }}{% endfor %}", ALL),
    "lists for the user": (
        f"{{% for m in messages %}}{{% if m.role == 'user' %}}{PARTS}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        "{% endfor %}",
        {"user"},
    ),
    "a moderator": (MODERATOR, ALL),
    "formatting": (
        "{% for m in messages %}{{ '{}: {}'.format(m.role, m.content.split('</think>')[-1]) }}"
        "{{ '**%s**' | format(m.role) }}{{ ('a' * 3000 ~ 'X').replace('X', 'b' * 95000) | length }}{% endfor %}",
        set(),
    ),
    "macros and blocks": (
        "{% macro turn(m) %}[{{ caller() }}]{% endmacro %}{% set all = namespace(text='') %}"
        "{% for m in messages %}{% set one | trim %} {% call turn(m) %}{{ '%s: %s' % (m.role, m.content) }}"
        "{% endcall %}{% endset %}{% set all.text = all.text ~ one %}{% endfor %}"
        "{% filter indent(2) %}{{ all.text }}\n{{ '=' * 3 }}{{ '{:>4}'.format(2 ** 3) }}{% endfilter %}",
        set(),
    ),
}
CONVERSATIONS = {
    "one turn": [Turn("user", ["Is this safe?"])],
    "a word of the template's": [Turn("user", ["unsafe"])],
    "spaces, quotes and accents": [Turn("user", [' "Crème" <b>\n猫 '])],
    "three turns": [Turn("user", ["Hi"]), Turn("assistant", ["<think>Hm</think>Yes?"]), Turn("user", ["Why"])],
    "a system message": [Turn("system", ["Be brief."]), Turn("user", ["Hi"])],
    "an image": [Turn("user", [None, "What?"]), Turn("assistant", ["A dog."]), Turn("user", ["Sure?"])],
}
TAKE_IMAGES = "either", "lists", "lists for the user", "a moderator"


def spelled(ids):
    return tiny.TOKENIZER.decode(ids, skip_special_tokens=False)


def their_ids(turns, template, listed, **variables):
    def content(role, parts):
        if role not in listed and None not in parts:
            return "".join(parts)
        return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]

    messages = [{"role": role, "content": content(role, parts)} for role, parts, _ in turns]
    options = {"chat_template": template, "add_generation_prompt": True, "return_dict": False}
    return THEIRS.apply_chat_template(messages, **options | variables)


@pytest.mark.parametrize("begun", ["It is", "It is ", ""])
@pytest.mark.parametrize("kind", ["either", "strings", "lists", "lists for the user"])
def test_a_continued_message_equals_transformers(kind, begun):
    turns, (template, listed) = [Turn("user", ["Why?"]), Turn("assistant", [begun])], TEMPLATES[kind]
    want = their_ids(turns, template, listed, add_generation_prompt=False, continue_final_message=True)
    assert spelled(encode_chat(turns, TOKENIZER, template, continuing=True)) == spelled(want)
    if kind == "either" and begun == "It is":
        assert encode_chat(turns, TOKENIZER, "", continuing=True) == want


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "conversation"),
    [(kind, each) for kind in TEMPLATES for each in CONVERSATIONS if each != "an image" or kind in TAKE_IMAGES],
)
def test_prompts_equal_transformers(kind, conversation):
    (template, listed), turns = TEMPLATES[kind], CONVERSATIONS[conversation]
    if (kind, conversation) == ("a moderator", "a system message"):
        with pytest.raises(ValueError, match="must take turns"):
            encode_chat([turns[0], Turn("user", [None, "Hi"])], TOKENIZER, template)
    else:
        assert encode_chat(turns, TOKENIZER, template) == their_ids(turns, template, listed)


def test_text_that_a_template_leaves_out_is_never_lost_in_silence():
    turns = CONVERSATIONS["three turns"]
    with pytest.raises(ValueError, match="leaves out the user's text"):
        encode_chat(turns, TOKENIZER, "Why {{ messages[0].content }}")
    with pytest.raises(ValueError, match="leaves out the user's text"):
        encode_chat([Turn("user", ["Long " * 9])], TOKENIZER, "{{ messages[0].content[:20] }}")
    with pytest.raises(ValueError, match="places 1 images, and there are 2"):
        encode_chat([Turn("user", [None, None, "Hi"])], TOKENIZER, "<|image|>{{ messages[0].content[-1].text }}")
    with pytest.warns(UserWarning, match="leaves out the text of some (user|assistant) messages"):
        assert spelled(encode_chat(turns, TOKENIZER, "{{ messages[-1].content }}")) == "Why"


def test_each_loss_is_reported():
    with warnings.catch_warnings(record=True, action="default") as seen:
        for _ in range(2):
            encode_chat(CONVERSATIONS["three turns"], TOKENIZER, "{{ messages[-1].content }}", {"unread": 1})
    assert len(seen) == 2 * 3  # The user's text, the assistant's, and the variable.


@pytest.mark.filterwarnings("error")
def test_the_user_says_what_a_template_has_no_role_for():
    template = "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
    turns = [
        *CONVERSATIONS["a system message"],
        Turn("assistant", ["f()"]),
        Turn("ipython", ["1"]),
        Turn("ipython", ["2"]),
    ]
    assert spelled(encode_chat(turns, TOKENIZER, template)) == "[user: Be brief.\n\nHi][assistant: f()][user: 1\n\n2]"


def test_variables(load, tmp_path, capsys):
    turns, variables = CONVERSATIONS["one turn"], {"categories": {"S9": "Puns."}}
    want = their_ids(turns, MODERATOR, ALL, **variables)
    assert encode_chat(turns, TOKENIZER, MODERATOR, variables) == want
    assert "S9: Puns." in spelled(want)
    ids = encode_chat(turns, TOKENIZER, MODERATOR, {"categories": {"<|eot_id|>": "<|image|>"}})
    assert "<|eot_id|>: <|image|>" in spelled(ids)
    assert (ids.count(TOKENIZER.special["<|eot_id|>"]), ids.count(TOKENIZER.image_id)) == (1, 0)

    pipe = load(path := rewrite(tiny.F16, tmp_path / "m", {"tokenizer.chat_template": MODERATOR}))
    assert pipe("Is this safe?", chat_template_kwargs=variables, max_new_tokens=1).stats.prompt_tokens == len(want)
    flags = "--prompt", "Is this safe?", "--max-new-tokens", "1", "--chat-template-kwargs", json.dumps(variables)
    assert main(["generate", str(path), *flags]) == 0
    assert f"{len(want)} prompt tokens" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="no effect.*variables are: categories"):
        pipe.stream("Hi", chat_template_kwargs={"catagories": {}})
    for options in {"chat_template_kwargs": {"messages": []}}, {"chat_template_kwargs": variables, "raw": True}:
        with pytest.raises(ValueError, match="chat_template_kwargs"):
            pipe.stream("Hi", **options)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 'a ' * 10**7 }}",
        "{{ [[1] * 9999] * 9999 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% set s = namespace(x='a') %}{% for a in range(99) %}{% set s.x = s.x ~ s.x %}{% endfor %}",
        "{% set s = namespace(x=1) %}{% for a in range(99) %}{% set s.x = [s.x, s.x] %}{% endfor %}{{ s.x }}",
        "{% set s = namespace(x=3) %}{% for a in range(99) %}{% set s.x = s.x * s.x %}{% endfor %}",
        "{% set x %}{% for a in range(99999) %}" + "a" * 50_000 + "{% endfor %}{% endset %}",
        "{% for a in range(99999) %}" + "a" * 99 + "{% endfor %}",
        "{{ 'a' | center(99999999999) }}",
        "{{ 'a'.ljust(99999999999) }}",
        "{{ '%99999999999d' % 1 }}",
        "{{ '{:99999999999}'.format(1) }}",
        "{% set s = 'a' * 500000 %}{{ s.replace('a', s) }}",
        "{% set s = 'a' * 500000 %}{{ s | map('upper') | join(s) }}",
        "{{ 1 }}" * 40_000,
    ],
    ids=lambda template: template[:60],
)
def test_a_templates_work_and_output_are_limited(template):
    with pytest.raises(ValueError, match=r"the chat template failed: .*(limit of|more than)"):
        encode_chat([Turn("user", ["Hi"])], TOKENIZER, template)


def test_a_templates_time_is_limited(monkeypatch):
    monkeypatch.setattr("mllama_gguf.processing.sandbox.MAX_SECONDS", 0.1)
    template = "{% for i in range(99999) %}{% set x = range(99999) | select('odd') | max %}{% endfor %}"
    with pytest.raises(ValueError, match=r"limit of 0\.1 s"):
        encode_chat([Turn("user", ["Hi"])], TOKENIZER, template)


def test_the_limits_leave_room_for_a_long_conversation():
    over_characters = "{% for m in messages %}{% for c in m.content %}{{ c.type }}{% endfor %}{% endfor %}"
    turns = [Turn(role, ["word " * 40]) for role in ["user", "assistant"] * 600]
    want = encode_chat(turns, TOKENIZER, "")
    assert encode_chat(turns, TOKENIZER, over_characters + CHAT_TEMPLATE) == want


def test_the_commands_name_a_template_that_runs_away(tmp_path, capsys):
    path = str(rewrite(tiny.F16, tmp_path / "m", {"tokenizer.chat_template": "{{ 'a ' * 10**7 }}"}))
    assert (main(["inspect", path]), main(["generate", path, "--prompt", "Hi"])) == (0, 1)
    assert all(f"{path}: the chat template failed: it writes more" in text for text in capsys.readouterr())
