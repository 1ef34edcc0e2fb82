"""The log's line for each request, and the metrics."""

import base64
import logging
import queue
import re
import shlex
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mllama_gguf.apps.cli.arguments import parse
from mllama_gguf.apps.serving import log_to_stderr
from mllama_gguf.apps.serving.failures import log
from support.engine import work_of
from support.scenes import scene
from support.tools import CLOCK

SECRET = "hunter2"
ASKED = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3, "logit_bias": {"64": 100}}
CHAT = "/v1/chat/completions"


@pytest.fixture
def logged():
    """Makes a request, and gives its reply, and the level and the fields of its line."""
    records, handler, level = queue.Queue(), logging.Handler(), log.level
    handler.emit = records.put
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)

    def request(server, path, body=None, method="POST", headers=()):
        reply = server.http.request(method, path, json=body, headers=headers)
        while True:
            record = records.get(timeout=60)
            line = record.getMessage()
            assert SECRET not in line
            if line.startswith("id="):
                assert line.isprintable()
                fields = dict(field.split("=", 1) for field in shlex.split(line))
                if fields["id"] == reply.headers["x-request-id"]:
                    return reply, record.levelname, fields

    yield request
    log.removeHandler(handler)
    log.setLevel(level)


def test_an_answers_line(babbling, logged):
    body = ASKED | {"n": 2, "user": SECRET}
    logged(babbling, CHAT, body)
    reply, level, fields = logged(babbling, CHAT, body, headers={"X-Request-Id": 'a status=500 "b'})
    usage = reply.json()["usage"]
    first, per_token, whole = (float(fields.pop(name)) for name in list(fields) if "seconds" in name)
    assert (level, 0 < first <= whole, 0 <= per_token <= whole) == ("INFO", True, True)
    assert fields == {
        "id": 'a status=500 "b',
        "client": "127.0.0.1",
        "method": "POST",
        "path": CHAT,
        "status": "200",
        "prompt_tokens": str(usage["prompt_tokens"]),
        "cached_tokens": str(usage["prompt_tokens"] - 1),
        "completion_tokens": "6",
        "finish_reason": "length",
    }


