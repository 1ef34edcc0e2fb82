"""Many clients, and those that leave."""

import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest
import torch

from support import tiny
from support.engine import work_of
from support.scenes import scene

HI = [{"role": "user", "content": "Hi"}]


@contextlib.contextmanager
def waiting_client(server, **body):
    data = json.dumps({"prompt": "Hi"} | body).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data) + data
        )
        yield


def watched(server, then=lambda calls: None):
    return work_of(server.pipe, then)


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_and_clients_that_leave(start, stream):
    go, started = threading.Event(), threading.Event()
    with start(queue=2) as server, watched(server, lambda _: (started.set(), go.wait(60))) as calls:
        with waiting_client(server, stream=stream):
            assert started.wait(60)
            assert server.http.post("/api/generate", json={"prompt": "x " * 300}).status_code == 413  # It did not wait.
            with waiting_client(server, stream=stream):
                server.wait_for(requests=2, generating=True)
                with pytest.raises(openai.RateLimitError) as caught:
                    server.openai.chat.completions.create(model="m", messages=HI)
                assert caught.value.response.headers["retry-after"] == "1"
                assert server.ollama.show("llama3.2-vision").capabilities
        server.wait_for(requests=0)
        go.set()
        assert server.ollama.generate("m", "Hi", options={"num_predict": 1}).eval_count == 1
        assert len(calls) == 2  # The step that was under way, and this last request's.


def test_stopping_tells_those_who_wait(start):
    go = threading.Event()
    with start() as server, watched(server, lambda _: go.wait(60)), ThreadPoolExecutor(2) as clients:
        streaming = clients.submit(list, server.ollama.chat("m", HI, stream=True))
        waiting = clients.submit(server.openai.chat.completions.create, model="m", messages=HI)
        server.wait_for(requests=2, generating=True)
        server.uvicorn.should_exit = True
        errors = [str(each.exception(60)) for each in (streaming, waiting)]
        go.set()
    assert all("The server is stopping" in error for error in errors), errors


def test_a_failure_in_the_model_reaches_its_client_alone(babbling):
    def fail(calls):
        if calls[-1] == 1:
            raise FloatingPointError("Not finite.")

    with watched(babbling, fail):
        for stream in True, False:
            with pytest.raises(ollama.ResponseError, match="Not finite"):
                list(babbling.ollama.chat("m", HI, stream=stream))
            with pytest.raises(openai.APIError, match="Not finite"):
                list(babbling.openai.chat.completions.create(model="m", messages=HI, stream=stream))
    assert babbling.ollama.chat("m", HI, options={"num_predict": 2}).done


def test_one_at_a_time_only_a_conversations_next_turn_gets_its_cache(start):
    first = [{"role": "user", "content": "What color is it?", "images": [scene("blue circle", 5)]}]
    other = [first[0] | {"content": "What shape is it?"}]
    with start("demo", parallel=1) as knowing, watched(knowing) as calls:

        def read(messages):
            calls.clear()
            return knowing.ollama.chat("m", messages, options={"temperature": 0})

        reply = read(first)
        assert calls[:2] == ["image", reply.prompt_eval_count]
        second = read([*first, reply.message, *HI])
        assert calls[0] == second.prompt_eval_count - reply.prompt_eval_count - reply.eval_count + 1
        assert read(other).prompt_eval_count == calls[0]


@pytest.mark.parametrize("parallel", [1, 3])
def test_parallel_is_the_most_requests_in_a_step(start, parallel):
    def hold_the_first_step(calls):
        while len(calls) == 1 and len(server.pipe._engine._arrivals) + len(server.pipe._engine._requests) < 5:
            time.sleep(0.01)

    def ask(index):
        body = {"messages": HI, "max_tokens": 40, "seed": index, "logit_bias": {"64": 100}}
        return server.http.post("/v1/chat/completions", json=body).json()["usage"]["completion_tokens"]

    with (
        start(parallel=parallel, loading={"draft": False}) as server,
        watched(server, hold_the_first_step) as calls,
        ThreadPoolExecutor(5) as pool,
    ):
        assert list(pool.map(ask, range(5))) == [40] * 5
    assert max(count for count in calls if count != calls[0]) == parallel


def test_32_clients_each_get_their_solo_answer(start, load):
    images = [[], [scene("red circle")], [scene("blue square")], [scene("red circle"), scene("green triangle")]]

    def client(index):
        prompt, options = f"The same start, and then {index % 5}", {"temperature": index % 2, "seed": index}
        messages = [{"role": "user", "content": prompt, "images": images[index % 4]}]
        if index % 8 == 6:
            with pytest.raises(ollama.ResponseError, match="not an image"):
                server.ollama.generate("m", prompt, images=[b"junk"])
        if index % 8 == 3:
            with server.openai.chat.completions.create(model="m", messages=HI, stream=True) as stream:
                next(stream), next(stream)
        pieces = server.ollama.chat("m", messages, options=options | {"num_predict": 8}, stream=True)
        return "".join(piece.message.content for piece in pieces)

    def solo(index):
        pipe.reset()
        options = {"temperature": index % 2, "generator": torch.Generator().manual_seed(index), "max_new_tokens": 8}
        return pipe(f"The same start, and then {index % 5}", images[index % 4], **options).texts[0]

    with start(tiny.Q4_K_M) as server, ThreadPoolExecutor(32) as clients:
        answers, pipe = list(clients.map(client, range(32))), load(tiny.Q4_K_M)
        server.wait_for(requests=0, generating=False)
    assert answers == list(map(solo, range(32)))
    assert len(set(answers)) > 16
