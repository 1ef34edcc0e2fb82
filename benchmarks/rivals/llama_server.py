"""A private llama.cpp server, on loopback."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

_START_SECONDS = 120


class Server:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def complete(self, prompt: list[int], new_tokens: int, temperature: float) -> dict[str, Any]:
        """It samples with this package's defaults. The reply has `tokens` and `timings`."""
        sampling = {"temperature": temperature, "top_p": 0.9, "top_k": 0, "min_p": 0, "seed": 0}
        body = {"prompt": prompt, "n_predict": new_tokens, "return_tokens": True, **sampling}
        return self._http.post("/completion", json=body).raise_for_status().json()

    def is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            return self._http.get("/health").is_success
        return False


@contextmanager
def serving(program: Path, model: Path, threads: int, flags: Sequence[object] = ()) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "-t", threads, "-c", 1024, "-np", 1, "--host", "127.0.0.1", "--port", port, *flags]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as http,
    ):
        try:
            server, deadline = Server(http), time.monotonic() + _START_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{program} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()
