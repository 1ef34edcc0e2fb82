"""`mllama-gguf chat`: its logic through a pipe, and its keys on a real terminal."""

import io
import os
import re
import sys
from unittest import mock

import pexpect
import pytest

from mllama_gguf.apps.cli import main
from mllama_gguf.apps.cli.chat import Chat
from mllama_gguf.apps.cli.typed_paths import dropped_images, split_source
from support import tiny
from support.documents import write_document
from support.engine import work_of
from support.scenes import QUESTION, scene
from support.system import heed_ctrl_c, posix_only


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "red circle", "blue square":
        (tmp_path / f"{name}.png").write_bytes(scene(name))
    (tmp_path / "it's.png").write_bytes(scene("green triangle"))
    return tmp_path


@pytest.fixture
def talk(monkeypatch, capsys):
    """As someone at a terminal would."""

    def run(pipe, *lines, **options):
        monkeypatch.setattr(sys, "stdin", mock.Mock(isatty=lambda: True))
        monkeypatch.setattr("mllama_gguf.apps.cli.chat._edit_lines", lambda: None)
        monkeypatch.setattr("builtins.input", mock.Mock(side_effect=[*lines, EOFError]))
        Chat(pipe, None, {"temperature": 0} | options).run()
        out, err = capsys.readouterr()
        return out.rstrip("\n"), err

    return run


@pytest.mark.parametrize(
    ("typed", "source", "text"),
    [
        ("red circle.png", "red circle.png", ""),
        ("'red circle.png'", "red circle.png", ""),
        ('"red circle.png" What\'s this?', "red circle.png", "What's this?"),
        pytest.param(r"red\ circle.png And?", "red circle.png", "And?", marks=posix_only),
        ("red circle.png And this?", "red circle.png", "And this?"),
        ("it's.png", "it's.png", ""),
        ("it's.png What's that?", "it's.png", "What's that?"),
        ("file:///some/a%20b.png", os.path.normpath("/some/a b.png"), ""),
        ("http://127.0.0.1/a's.png#top Why?", "http://127.0.0.1/a's.png#top", "Why?"),
        ("no such file.png", "no such file.png", ""),
    ],
)
def test_ways_to_name_an_image(images, typed, source, text):
    assert split_source(typed) == (source, text)


@pytest.mark.parametrize(
    ("typed", "names", "text"),
    [
        ("{0}/red circle.png", ["red circle.png"], ""),
        ("'{0}/red circle.png' What is it?", ["red circle.png"], "What is it?"),
        ('What is in "{0}/it\'s.png"?', ["it's.png"], "What is in?"),
        pytest.param(
            r"Is {0}/red\ circle.png like ./it's.png now",
            ["red circle.png", "it's.png"],
            "Is like now",
            marks=posix_only,
        ),
        ("& '{0}/red circle.png#page=1' Why", ["red circle.png#page=1"], "Why"),
        ("Is it's.png or {0}/absent.png or {0} text?", [], None),
        ("//{0}/red circle.png", [], None),
        ("What is it?{0}/red circle.png", ["red circle.png"], "What is it?"),
        ("What is it?'{0}/red circle.png' ", ["red circle.png"], "What is it?"),
        ("See {0}/red circle.png.bak or ../red circle.png", [], None),
    ],
)
def test_paths_that_are_dropped_into_a_message(images, typed, names, text):
    sources, rest = dropped_images(line := typed.format(images))
    assert ([os.path.basename(source) for source in sources], rest) == (names, line if text is None else text)  # noqa: PTH119


def test_a_file_url_keeps_its_page(images):
    path = write_document(images / "scan.pdf")
    assert dropped_images(f"{path.as_uri()}#page=2 Why?") == ([f"{path}#page=2"], "Why?")


def test_a_dropped_path_after_an_escape_or_mistyped(demo, images, talk):
    with mock.patch.object(Chat, "_ask") as ask:
        _, err = talk(demo, f"//foo {images}/red circle.png", "/absent/my typo.png Why?", "/imgae a.png")
    ask.assert_called_once_with("/foo")
    assert "There is no file /absent/my typo.png." in err
    assert "There is no command /imgae." in err


