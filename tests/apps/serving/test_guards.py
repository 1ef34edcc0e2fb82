"""Who may call, what the server opens for them, and its limits."""

import base64
import functools
import http.server
import io
import os
import re
import subprocess
import sys
import threading

import httpx
import openai
import pytest
from PIL import Image

from mllama_gguf.apps.cli import main
from support.scenes import QUESTION, scene
from support.system import INTERRUPTIBLE, links_to, press_ctrl_c

IMAGE = base64.b64encode(scene("red circle")).decode()


def post(server, *images, prompt=QUESTION, **more):
    body = {"prompt": prompt, "images": images, "stream": False, "options": {"temperature": 0, "num_predict": 8}}
    return server.http.post("/api/generate", json=body, **more)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The address of an image, and the requests made for it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a b.png").write_bytes(scene("red circle"))
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a%20b.png", asked
        server.shutdown()


def test_no_path_or_url_is_opened_unless_allowed(knowing, start, site, tmp_path):
    (url, asked), path = site, tmp_path / "a b.png"
    for source in url, url.upper(), str(path), path.as_uri(), f"data:,{path}":
        assert post(knowing, source).status_code == 400
    assert not asked

    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "in.png").write_bytes(path.read_bytes())
    links_to(path, allowed / "link.png")
    with start("demo", urls=True, folders=[allowed]) as server:
        for source in url, (allowed / "in.png").as_uri():
            assert post(server, source).json()["response"] == "A red circle."
        for source in path.as_uri(), f"{allowed.as_uri()}/../a%20b.png", f"{allowed.as_uri()}/link.png", f"{url}x":
            assert post(server, source).status_code == 400


def test_spellings_of_base64(knowing):
    data = scene("red circle")
    for source in base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"="):
        assert post(knowing, source.decode()).json()["response"] == "A red circle."


def test_the_key_and_origins(start):
    with start("demo", key="secret", origins=["chrome-extension://*"]) as server:
        assert server.http.get("/health").status_code == 200
        assert post(server).status_code == server.http.get("/api/tags").status_code == 401
        with pytest.raises(openai.AuthenticationError, match="API key"):
            server.openai.with_options(api_key="wrong").models.list()
        assert server.openai.models.list().data
        assert server.ollama.list().models

        for origin, status in (
            ("http://localhost:3000", 200),
            ("chrome-extension://a", 200),
            ("http://localhost.test", 403),
        ):
            reply = post(server, headers={"Authorization": "Bearer secret", "Origin": origin})
            assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (status, status == 200)


def test_sizes(knowing, monkeypatch):
    huge = io.BytesIO()
    Image.new("1", (17000, 16000)).save(huge, "PNG")
    for reply, message in (
        (post(knowing, *[IMAGE] * 4), "4 images"),
        (post(knowing, base64.b64encode(huge.getvalue()).decode()), "pixels"),
        (post(knowing, prompt="x " * 300), r"has \d+ tokens"),
        (post(knowing, prompt="x" * 10**6), "more than 256 tokens"),
    ):
        assert reply.status_code == 413
        assert re.search(message, reply.json()["error"])

    monkeypatch.setattr("mllama_gguf.apps.serving.gate.MAX_BODY_BYTES", 1 << 20)
    for body in b" " * (2 << 20), iter([b" " * (1 << 16)] * 32):  # With a stated length, and without.
        assert knowing.http.post("/api/chat", content=body).status_code == 413
    monkeypatch.setattr("mllama_gguf.apps.serving.gate.MAX_HELD_BYTES", 1 << 10)
    assert post(knowing, prompt="x" * 2000).status_code == 429
    assert post(knowing).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 5000,
        b'{"messages": 3}',
        b'{"options": {"seed": NaN}}',
    ],
    ids=lambda body: repr(body[:24]),
)
def test_a_malformed_body(knowing, body):
    ollamas, openais = (knowing.http.post(path, content=body) for path in ("/api/chat", "/v1/chat/completions"))
    assert ollamas.status_code == openais.status_code == 400
    assert isinstance(ollamas.json()["error"], str)
    assert openais.json()["error"].keys() == {"message", "type", "param", "code"}


def test_half_a_surrogate_pair_is_malformed_for_openai(knowing):
    reply = knowing.http.post("/v1/chat/completions", content=b'{"messages": [{"role": "user", "content": "\\ud800"}]}')
    assert (reply.status_code, reply.json()["error"].keys()) == (400, {"message", "type", "param", "code"})


def test_the_command(capsys):
    command = [sys.executable, "-m", "mllama_gguf", "serve", "demo", "--port", "0", "--max-new-tokens", "2"]
    with subprocess.Popen(
        command,
        **INTERRUPTIBLE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"MLLAMA_GGUF_API_KEY": "k"},
    ) as server:
        try:
            url, port = re.fullmatch(
                r"Serving demo at (http://127\.0\.0\.1:(\d+))\n", server.stderr.readline()
            ).groups()
            body = {"prompt": QUESTION, "images": [IMAGE], "stream": False, "temprature": 0}
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.post("/api/generate", json=body).status_code == 401
                assert (
                    http.post("/api/generate", json=body, headers={"Authorization": "Bearer k"}).json()["response"]
                    == "A red"
                )
            assert main(["serve", "demo", "--port", port]) == 1
            in_use = "in use|socket address|0x2740"  # As Linux, Windows and Wine say it.
            assert re.search(f"Cannot listen.* {port}: .*({in_use})", capsys.readouterr().err)
        finally:
            press_ctrl_c(server)
        log = server.stderr.read()
    assert server.returncode == 130
    assert re.search(r"spent once\.\nWarming up for text \(1 of 1\).*\nReady\n.*temprature", log, re.DOTALL)
    assert re.search(r"^\d{4}-\d\d-\d\dT[\d:]{8}\S+ WARNING id=\w+ .* status=401 ", log, re.MULTILINE)
    assert re.search(r" INFO id=\w+ .* status=200 .* completion_tokens=2 ", log)
    assert "Traceback" not in log
