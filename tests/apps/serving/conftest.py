import contextlib
import threading
import time
from types import SimpleNamespace

import httpx
import ollama
import openai
import pytest

from mllama_gguf.apps.serving import Access, Card, Dispatcher, Preparer, Server, listen, make_app
from mllama_gguf.pipeline import client_of
from support import tiny


@pytest.fixture(scope="session")
def start(load):
    """Runs a server on the loopback interface, with the two real clients and a plain one."""

    @contextlib.contextmanager
    def running(
        file=tiny.F16,
        *,
        key=None,
        queue=64,
        origins=(),
        defaults=None,
        max_length=256,
        parallel=8,
        loading=None,
        names=(),
        shutdown_timeout=60,
        **access,
    ):
        pipe = load(file, max_length=max_length, **loading or {})
        dispatcher = Dispatcher(Preparer(client_of(pipe), 3, Access(**access), defaults or {}), parallel)
        app = make_app(
            dispatcher, Card.of(client_of(pipe), str(file), names), api_key=key, origins=origins, max_queue=queue
        )
        server = Server(app, dispatcher, shutdown_timeout)
        with listen("127.0.0.1", 0) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            try:
                with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:

                    def wait_for(**state):
                        deadline = time.monotonic() + 60
                        while not (health := http.get("/health").json()).items() >= state.items():
                            assert time.monotonic() < deadline, health
                            time.sleep(0.01)

                    yield SimpleNamespace(
                        pipe=pipe,
                        uvicorn=server,
                        thread=thread,
                        port=listener.getsockname()[1],
                        http=http,
                        wait_for=wait_for,
                        ollama=ollama.Client(url, trust_env=False, headers={"Authorization": f"Bearer {key}"}),
                        openai=openai.OpenAI(
                            base_url=f"{url}/v1",
                            api_key=key or "none",
                            max_retries=0,
                            http_client=openai.DefaultHttpxClient(trust_env=False),
                            _strict_response_validation=True,
                        ),
                    )
            finally:
                server.should_exit = True
                thread.join()

    return running


@pytest.fixture(scope="session")
def knowing(start):
    with start("demo") as server:
        yield server


@pytest.fixture(scope="session")
def babbling(start):
    """A random model, whose answer changes with any mix-up."""
    with start() as server:
        yield server
