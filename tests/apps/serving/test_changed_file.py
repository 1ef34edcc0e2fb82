"""A server whose model's file is written over says that the fault is its own."""

import os
import shutil
from pathlib import Path

from support import tiny


def test_requests_and_health_fail_until_it_is_restarted(start, tmp_path):
    file, body = Path(shutil.copy(tiny.F16, tmp_path / "mine.gguf")), {"prompt": "Hi", "max_tokens": 1}
    with start(file, names=["other"]) as server:
        assert server.http.post("/v1/completions", json=body | {"model": "mine"}).json()["model"] == "mine"
        os.utime(file, (0, 0))
        for reply in server.http.post("/v1/completions", json=body), server.http.get("/health"):
            assert reply.status_code == 503
            assert "must be restarted" in reply.text
            assert "mine.gguf" not in reply.text
