import gc
import logging
import platform
import sys
import threading
import time
from unittest import mock

import hypothesis
import pytest
import torch
from huggingface_hub import constants

from mllama_gguf import MllamaPipeline
from mllama_gguf.errors import warn_once
from mllama_gguf.quant import library
from support import driver, logits, tiny
from support.files import arrays, projector_half, rewrite, text_half
from support.hub import Hub

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(100_000, 20, 20)  # Tracing makes millions of objects, and the collector would keep rescanning them.


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    warn_once.cache_clear()


@pytest.fixture
def dynamo():
    """Dynamo with nothing compiled. `dynamo()` is the number of graphs compiled since."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    yield lambda: counters["stats"]["unique_graphs"]
    assert not counters["graph_break"]


@pytest.fixture
def graphs(monkeypatch, dynamo):
    """What dynamo hands to Inductor. They then run as they are."""
    found = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: found.append(graph) or graph)
    return found


@pytest.fixture(scope="session")
def oracles():
    return {file: tiny.oracle(file) for file in tiny.CONFIGS}


@pytest.fixture(scope="session")
def load():
    return lambda file=tiny.F16, **options: MllamaPipeline.from_single_file(file, **{"device": "cpu"} | options)


@pytest.fixture(scope="session")
def tiny_logits(load):
    """What `logits` gives for the tiny F16 model, however it is stored."""
    return logits(load())


@pytest.fixture(scope="session")
def halves(tmp_path_factory):
    """That model in the two-file layout: the paths of its text file and its projector, in different folders."""
    text = text_half(tiny.F16, tmp_path_factory.mktemp("text") / "tiny.F16.gguf")
    return text, projector_half(tiny.F16, tmp_path_factory.mktemp("projector") / "tiny-mmproj.f16.gguf")


@pytest.fixture(scope="session")
def thin(tmp_path_factory):
    """The tiny F16 model with only one packed layer of each kind. Dequantization is most of the time to trace it."""
    packed = "blk.0.", "blk.1.", "v.blk.0.", "token_embd", "output"
    dense = {name: data.astype("f4") for name, data in arrays(tiny.F16).items() if not name.startswith(packed)}
    return rewrite(tiny.F16, tmp_path_factory.mktemp("thin") / "thin.gguf", tensors=dense)


@pytest.fixture
def pipe(load):
    """A random model on exact arithmetic, so that any mix-up changes its tokens and rounding does not."""
    return load(kernels="torch")


@pytest.fixture
def demo(load):
    return load("demo")


@pytest.fixture
def logged():
    """The warnings in diffusers' log."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("diffusers").addHandler(handler)
    yield messages
    logging.getLogger("diffusers").removeHandler(handler)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local Hub, with the real client pointed at it, an empty cache and no token."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        settings["HF_HUB_ETAG_TIMEOUT"] = "10"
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
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("mllama_gguf.loaders.sources.hub._PAUSES", (0, 0, 0))
        monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=lambda _: None))
        yield server
        server.shutdown()


IN_DRIVERS = [*(f"sanitized {name}" for name in driver.SANITIZED), "emulated neon"]
IN_WHEELS = ["aarch64-wheel neon", "aarch64-wheel portable"]
IN_WHEELS += [f"x86-wheel {name}" for name in driver.RUNNABLE if platform.machine() == "x86_64"]
ON_LINUX = [pytest.param(name, marks=pytest.mark.slow) for name in (*IN_DRIVERS, *IN_WHEELS)]


@pytest.fixture(scope="session", params=driver.RUNNABLE + ON_LINUX * (sys.platform == "linux"))
def _kernel_build(request, tmp_path_factory, worker_id):
    """An instruction set, and the driver that runs it if that is not this process."""
    kind, _, name = request.param.rpartition(" ")
    if not kind:
        yield name, None
        return
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    running = driver.Driver([*driver.command(kind, shared), name])
    yield name, running
    running.close()


@pytest.fixture
def each_build(_kernel_build, monkeypatch):
    """Runs a test on each instruction set, and under AddressSanitizer. No matmul is left to torch."""
    name, running = _kernel_build
    monkeypatch.setattr(library, "multiplies_floats_best", lambda: True)
    if running:
        monkeypatch.setattr(library, "run", running.run)
    if not running or name == "portable":  # Which lacks some operators.
        monkeypatch.setattr(library, "instruction_set", lambda: name)
    return running


@pytest.fixture
def each_int8_build(each_build, _kernel_build):
    """Gives the instruction set's name."""
    if _kernel_build[0] == "portable":
        pytest.skip("the portable kernels have no int8")
    return _kernel_build[0]
