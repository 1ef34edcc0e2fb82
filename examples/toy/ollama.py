"""Conversion to GGUF by the real Ollama, on a private server that ends with the conversion."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path


def convert(ollama: str, checkpoint: Path, out: Path, quantization: str | None = None) -> None:
    """Convert a Hugging Face folder with the program `ollama`. The result is F16 unless quantized."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        store = Path(home, "models")
        env = os.environ | {
            "HOME": home,
            "OLLAMA_MODELS": str(store),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        modelfile = Path(home, "Modelfile")
        modelfile.write_text(f"FROM {checkpoint.resolve()}\n", encoding="utf-8")
        with subprocess.Popen(
            [ollama, "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                _wait_for(port)
                flags = ["-q", quantization] if quantization else []
                subprocess.run([ollama, "create", "toy", "-f", str(modelfile), *flags], env=env, check=True)
            finally:
                server.terminate()

        manifest = json.loads(next(store.glob("manifests/*/*/toy/latest")).read_bytes())
        digest = next(layer["digest"] for layer in manifest["layers"] if layer["mediaType"].endswith(".model"))
        partial = out.with_suffix(".partial")
        shutil.copyfile(store / "blobs" / digest.replace(":", "-"), partial)
        partial.replace(out)


def _wait_for(port: int) -> None:
    for _ in range(300):
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError("Ollama's server did not start within 30 seconds.")
