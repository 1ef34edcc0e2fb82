"""The real `huggingface_hub` client, against a local server."""

import os
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants

from mllama_gguf import GGUFError, MllamaModel, MllamaPipeline
from mllama_gguf.errors import warn_once
from mllama_gguf.loaders import FileOptions, HubOptions
from mllama_gguf.mllama.checkpoint import load_checkpoint
from support import logits, tiny
from support.files import rewrite

MODEL, PROJECTOR = "Tiny.Q4_K_M.gguf", "Tiny-mmproj.f16.gguf"


@pytest.fixture
def commit(hub, halves):
    """A repository like the published one, with other revisions whose model has another name."""
    text, projector = halves
    for revision in "v1", "refs/pr/3", "a/b":
        hub.add("org/repo", {"sub/a b.gguf": tiny.F16}, revision)
    others = {"Tiny.Q8_0.gguf": text, "Tiny-mmproj.f32.gguf": projector, "README.md": b"# Tiny"}
    return hub.add("org/repo", {MODEL: text, PROJECTOR: projector, **others})


def fetched(source, **options):
    checkpoint = load_checkpoint(source, FileOptions(hub=HubOptions(**options)))
    return [path.name for file in (checkpoint.text, checkpoint.vision) if file for path in file.paths]


@pytest.mark.parametrize(
    "source",
    [
        "org/repo",
        "org/repo:q4_k_m",
        f"org/repo/{MODEL}",
        f"https://huggingface.co/org/repo/blob/main/{MODEL}",
        f"https://huggingface.co/org/repo/resolve/main/{MODEL}?download=true",
        f"https://www.huggingface.co/org/repo/blob/main/{MODEL}#top",
        f"huggingface.co/org/repo/resolve/{{commit}}/{MODEL}",
        f"http://hf.co/org/repo/blob/main/{MODEL} ",
        f"hf.co/org/repo/{MODEL}",
        f"hf://org/repo@main/{MODEL}",
        f"{{endpoint}}/org/repo/resolve/main/{MODEL}",
        "hf.co/org/repo:Q4_K_M",
        "https://huggingface.co/org/repo/",
        "https://huggingface.co/org/repo/tree/main",
    ],
)
def test_every_form_downloads_one_model_and_its_projector(hub, commit, source):
    assert fetched(source.format(commit=commit, endpoint=hub.url)) == hub.downloads == [MODEL, PROJECTOR]


@pytest.mark.parametrize(
    "source", ["org/repo:Q8_0", "https://hf.co/org/repo:q8_0", "hf.co/org/repo?show_file_info=Tiny.Q8_0.gguf"]
)
def test_another_quantization(hub, commit, source):
    assert fetched(source) == hub.downloads == ["Tiny.Q8_0.gguf", PROJECTOR]


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("huggingface.co/org/repo/blob/v1/sub/a%20b.gguf", None),
        ("huggingface.co/org/repo/resolve/refs/pr/3/sub/a%20b.gguf", None),
        ("huggingface.co/org/repo/resolve/refs%2Fpr%2F3/sub/a%20b.gguf", "refs/pr/3"),
        ("huggingface.co/org/repo/blob/a%2Fb/sub/a%20b.gguf", None),
        ("huggingface.co/org/repo/tree/v1/sub", None),
        ("huggingface.co/org/repo/blob/main/sub/a%20b.gguf", "v1"),
        ("org/repo/sub/a b.gguf", "v1"),
        ("org/repo", "refs/pr/3"),
    ],
)
def test_revisions_and_folders(hub, commit, source, revision):
    fetched(source, revision=revision)
    assert hub.downloads == ["sub/a b.gguf"]


def test_from_pretrained(hub, commit, tiny_logits):
    pipe = MllamaPipeline.from_pretrained("org/repo", gguf_file="Tiny.Q8_0.gguf", device="cpu")
    assert torch.equal(logits(pipe), tiny_logits)
    model = MllamaModel.from_pretrained("org/repo", subfolder="sub", gguf_file="a b.gguf", revision="v1", device="cpu")
    assert torch.equal(model.mm.weight, pipe.model.mm.weight)
    assert hub.downloads == ["Tiny.Q8_0.gguf", PROJECTOR, "sub/a b.gguf"]


@pytest.mark.parametrize("projector", ["org/repo", f"org/repo/{PROJECTOR}"])
def test_a_projector_from_another_repository(load, hub, commit, halves, tiny_logits, projector):
    hub.add("other/text", {"text.gguf": halves[0]}, "v2")
    with pytest.raises(GGUFError, match="images need its projector"):
        logits(load("other/text", revision="v2"))
    assert torch.equal(logits(load("other/text", revision="v2", projector=projector)), tiny_logits)
    assert hub.downloads == ["text.gguf", PROJECTOR]


