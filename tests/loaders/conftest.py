import threading

import pytest
from huggingface_hub import constants

from support.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local Hub, with the real client pointed at it, an empty cache and no token."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in (settings | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE":
            monkeypatch.delenv(name, raising=False)
        # The client read its environment when it was imported.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "hf" / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()
