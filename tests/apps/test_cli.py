import io
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from mllama_gguf.apps.cli import main
from mllama_gguf.apps.cli.streams import show
from support import tiny
from support.documents import write_document
from support.system import WINDOWS

IMAGE = str(Path(__file__).parents[2] / "examples" / "red-circle.png")
ASK = ["generate", "demo", "--prompt", "What is in this image?", "--image", IMAGE]
FIGURES = r"first token in [\d.]+ s, [\d.]+ tokens/s, [\d.]+ GB/s"


def test_the_installed_command(tmp_path):
    command = Path(sysconfig.get_path("scripts"), "mllama-gguf")
    run = subprocess.run([command, *ASK], capture_output=True, text=True, check=True, cwd=tmp_path)
    assert run.stdout == "A red circle.\n"
    assert re.search(f"{FIGURES}\n$", run.stderr)


@pytest.mark.parametrize(
    "flags",
    [["--kernels", "torch"], pytest.param(["--compile"], marks=pytest.mark.skipif(WINDOWS, reason="needs MSVC"))],
)
def test_flags(capsys, dynamo, flags):
    assert main([*ASK, "--temperature", "0", "--max-new-tokens", "2", *flags]) == 0
    out, err = capsys.readouterr()
    assert out == "A red\n"
    assert "cut off" in err
    assert (dynamo() > 0) == ("This time is spent once" in err) == ("--compile" in flags)


def test_compiling_without_a_compiler_gives_one_message(tmp_path):
    env = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-m", "mllama_gguf", *ASK, "--compile", "--kernels", "torch"],
        capture_output=True,
        text=True,
        env=env,
    )
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    assert re.search(r"error: --compile failed.*C\+\+ compiler", run.stderr)


SAY = ["generate", str(tiny.F16), "--prompt", "Hi", "--json-schema", '{"const": "\\u7ea2 \\u00e9"}']


@pytest.mark.parametrize(("encoding", "want"), [(None, '"红 é"'.encode()), ("cp1252", b'"\\u7ea2 \xe9"')])
def test_any_answer_can_be_redirected(encoding, want):
    env = os.environ | ({"PYTHONIOENCODING": encoding} if encoding else {"LC_ALL": "C.UTF-8"})
    run = subprocess.run([sys.executable, "-m", "mllama_gguf", *SAY], capture_output=True, check=True, env=env)
    assert run.stdout.rstrip() == want


def test_control_characters_do_not_reach_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show("\x1b[2Ja")
    assert capsys.readouterr().out == "\ufffd[2Ja\n"


def test_a_reader_that_leaves_is_no_error():
    command = [sys.executable, "-m", "mllama_gguf", *ASK]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.close()
        assert run.stderr.read() == b""
    assert run.returncode == 141


def test_a_seed_repeats_the_answer(capsys):
    def answer(seed):
        main(["generate", str(tiny.F16), "--prompt", "Hi", "--max-new-tokens", "20", "--seed", seed])
        return capsys.readouterr().out

    assert answer("1") == answer("1") != answer("2")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "mllama_gguf", "generate", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--prompt" in run.stdout
    assert not re.search(r"\|\s+torch$", run.stderr, re.MULTILINE)


def test_a_huge_limit_takes_no_memory(capsys):
    limits = "--max-length", str(10**15), "--max-new-tokens", str(10**15)
    assert main(["generate", "demo", "--image", IMAGE, "--prompt", "What is in this image?", *limits]) == 0
    assert capsys.readouterr().out == "A red circle.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.gguf"], "absent.gguf: No such file"),
        ([IMAGE], "not a GGUF file"),
        (["demo", "--image", "absent.png"], "absent.png: No such file"),
        (["demo", "--image", __file__], "not an image"),
        (["demo", "--temperature", "-1"], "temperature"),
        (["demo", "--max-length", "5"], "max_length=5"),
    ],
)
def test_a_mistake_gives_one_line(capsys, arguments, message):
    assert main(["generate", *arguments, "--prompt", "Hi"]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(f"mllama-gguf: error: .*{message}.*\n", err)


@pytest.mark.parametrize("where", [2, 4])
def test_a_bare_question_and_an_image_from_a_pipe(capsys, monkeypatch, where):
    arguments = ["generate", "demo", "--image", "-"]
    arguments.insert(where, "What is in this image?")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path(IMAGE).read_bytes())))
    assert main(arguments) == 0
    assert capsys.readouterr().out == "A red circle.\n"
    assert main(arguments) == 1
    assert "is empty" in capsys.readouterr().err


@pytest.mark.parametrize("more", [[], ["Why?", "--prompt", "How?"]])
def test_one_question_is_needed(capsys, more):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "demo", *more])
    assert "needs one question" in capsys.readouterr().err


def test_a_second_image_is_not_the_question(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "demo", "--image", IMAGE, IMAGE])
    assert "Repeat --image" in capsys.readouterr().err


def test_a_page(capsys, tmp_path):
    assert main([*ASK[:4], "--image", f"{write_document(tmp_path / 'scan.pdf')}#page=2"]) == 0
    assert capsys.readouterr().out == "A blue square.\n"


@pytest.mark.parametrize("features", [None, "meta", "transformers"])
def test_convert_passes_on_the_vision_features(features):
    flags = ["--vision-features", features] if features else []
    with mock.patch("mllama_gguf.mllama.convert.convert_checkpoint", return_value=Path(IMAGE)) as convert:
        assert main(["convert", "demo", "out.gguf", *flags]) == 0
    assert convert.call_args.kwargs.get("vision_features") == features


def test_a_source_that_needs_one_more_step(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (weights := tmp_path / "model.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{}" + b" " * 32)
    for source, advice in [
        ("llama3.2-vision", "write ollama:llama3.2-vision"),
        ("llama3.2-vision:11b-instruct-q4_K_M", "write ollama:llama3.2-vision:11b"),
        ("llama3.2-vision.gguf", "A source is a GGUF file"),
        (tmp_path, "mllama-gguf convert"),
        (weights, "convert"),
    ]:
        assert main(["generate", str(source), "Hi"]) == 1
        assert advice in capsys.readouterr().err


def test_the_command_imports_nothing_that_it_does_not_use():
    script = "import sys; from mllama_gguf.apps.cli import main; main(); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script, *ASK], capture_output=True, text=True, check=True)
    answer, modules = run.stdout.splitlines()
    assert (answer, "diffusers" in modules.split()) == ("A red circle.", True)
    assert not {"transformers", "peft", "fastapi", "ray", "llguidance", "pypdfium2", "iree"} & set(modules.split())