@pytest.mark.parametrize("repository", ["hf.co/org/repo/tree/refs%2Fpr%2F3/sub", "hf://org/repo@v1/sub"])
def test_from_pretrained_takes_a_url(hub, commit, repository):
    MllamaModel.from_pretrained(repository, gguf_file="a b.gguf", device="cpu")
    assert hub.downloads == ["sub/a b.gguf"]
    with pytest.raises(ValueError, match="already names a file"):
        MllamaModel.from_pretrained("org/repo:Q8_0", gguf_file=MODEL)


def test_a_projector_that_is_not_plainly_the_models(load, hub, halves):
    hub.add("org/two", {"A.gguf": halves[0], "B-mmproj.gguf": halves[1], "C-mmproj.gguf": halves[1]})
    with pytest.warns(UserWarning, match="Using B-mmproj.gguf"):
        assert fetched("org/two") == hub.downloads == ["A.gguf", "B-mmproj.gguf"]
    hub.add("org/junk", {"A.gguf": halves[0], "B-mmproj.gguf": b"junk", "C-mmproj.gguf": halves[1]})
    assert fetched("org/junk") == ["A.gguf"]
    assert "C-mmproj.gguf" not in hub.downloads


def test_shards(load, hub, tmp_path, tiny_logits):
    rewrite(tiny.F16, tmp_path / "m.gguf", split_max_tensors=50)
    shards = {f"Q8_0/{path.name}": path for path in sorted(tmp_path.glob("m-0*"))}
    hub.add("org/split", shards | {"m.Q4_K_M.gguf": b""})
    assert torch.equal(logits(load("org/split:Q8_0")), tiny_logits)
    assert hub.downloads == list(shards)
    hub.add("org/part", dict(list(shards.items())[:2]))
    with pytest.raises(GGUFError, match=r"00003-of-00003\.gguf is missing"):
        load("org/part")


def test_the_cache(hub, commit, tmp_path):
    for _ in range(2):
        fetched("org/repo")
    assert len(hub.downloads) == 2
    fetched("org/repo", force_download=True)
    assert len(hub.downloads) == 4
    fetched("org/repo", cache_dir=tmp_path / "mine")
    assert len(list(tmp_path.glob("mine/*/snapshots/*/*.gguf"))) == 2
    assert fetched("org/repo", cache_dir=str(tmp_path / "mine"), local_files_only=True) == [MODEL, PROJECTOR]


@pytest.mark.parametrize("by_environment", [False, True])
def test_offline(hub, commit, monkeypatch, by_environment):
    fetched("org/repo:Q8_0")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", by_environment)
    options = {"local_files_only": not by_environment}
    for source in "org/repo", "org/repo:Q8_0", "hf.co/org/repo/blob/main/Tiny.Q8_0.gguf":
        assert fetched(source, **options) == ["Tiny.Q8_0.gguf", PROJECTOR]
    for source in "org/other", f"org/repo/{MODEL}", "org/repo:Q4_K_M":
        with pytest.raises(FileNotFoundError, match="cache"):
            fetched(source, **options)
    assert not hub.requests


@pytest.mark.parametrize("failure", ["an error", "no connection"])
def test_when_the_hub_is_down_the_cache_serves_with_a_warning(hub, commit, failure):
    fetched("org/repo")
    hub.failure = 503
    if failure == "no connection":
        hub.shutdown()
        hub.server_close()
    for source in "org/repo", f"org/repo/{MODEL}":
        with pytest.warns(UserWarning, match="Using the files in the cache"):
            warn_once.cache_clear()
            assert fetched(source) == [MODEL, PROJECTOR]
    with pytest.raises(ConnectionError, match="org/other"):
        fetched("org/other")


@pytest.mark.parametrize(("kind", "error"), [("gated", PermissionError), ("private", FileNotFoundError)])
@pytest.mark.parametrize("source", ["org/repo", f"org/repo/{MODEL}"])
def test_tokens(hub, commit, monkeypatch, kind, error, source):
    getattr(hub, kind).add("org/repo")
    with pytest.raises(error, match=f"org/repo.*{kind}.*HF_TOKEN"):
        fetched(source)
    with pytest.raises(PermissionError, match="refused the token") as caught:
        fetched(source, token="hf_wrong")
    assert "hf_wrong" not in str(caught.value)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with pytest.raises(error):
        fetched(source, token=False)
    assert fetched(source) == [MODEL, PROJECTOR]
    monkeypatch.delenv("HF_TOKEN")
    assert fetched(source, token=hub.token, force_download=True) == [MODEL, PROJECTOR]


