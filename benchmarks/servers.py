"""Private servers on the loopback interface: this package's, Ollama and llama.cpp's."""

import base64
import io
import os
import resource
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from PIL import Image

from harness import Stopwatch, run

HOST, MODEL_NAME = "127.0.0.1", "peer"
START_SECONDS = 300


class Server(NamedTuple):
    process: psutil.Process
    http: httpx.Client

    def post(self, route: str, **body: Any) -> dict[str, Any]:
        if (reply := self.http.post(route, json=body)).is_error:
            raise RuntimeError(f"{route} gave {reply.status_code}: {reply.text}")
        return reply.json()

    def generate(self, prompt: str, new_tokens: int, *, options: dict | None = None, **fields: Any) -> dict[str, Any]:
        """A greedy answer through Ollama's route."""
        options = {"temperature": 0, "num_predict": new_tokens} | (options or {})
        return self.post("/api/generate", model=MODEL_NAME, prompt=prompt, stream=False, options=options, **fields)

    def health_seconds(self) -> float:
        return self.http.get("/health").elapsed.total_seconds()


def encoded(image: Image.Image, kind: str = "PNG", **options: Any) -> str:
    image.save(data := io.BytesIO(), kind, **options)
    return base64.b64encode(data.getvalue()).decode()


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def _answers(route: str, http: httpx.Client, _: str) -> bool:
    try:
        return http.get(route, timeout=10).is_success
    except httpx.TransportError:
        return False


@contextmanager
def _started(command: list[object], port: int, is_up: Callable, **options: Any) -> Iterator[Server]:
    """`is_up` takes a client, and what the server has printed."""
    with (
        tempfile.NamedTemporaryFile() as log,
        psutil.Popen([*map(str, command)], stdout=log, stderr=log, **options) as process,
        httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False, timeout=None) as http,
    ):
        try:
            watch = Stopwatch()
            while not is_up(http, Path(log.name).read_text(errors="replace")):
                if process.poll() is not None or watch.elapsed() > START_SECONDS:
                    raise RuntimeError(f"{command[0]} did not start.")
                time.sleep(0.02)
            yield Server(process, http)
        except Exception as error:
            error.add_note(f"The server's log ends:\n{Path(log.name).read_text(errors='replace')[-4000:]}")
            raise
        finally:
            if process.poll() is None:
                process.terminate()


@contextmanager
def ours(source: Path | str, *flags: str, max_memory: int | None = None) -> Iterator[Server]:
    """As soon as it has loaded the model. A first request waits while it reads the weights."""
    port = _free_port()
    command = [sys.executable, "-m", "mllama_gguf", "serve", source, "--host", HOST, "--port", port, *flags]
    cap = max_memory and partial(resource.setrlimit, resource.RLIMIT_DATA, (max_memory, max_memory))
    with _started(command, port, lambda _, printed: "Serving" in printed, preexec_fn=cap) as server:
        yield server


@contextmanager
def ollama(program: Path, model: Path) -> Iterator[Server]:
    """With a store of its own, which holds a copy of the model."""
    with tempfile.TemporaryDirectory() as home:
        port = _free_port()
        env = os.environ | {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_HOST": f"{HOST}:{port}"}
        env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_FLASH_ATTENTION": "0"}
        with _started([program, "serve"], port, partial(_answers, "/api/version"), env=env) as server:
            (modelfile := Path(home, "Modelfile")).write_text(f'FROM "{model.resolve()}"\n')
            run(program, "create", MODEL_NAME, "-f", modelfile, env=env)
            yield server


@contextmanager
def llama_server(program: Path, model: Path, threads: int, *flags: object) -> Iterator[Server]:
    port = _free_port()
    command = [program, "-m", model, "-t", threads, "-c", 1024, "-np", 1, "--host", HOST, "--port", port, *flags]
    with _started(command, port, partial(_answers, "/health")) as server:
        yield server