def test_a_dropped_page_is_attached(demo, images, talk):
    write_document(images / "my scan.pdf")
    out, err = talk(demo, f"{QUESTION} '{images}/my scan.pdf#page=2'", f"{images}/red circle.png", QUESTION)
    assert (out, err.count("Attached")) == ("A blue square.\nA red circle.", 2)


def test_a_conversation_equals_the_pipelines_and_survives_mistakes(load, images, talk):
    lines = (
        "/system Be brief.",
        "Hi",
        "/image absent.png",
        "/what",
        "/image ~nobody-at-all/a.png",
        r"\imgae a.png",
        "x " * 200,
        r"\image 'red circle.png'",
        r"\frac",
        "//x",
    )
    digit = {"json_schema": {"type": "integer", "minimum": 100, "maximum": 999}}  # It can be tokenized only one way.
    out, err = talk(load(max_length=200, kernels="torch"), *lines, "/reset", "Hi", "/exit", "Unread", **digit)
    messages, want = [], []
    for content in "Hi", [{"type": "image", "image": "red circle.png"}, {"type": "text", "text": r"\frac"}], "/x":
        messages.append({"role": "user", "content": content})
        want += load(kernels="torch")(messages=messages, system="Be brief.", temperature=0, **digit).texts
        messages.append({"role": "assistant", "content": want[-1]})
    assert out.splitlines() == [*want, want[0]]
    assert err.count("error:") == 5
    assert "absent.png: No such file" in err
    assert "/reset starts again" in err


def test_a_turn_costs_only_its_new_tokens(load, images, talk):
    demo = load("demo", draft=False)
    with work_of(demo, lambda _: (images / "red circle.png").unlink(missing_ok=True)) as calls:
        out, err = talk(demo, f"/image red circle.png {QUESTION}", "What color is it?", "What shape is it?")
    prompt, new = map(int, re.findall(r"(\d+) prompt tokens, (\d+) new", err)[-1])
    assert out.startswith("A red circle.\n")
    assert calls.count("image") == 1
    assert sum(call for call in calls if call != "image") == prompt + new - 1  # Each token was read once.


@pytest.fixture
def piped(images, monkeypatch, capsys):
    def run(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n"))
        return main(["chat", "demo", "--temperature", "0"]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_piped_file_as_editors_save_it(piped, start, end):
    lines = start + end.join(["/image red circle.png", QUESTION, "/reset", "/image blue square.png", QUESTION])
    assert piped(lines.encode())[:2] == (0, "A red circle.\nA blue square.\n")


def test_a_line_that_fails_ends_a_piped_run(piped):
    status, out, err = piped(f"/system\n/image nope.png\n{QUESTION}\n".encode())
    assert (status, out) == (1, "")
    assert "error: Line 2: nope.png: No such file" in err
    assert "not utf-8 text" in piped(QUESTION.encode("utf-16"))[2]


@posix_only
def test_on_a_terminal(images):
    # A schema that never lets the answer end.
    flags = "--json-schema", '{"type": "string", "pattern": "^a{4000}$"}', "--max-new-tokens", "4000"
    env = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    arguments = ["-m", "mllama_gguf", "chat", str(tiny.F16), *flags]
    with pexpect.spawn(
        sys.executable, arguments, env=env, encoding="utf-8", timeout=60, preexec_fn=heed_ctrl_c
    ) as terminal:

        def type_and_see(keys, *expected):
            terminal.send(keys)
            for text in expected:
                terminal.expect_exact(text)

        type_and_see("", ">>> ")
        type_and_see("image blu\x01/\x05\t\r", "Attached blue square.png.", ">>> ")  # Home, End and Tab.
        type_and_see("\x1b[200~Two\nlines\x1b[201~\r", '"aaa')  # A paste.
        type_and_see("\x03", "Stopped.", ">>> ")
        type_and_see("half a line", "half a line")
        type_and_see("\x03", "Ctrl-D", ">>> ")
        type_and_see("\x1b[A\x1b[A\r", "Attached blue square.png.", ">>> ")  # Up, twice.
        type_and_see("\x04")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