@pytest.mark.parametrize(
    ("source", "revision", "error", "message"),
    [
        ("org/absent", None, FileNotFoundError, "org/absent was not found"),
        ("org/repo/absent.gguf", None, FileNotFoundError, "has no file absent.gguf"),
        ("org/repo", "v9", FileNotFoundError, "no revision v9"),
        ("org/repo:Q2_K", None, FileNotFoundError, f"It has: {MODEL}, Tiny.Q8_0.gguf"),
        ("hf.co/org/repo/blob/main/README.md", None, ValueError, "not a .gguf file"),
        ("hf.co/org/repo/blob/v1/x.gguf", "v2", ValueError, "revision v1"),
        ("hf.co/datasets/org/repo", None, ValueError, "dataset"),
        ("https://example.invalid/org/repo/x.gguf", None, ValueError, "not the URL of a repository"),
        ("org/repo/../../x.gguf", None, ValueError, "inside a repository"),
        ("hf.co/org/repo/blob/main/%2E%2E/x.gguf", None, ValueError, "inside a repository"),
    ],
)
def test_mistakes_download_nothing(hub, commit, source, revision, error, message):
    with pytest.raises(error, match=message):
        fetched(source, revision=revision)
    assert not hub.downloads


def test_a_listed_name_cannot_lead_out_of_the_cache(hub, halves):
    hub.add("org/odd", {"m.gguf": halves[0], "../../m-mmproj.gguf": halves[1], "/m.Q4_K_M.gguf": halves[0]})
    assert fetched("org/odd") == hub.downloads == ["m.gguf"]


def test_the_command_shows_progress_on_stderr(hub, commit):
    command = [sys.executable, "-m", "mllama_gguf", "inspect", "org/repo"]
    run = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | {"TQDM_POSITION": "-1"})
    assert run.stdout.startswith("Model")
    assert f"{MODEL}: 100%" in run.stderr


@pytest.mark.parametrize("source", ["org/repo", f"org/repo/{MODEL}"])
@pytest.mark.parametrize(("method", "status"), [("HEAD", 503), ("GET", 500), ("HEAD", 403)])
def test_a_projector_that_cannot_be_fetched_is_an_error(load, hub, commit, source, method, status):
    hub.intercept = lambda asked, path: (status,) if asked == method and path.endswith(PROJECTOR) else None
    with pytest.raises(OSError, match=f"projector.*({status}|refused).*projector=False"):
        fetched(source)
    assert load(source, projector=False).model.v is None
    hub.intercept = lambda *_: None
    assert fetched(source) == [MODEL, PROJECTOR]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("source", ["org/repo", f"org/repo/{MODEL}"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_listing_is_asked_again(hub, commit, source, status):
    answers = iter([(status,)])
    hub.intercept = lambda _, path: next(answers, None) if path.startswith("/api/") else None
    assert fetched(source) == [MODEL, PROJECTOR]


@pytest.mark.filterwarnings("ignore:.*Using the files in the cache")
def test_a_listing_that_keeps_failing_gives_no_model_without_its_projector(hub, commit):
    hub.intercept = lambda _, path: (503,) if path.startswith("/api/") else None
    with pytest.raises(ConnectionError, match=r"projector.*503"):
        fetched(f"org/repo/{MODEL}")


@pytest.mark.parametrize("source", ["org/repo", f"org/repo/{MODEL}"])
def test_a_push_between_two_downloads(hub, commit, halves, source):
    def push(method, path):
        if method == "GET" and path.endswith(MODEL):
            hub.add("org/repo", {MODEL: halves[0], PROJECTOR: b"Another model's"})

    hub.intercept = push
    assert fetched(source) == fetched(source, local_files_only=True) == [MODEL, PROJECTOR]


def test_a_push_between_a_saved_pipelines_index_and_its_weights(load, hub, tmp_path):
    load(max_length=77).save_pretrained(folder := tmp_path / "saved")
    hub.add("org/saved", {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")})

    def push(method, path):
        if method == "GET" and path.endswith("model_index.json"):
            hub.add("org/saved", {"README.md": b""})

    hub.intercept = push
    for offline in False, True:
        assert (
            MllamaPipeline.from_pretrained("org/saved", device="cpu", local_files_only=offline).config.max_length == 77
        )


@pytest.mark.parametrize("page", [b"<html>Log in to the network</html>", b"\xff\xfe", b"[]", b"{}"])
def test_a_proxys_page_is_as_no_connection(hub, commit, page):
    fetched("org/repo")
    hub.intercept = lambda *_: (200, page)
    with pytest.warns(UserWarning, match="proxy's page.*Using the files in the cache"):
        assert fetched("org/repo") == [MODEL, PROJECTOR]
    with pytest.raises(ConnectionError, match="proxy's page"):
        fetched("org/other")


@pytest.mark.parametrize("source", ["org/repo", f"org/repo/{MODEL}"])
@pytest.mark.parametrize("reason", ["Access to this resource is disabled.", "Your token lacks the permission to read."])
def test_a_refusal_gives_the_hubs_own_reason(hub, commit, source, reason):
    hub.intercept = lambda *_: (403, b"", {"X-Error-Message": reason})
    with pytest.raises(PermissionError, match=reason):
        fetched(source)
