"""Connections that never finish their headers, and how the server stops."""

import contextlib
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.engine import work_of

HALF = b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\n"
ASKED = {"prompt": "Hi", "max_tokens": 5, "logit_bias": {"64": 100}}


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def read_until_closed(connection):
    with connection, contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass


@contextlib.contextmanager
def held_answers(server, *bodies):
    """Their replies' futures, while the model waits for the event."""
    go = threading.Event()
    with work_of(server.pipe, lambda _: go.wait(60)), ThreadPoolExecutor(len(bodies)) as pool:
        try:
            replies = [pool.submit(server.http.post, "/v1/completions", json=ASKED | body) for body in bodies]
            server.wait_for(requests=len(bodies), generating=True)
            yield replies, go
        finally:
            go.set()


def test_headers_have_a_deadline_and_answers_have_none(start, monkeypatch):
    monkeypatch.setattr("mllama_gguf.apps.serving.server.HEADER_SECONDS", 0.5)
    with start() as server, held_answers(server, {}) as ((reply,), go):
        refused = connect(server, HALF + b"Content-Length: 999999999999\r\n\r\n")
        answered = connect(server, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        for connection, status in (refused, b"413"), (answered, b"200"):
            assert status in connection.recv(4096)
            connection.sendall(HALF)
        for connection in connect(server), connect(server, HALF), refused, answered:
            read_until_closed(connection)
        go.set()
        assert reply.result(60).json()["usage"]["completion_tokens"] == 5


def test_at_the_limit_the_oldest_idle_connection_makes_room(start, monkeypatch):
    monkeypatch.setattr("mllama_gguf.apps.serving.server.HEADER_SECONDS", 600)
    for module in "server", "sockets":
        monkeypatch.setattr(f"mllama_gguf.apps.serving.{module}.max_connections", lambda: 6)
    with start() as server, held_answers(server, {}) as ((reply,), go), contextlib.ExitStack() as stack:
        idle = []
        for _ in range(12):
            idle.append(stack.enter_context(connect(server, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")))
            assert b"200" in idle[-1].recv(4096)
            idle[-1].sendall(HALF)
        for connection in idle[:8]:
            read_until_closed(connection)
        go.set()
        assert reply.result(60).status_code == 200


def stop_listening(server, sig):
    idle = connect(server, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    idle.recv(4096)
    server.uvicorn.handle_exit(sig, None)
    read_until_closed(idle)


def test_sigterm_lets_answers_finish_and_takes_no_more(start):
    with start(parallel=1) as server, held_answers(server, {}, {"stream": True}) as ((whole, streamed), go):
        stop_listening(server, signal.SIGTERM)
        with pytest.raises(httpx.TransportError):
            server.http.post("/v1/completions", json=ASKED)
        go.set()
        assert whole.result(60).json()["usage"]["completion_tokens"] == 5
        assert streamed.result(60).text.endswith("data: [DONE]\n\n")
        server.thread.join(30)
        assert not server.thread.is_alive()


@pytest.mark.parametrize(
    ("timeout", "signals"),
    [(0.2, ["SIGTERM"]), (600, ["SIGTERM", "SIGTERM"]), (600, ["SIGTERM", "SIGINT"]), (600, ["SIGINT"])],
)
def test_the_deadline_a_second_signal_or_ctrl_c_ends_the_answers(start, timeout, signals):
    first, *later = (signal.Signals[name] for name in signals)
    with start(shutdown_timeout=timeout) as server, held_answers(server, {}, {"stream": True}) as (replies, _):
        stop_listening(server, first)
        for sig in later:
            server.uvicorn.handle_exit(sig, None)
        assert [reply.result(30).status_code for reply in replies] == [503, 200]
        assert all("The server is stopping" in reply.result().text for reply in replies)
        server.thread.join(30)
        assert not server.thread.is_alive()