def test_every_reply_has_an_id_and_a_line(babbling, logged):
    reply, level, _ = logged(babbling, "/health", method="GET", headers={"X-Request-Id": "x" * 201})
    assert (level, uuid.UUID(reply.headers["x-request-id"]).version) == ("DEBUG", 4)
    preflight = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    assert logged(babbling, CHAT, method="OPTIONS", headers=preflight)[2]["status"] == "200"
    _, level, fields = logged(babbling, "/a%0A%1Bb")
    assert (level, fields["status"], fields["path"]) == ("WARNING", "404", r"/a\n\u001bb")
    assert fields["reason"].startswith("This server has no POST /a")


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"messages": [{"role": "user", "content": SECRET * 99}]}, "The prompt has"),
        ({"messages": [{"role": "user", "content": [{"type": SECRET}]}]}, "Invalid messages.0.content.0"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"text": SECRET}]}]}, "Invalid messages"),
        ({"logit_bias": {SECRET: 1}}, "Invalid logit_bias"),
        ({"logit_bias": {SECRET: SECRET}}, "Invalid logit_bias"),
        ({"bad_words": [SECRET]}, "Unsupported bad_words"),
        ({"tools": [{"type": SECRET}]}, "Invalid tools"),
        ({"response_format": {"type": "json_schema", "schema": {"type": SECRET}}}, "Invalid schema"),
        (image(base64.b64encode(SECRET.encode()).decode()), "Invalid image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_its_reason_and_none_of_the_text(babbling, logged, body, reason):
    reply, level, fields = logged(babbling, CHAT, ASKED | body)
    assert (level, fields["status"], fields["reason"][: len(reason)]) == ("WARNING", str(reply.status_code), reason)


def test_a_stream_that_fails_is_logged_as_failed(babbling, logged):
    def fail(calls):
        if len(calls) == 2:
            raise FloatingPointError("Not finite.")

    with work_of(babbling.pipe, fail):
        reply, level, fields = logged(babbling, CHAT, ASKED | {"stream": True})
    assert (reply.status_code, level, fields["status"], fields["reason"]) == (200, "ERROR", "500", "Not finite.")
    assert fields["completion_tokens"] == "1"


def test_what_the_model_is_not_shown_is_logged_each_time(babbling, logged):
    usual = {"stream": False, "options": {"num_predict": 1}}
    long = [{"role": role, "content": "x" * 150} for role in ("user", "assistant", "user")]
    seen = usual | {"prompt": "Hi", "images": [base64.b64encode(scene("red circle")).decode()]}
    context = babbling.http.post("/api/generate", json=seen).json()["context"]
    for _ in range(2):
        _, level, fields = logged(babbling, "/api/chat", usual | {"messages": long})
        assert (level, fields["dropped_messages"]) == ("WARNING", "2")
        _, level, fields = logged(babbling, "/api/generate", usual | {"prompt": "And?", "context": context})
        assert (level, fields["dropped_images"]) == ("WARNING", "1")
        _, level, fields = logged(babbling, CHAT, ASKED | image(seen["images"][0]) | {"tools": [CLOCK]})
        assert (level, fields["dropped_tools"]) == ("WARNING", "1")


@pytest.mark.parametrize(("flags", "levels"), [([], ["INFO", "WARNING"]), (["--log-level", "WARNING"], ["WARNING"])])
def test_the_log_level(flags, levels, capsys, monkeypatch, request):
    for logger in log, logging.getLogger("uvicorn"):
        monkeypatch.setattr(logger, "handlers", [])
    request.addfinalizer(partial(log.setLevel, log.level))
    log_to_stderr(parse(["serve", "demo", *flags]).log_level)
    for level in logging.DEBUG, logging.INFO, logging.WARNING:
        log.log(level, "Marked")
    assert re.findall(r"(\w+) Marked", capsys.readouterr().err) == levels


def scraped(server):
    reply = server.http.get("/metrics")
    assert reply.headers["content-type"].startswith("text/plain")
    assert SECRET not in reply.text
    return {
        (sample.name, *(value for name, value in sorted(sample.labels.items()) if name != "model_name")): sample.value
        for family in text_string_to_metric_families(reply.text)
        for sample in family.samples
    }


def test_the_metrics(start, logged):
    go, started = threading.Event(), threading.Event()
    with start(key="k", loading={"draft": False}, parallel=2) as server:
        assert server.http.get("/metrics").status_code == 401
        server.http.headers["Authorization"] = "Bearer k"
        body = ASKED | {"model": SECRET, "user": SECRET}
        replies = [logged(server, CHAT, body)[0] for _ in range(2)]
        logged(server, CHAT, {})
        server.http.post(f"/{SECRET.upper()}")
        before = scraped(server)

        def hold(calls):
            if len(calls) == 3:  # After a first token.
                started.set()
                go.wait(60)

        with work_of(server.pipe, hold), ThreadPoolExecutor(1) as pool:
            pool.submit(server.http.post, CHAT, json=body | {"n": 3})
            assert started.wait(60)
            during = scraped(server)
            go.set()

    usages = [reply.json()["usage"] for reply in replies]
    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    want = {
        ("vllm:prompt_tokens_total",): prompt_tokens,
        ("vllm:generation_tokens_total",): 6,
        ("vllm:prefix_cache_queries_total",): prompt_tokens,
        ("vllm:prefix_cache_hits_total",): usages[1]["prompt_tokens_details"]["cached_tokens"],
        ("vllm:request_success_total", "length"): 2,
        ("vllm:request_success_total", "stop"): 0,
        ("vllm:time_to_first_token_seconds_count",): 2,
        ("vllm:request_time_per_output_token_seconds_count",): 2,
        ("vllm:e2e_request_latency_seconds_count",): 2,
        ("vllm:num_requests_running",): 0,
        ("vllm:num_requests_waiting",): 0,
        ("http_requests_total", CHAT, "2xx"): 2,
        ("http_requests_total", CHAT, "4xx"): 1,
        ("http_requests_total", "other", "4xx"): 2,
    }
    assert {key: before[key] for key in want} == want
    # Of a request under way, nothing shows but that it is there.
    changed = {key[0]: value for key, value in during.items() if key[0].startswith("vllm:") and value != before[key]}
    assert changed == {"vllm:num_requests_running": 2, "vllm:num_requests_waiting": 1}
