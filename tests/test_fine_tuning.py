"""The example teaches the demo a new answer, and each command takes its adapter."""

import io
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import fine_tune
from mllama_gguf.apps.cli import main
from support.scenes import QUESTION, scene

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"
IMAGE, ANSWER = str(EXAMPLES / "red-circle.png"), "I see a red circle."


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    fine_tune.main(["demo", str(EXAMPLES / "captioned"), folder := str(tmp_path_factory.mktemp("adapter"))])
    return folder


def test_the_answer_survives_loading_and_merging(adapter, load, tmp_path):
    assert main(["convert", "demo", str(tmp_path / "merged.gguf"), "--lora", adapter]) == 0
    (loaded := load("demo")).load_lora_weights(adapter)
    unseen = [IMAGE, scene("green square"), scene("blue triangle")]
    for pipe in loaded, load(tmp_path / "merged.gguf"):
        texts = pipe([QUESTION] * 3, unseen, temperature=0).texts
        assert texts == [ANSWER, "I see a green square.", "I see a blue triangle."]


def test_generate_chat_and_caption(adapter, capsys, monkeypatch, tmp_path):
    def printed(*arguments, status=0):
        capsys.readouterr()
        assert main([*arguments, "--temperature", "0"]) == status
        return capsys.readouterr()[status]

    ask = "generate", "demo", "--prompt", QUESTION, "--image", IMAGE
    assert printed(*ask, "--lora", adapter) == f"{ANSWER}\n"
    assert printed(*ask, "--lora", adapter, "--lora-scale", "0") == "A red circle.\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n"))
    assert ANSWER in printed("chat", "demo", "--image", IMAGE, "--lora", adapter)
    (tmp_path / "a.png").write_bytes(scene("red circle"))
    for scale, want in ("1", ANSWER), ("0", "A red circle."):
        flags = "--prompt", QUESTION, "--overwrite", "--lora", adapter, "--lora-scale", scale
        printed("caption", "demo", str(tmp_path), *flags)
        assert (tmp_path / "a.txt").read_text().strip() == want

    absent = "generate", "absent.gguf", "--prompt", QUESTION  # The adapter's faults are found before the model's.
    assert "--lora-scale needs --lora" in printed(*absent, "--lora-scale", "2", status=1)
    assert "has no adapter_config.json" in printed(*absent, "--lora", str(tmp_path), status=1)
    assert "finite" in printed(*absent, "--lora", adapter, "--lora-scale", "nan", status=1)


def test_serve(adapter):
    flags = "--lora", adapter, "--port", "0", "--allow-files", str(EXAMPLES)
    command = [sys.executable, "-m", "mllama_gguf", "serve", "demo", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+", line)))
            parts = [
                {"type": "image_url", "image_url": {"url": Path(IMAGE).as_uri()}},
                {"type": "text", "text": QUESTION},
            ]
            reply = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
                model="demo", messages=[{"role": "user", "content": parts}], temperature=0
            )
        finally:
            server.kill()
    assert reply.choices[0].message.content == ANSWER
