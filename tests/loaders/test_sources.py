import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from mllama_gguf import GGUFError, MllamaPipeline
from mllama_gguf.loaders.sources.names import choose
from support import logits, tiny
from support.system import WINDOWS, posix_only, set_home


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()


@pytest.mark.parametrize(
    "name",
    ["demo", "models/repo", *(pytest.param(name, marks=posix_only) for name in ("ollama:x", "models/repo:Q4_K_M"))],
)
def test_an_existing_file_comes_first(load, hub, name):
    Path(name).touch()
    with pytest.raises(GGUFError, match=re.escape(f"{Path(name)}: the file is empty")):
        load(name)
    assert not hub.requests


@pytest.mark.parametrize(
    "source",
    [
        *("absent.gguf", "absent", "models/absent", "/no/such", "./org/repo", "../org/repo", "~/absent/x"),
        *("Downloads/model.bin", f"blobs/sha256-{'0' * 64}"),
        *("folder/absent.gguf", "models/sub/absent.gguf", "a/b/c", "a/b/", r"C:\models\x.gguf", "C:/a/x.gguf"),
        *("~nobody/x.gguf", "my models/a/x.gguf", Path("org/repo"), Path("org/repo/x.gguf"), Path("demo")),
    ],
)
def test_a_missing_path_makes_no_request(load, hub, source):
    with pytest.raises(FileNotFoundError, match="No such file"):
        load(source)
    assert not hub.requests


def test_local_files_make_no_request(load, hub, halves, monkeypatch):
    set_home(monkeypatch, halves[0].parent)
    for source in tiny.F16, "demo", f"~/{halves[0].name}":
        assert load(source)("Hi", max_new_tokens=1).sequences
    assert not hub.requests


def test_what_is_no_file(load):
    with pytest.raises(IsADirectoryError):
        load("models")
    if not WINDOWS:
        os.mkfifo("pipe")
    with pytest.raises(OSError, match="pipe or a device"):
        load("NUL" if WINDOWS else "pipe")
    with pytest.raises(TypeError, match="got NoneType"):
        load(None)


def test_from_pretrained_takes_a_folder(halves, tiny_logits):
    for half in halves:
        shutil.copy(half, "models")
    for folder, options in (("models", {}), (Path(), {"subfolder": "models", "gguf_file": halves[0].name})):
        assert torch.equal(logits(MllamaPipeline.from_pretrained(folder, device="cpu", **options)), tiny_logits)
    with pytest.raises(FileNotFoundError, match="has no GGUF model"):
        MllamaPipeline.from_pretrained(".")
    with pytest.raises(FileNotFoundError, match="No such folder"):
        MllamaPipeline.from_pretrained("./absent", gguf_file="x.gguf")


NAMES = [
    *("README.md", "m-mmproj.f16.gguf", "m.BF16.gguf", "m.fp16.gguf", "m.Q4_K.gguf", "m-q4_k_m-imat.gguf"),
    *("m.IQ4_XS.gguf", "m.Q4_0.gguf", "m.Q4_0_4_4.gguf", "m.Q6_K.gguf", "m.Q6_K_L.gguf"),
    *("Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        (None, "m-q4_k_m-imat.gguf"),
        ("latest", "m-q4_k_m-imat.gguf"),
        ("Q4_K", "m.Q4_K.gguf"),
        ("f16", "m.fp16.gguf"),
        ("Q4_0", "m.Q4_0.gguf"),
        ("Q6_K", "m.Q6_K.gguf"),
        ("iq4_xs", "m.IQ4_XS.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("m.BF16.gguf", "m.BF16.gguf"),
    ],
)
def test_a_quantization_picks_one_file(tag, name):
    assert choose(NAMES, tag, "here") == name


def test_the_default_is_the_nearest_to_four_bits():
    names = [f"m-{label}.gguf" for label in ("Q4_K_L", "UD-Q4_K_XL", "Q8_0", "IQ3_M", "i1-IQ2_S", "f16", "F32")]
    for index, name in enumerate(names):
        assert choose(names[index:], None, "here") == name
    assert choose(names, "ud-q4_k_xl", "here") == "m-UD-Q4_K_XL.gguf"


@pytest.mark.parametrize("sidecar", ["mtp-m-Q4_K_M.gguf", "MTP/m-mtp-Q4_K_M.gguf", "eagle3-m-Q4_K_M.gguf"])
def test_a_draft_head_beside_the_model_is_not_the_model(sidecar):
    for model in "m-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "smtp-m.gguf":
        assert choose([sidecar, model, "imatrix.gguf"], None, "here") == model
    assert choose([sidecar, "m-Q4_K_M.gguf"], "Q4_K_M", "here") == "m-Q4_K_M.gguf"
    assert choose([sidecar, "m-Q4_K_M.gguf"], sidecar.removeprefix("MTP/"), "here") == sidecar
    with pytest.raises(FileNotFoundError, match="no GGUF model in Q4_K_M"):
        choose([sidecar, "m-Q8_0.gguf"], "Q4_K_M", "here")


def test_a_choice_is_never_a_guess_between_models():
    assert choose(["only.gguf", "mmproj.gguf"], None, "here") == "only.gguf"
    with pytest.raises(ValueError, match=r"several.*11B.Q4_K_M.gguf, 90B.Q4_K_M.gguf"):
        choose(["11B.Q4_K_M.gguf", "90B.Q4_K_M.gguf", "11B.Q8_0.gguf"], None, "here")
    with pytest.raises(FileNotFoundError, match=r"no GGUF model in Q5_K_M. It has: .*m.Q4_0.gguf"):
        choose(NAMES, "Q5_K_M", "here")
