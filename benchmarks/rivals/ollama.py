"""A private Ollama server, on loopback, with its own store."""

import base64
import io
import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

NAME = "peer"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Ollama:
    def __init__(self, host: str, pid: int, threads: int) -> None:
        self.host, self._pid, self._threads = host, pid, threads

    def request(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        with _DIRECT.open(f"http://{self.host}/api/{route}", body and json.dumps(body).encode()) as response:
            return json.load(response)

    def generate(self, prompt: str, new_tokens: int, image: Image.Image | None = None) -> dict[str, float]:
        """The time to the first token is by the wall clock, since Ollama's own figures leave the encoder out."""
        options = {"temperature": 0, "num_predict": new_tokens, "num_thread": self._threads, "num_ctx": 2048}
        body = {"model": NAME, "prompt": prompt, "raw": True, "stream": False, "keep_alive": -1, "options": options}
        if image:
            image.save(png := io.BytesIO(), "PNG")
            body |= {"prompt": f"[img-0]{prompt}", "images": [base64.b64encode(png.getvalue()).decode()]}
        start = time.perf_counter()
        reply = self.request("generate", body)
        seconds, decoding = time.perf_counter() - start, reply.get("eval_duration", 0) / 1e9
        if reply["eval_count"] < new_tokens:
            raise RuntimeError(f"Ollama stopped after {reply['eval_count']} of {new_tokens} tokens.")
        return {
            "seconds_to_first_token": seconds - decoding,
            "tokens_per_second": (new_tokens - 1) / decoding if new_tokens > 1 else 0,
            "prefill_tokens_per_second": reply["prompt_eval_count"] / reply["prompt_eval_duration"] * 1e9,
        }

    def peak_memory(self) -> int:
        """Of the child process that runs the model."""
        lists = Path(f"/proc/{self._pid}/task").glob("*/children")
        statuses = [Path(f"/proc/{pid}/status").read_text() for path in lists for pid in path.read_text().split()]
        return 1024 * max(int(size) for status in statuses for size in re.findall(r"VmHWM:\s+(\d+)", status))


@contextmanager
def serve(program: Path, model: Path, folder: Path, threads: int) -> Iterator[Ollama]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_FLASH_ATTENTION": "0"}
    env = os.environ | settings | {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models")}
    with (
        (folder / "ollama.log").open("w") as log,
        subprocess.Popen([program, "serve"], env=env, stdout=log, stderr=log) as server,
    ):
        try:
            ollama = Ollama(host, server.pid, threads)
            _wait_for(ollama)
            (folder / "Modelfile").write_text(f'FROM "{model.resolve()}"\n')
            subprocess.run([program, "create", NAME, "-f", folder / "Modelfile"], env=env, check=True, stderr=log)
            yield ollama
        finally:
            server.terminate()


def _wait_for(ollama: Ollama) -> None:
    for _ in range(120):
        try:
            ollama.request("version")
            return
        except urllib.error.URLError:
            time.sleep(0.5)
    raise TimeoutError("Ollama did not start within a minute.")
