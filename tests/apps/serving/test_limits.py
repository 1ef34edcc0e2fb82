"""No one request takes the server down, or holds up the others."""

import base64
import io
import json
import socket
import threading
from unittest import mock

import pydantic
import pytest
from PIL import Image

from mllama_gguf.apps.serving import images
from mllama_gguf.apps.serving.failures import log
from mllama_gguf.apps.serving.openai.chat import ChatCompletion
from mllama_gguf.processing import upright
from support import tiny
from support.files import rewrite
from support.scenes import QUESTION, scene
from support.sites import trickling
from support.templates import MODERATOR

HI = {"prompt": "Hi", "stream": False, "options": {"num_predict": 1}}
SMALL = base64.b64encode(scene("red circle")).decode()


def connected(server, body):
    data, connection = json.dumps(body).encode(), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(
        b"POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data) + data
    )
    return connection


def blank(size):
    Image.new("1", size).save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()


@pytest.mark.parametrize("path", ["/api/generate", "/api/chat", "/v1/chat/completions"])
def test_items_are_counted_before_they_are_parsed(knowing, path):
    for body in {"prompt": "x", "images": [137] * 3_000_000}, {"messages": [{"role": "user", "content": ""}] * 100_000}:
        with mock.patch("pydantic.BaseModel.model_validate_json", side_effect=AssertionError):
            reply = knowing.http.post(path, json=body)
        assert (reply.status_code, "limit of 262,144 items" in reply.text) == (400, True)
    commas = '\\",[{' * 300_000  # They are no items within a string.
    assert (
        knowing.http.post(path, json={"prompt": commas, "messages": [{"role": "user", "content": commas}]}).status_code
        == 413
    )


def test_the_other_counts(knowing, monkeypatch):
    for path in "/api/chat", "/v1/chat/completions":
        reply = knowing.http.post(path, json={"messages": [{"role": "user"}] * 16_385})
        assert (reply.status_code, "at most 16384" in reply.text) == (400, True)
    reply = knowing.http.post("/api/generate", json={"prompt": "\n" * 9_000_000})
    assert (reply.status_code, "8,388,608 escapes" in reply.text) == (413, True)
    monkeypatch.setitem(images.MAX_PIXELS, "progressive JPEG", 99)
    for progressive, status in (False, 200), (True, 413):
        Image.new("RGB", (10, 10)).save(data := io.BytesIO(), "JPEG", progressive=progressive)
        body = HI | {"images": [base64.b64encode(data.getvalue()).decode()]}
        assert knowing.http.post("/api/generate", json=body).status_code == status


def test_only_the_first_bad_item_is_an_error(knowing):
    reply = knowing.http.post("/api/generate", json={"prompt": "x", "images": [137] * 200_000})
    assert (reply.status_code, reply.json()["error"]) == (400, "images.0: Input should be a valid string.")
    with pytest.raises(pydantic.ValidationError) as caught:
        ChatCompletion.parse(
            json.dumps({"messages": [{"role": "user"}], "logit_bias": dict.fromkeys("abcde", "x")}).encode()
        )
    assert caught.value.error_count() <= 2


def test_a_deep_schema_is_refused(knowing):
    links = {f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(1000)}
    reply = knowing.http.post(
        "/api/generate", json=HI | {"format": {"$ref": "#/$defs/d0", "$defs": links | {"d1000": {}}}}
    )
    assert (reply.status_code, "limit of 1000 levels" in reply.text) == (400, True)


def test_a_large_image_holds_up_nobody_and_stops_when_its_client_leaves(knowing):
    started, go, strips, converted = threading.Event(), threading.Event(), [], upright.UprightImage._converted

    def slowly(shown, image):
        if shown.size == (5000, 5000):
            strips.append(started.set())
            go.wait(60)
        return converted(shown, image)

    with mock.patch.object(upright.UprightImage, "_converted", slowly):
        with connected(knowing, HI | {"images": [blank((5000, 5000))] * 3}):
            assert started.wait(60)
            for some in [], [SMALL]:
                assert knowing.http.post("/api/generate", json=HI | {"images": some}).json()["done"]
            # Nor does a refusal wait for the images that come before its cause.
            for more in {"images": [blank((5000, 5000)), blank((17000, 16000))]}, {"prompt": "x " * 300}:
                body = HI | {"images": [blank((5000, 5000))]} | more
                assert knowing.http.post("/api/generate", json=body).status_code == 413
        knowing.wait_for(requests=0)
        go.set()
        assert knowing.http.post("/api/generate", json=HI | {"images": [blank((5000, 4000))]}).json()["done"]
    assert len(strips) == 1


def test_a_url_that_trickles(start, monkeypatch):
    with start("demo", urls=True) as server:
        with trickling(monkeypatch) as (url, (come, gone)):
            with connected(server, HI | {"images": [url]}):
                assert come.wait(60)
                assert server.ollama.generate("m", QUESTION, images=[scene("red circle")]).done
            assert gone.wait(30)
        monkeypatch.setattr("mllama_gguf.apps.serving.images.DOWNLOAD_SECONDS", 0.3)
        with trickling(monkeypatch) as (url, _):
            reply = server.http.post("/api/generate", json=HI | {"images": [url]})
        assert (reply.status_code, "limit of 0.3 s" in reply.text) == (400, True)


def test_a_client_that_never_reads_loses_its_place(start, monkeypatch):
    monkeypatch.setattr("mllama_gguf.apps.serving.gate.SEND_SECONDS", 0.3)
    # Every line repeats the model's name, so a long one soon fills the buffers.
    name = "m" * 10**6
    with start(queue=1, names=[name]) as server, connected(server, {"prompt": "Hi", "model": name}):
        server.wait_for(requests=1)
        server.wait_for(requests=0, generating=False)
        assert server.http.post("/api/generate", json=HI).json()["done"]


@pytest.mark.parametrize("where", ["mllama.prompter.image_spans", "engine.worker.sample"])
def test_our_own_bug_is_a_500_with_its_traceback(knowing, where):
    with mock.patch(f"mllama_gguf.{where}", side_effect=ValueError("Ours")), mock.patch.object(log, "error") as error:
        reply = knowing.http.post("/api/generate", json=HI)
    assert (reply.status_code, str(error.call_args.kwargs["exc_info"])) == (500, "Ours")


def test_a_templates_variables_and_refusal(start, tmp_path):
    path, variables = rewrite(tiny.F16, tmp_path / "m", {"tokenizer.chat_template": MODERATOR}), {"categories": {}}
    with start(path) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "chat_template_kwargs": variables}
        want = server.pipe("Hi", chat_template_kwargs=variables, max_new_tokens=1).stats.prompt_tokens
        assert server.http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"] == want
        reply = server.http.post("/api/generate", json=HI | {"system": "Hm.", "images": [SMALL]})
        assert (reply.status_code, "must take turns" in reply.text) == (400, True)
