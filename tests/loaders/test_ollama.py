import copy
import json
import sys

import pytest
import torch

from mllama_gguf import GGUFError, MllamaPipeline
from mllama_gguf.apps.cli import main
from mllama_gguf.loaders.sources import ollama
from support import llama, logits, tiny
from support.files import rewrite
from support.store import add_model
from support.system import links_to, remove, set_home


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def seeded(pipe, prompt="Hello", **options):
    return pipe(prompt, generator=torch.Generator().manual_seed(0), **options).sequences[0]


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("llama3.2-vision/latest", "llama3.2-vision"),
        ("llama3.2-vision/11b-instruct-q4_K_M", "Llama3.2-Vision:11b-instruct-q4_k_m"),
        ("vision/latest", "registry.ollama.ai/library/vision:latest"),
        ("someone/vision/v2", "someone/vision:v2"),
        ("hf.co/org/Repo-GGUF/Q8_0", "hf.co/org/Repo-GGUF:Q8_0"),
    ],
)
def test_names(load, store, tiny_logits, stored, name):
    add_model(store, stored, model=tiny.F16, template="{{ .Prompt }}", license="Terms")
    add_model(store, "other/latest", model=tiny.Q4_K_M)
    assert torch.equal(logits(load(f"ollama:{name}")), tiny_logits)


def test_two_files_by_name_and_by_blob(load, store, halves, tiny_logits):
    manifest = add_model(store, "old/latest", model=halves[0], projector=halves[1])
    blob = store / "blobs" / json.loads(manifest.read_text())["layers"][0]["digest"].replace(":", "-")
    links = links_to(blob, store.parent / "link.gguf")
    for pipe in load("ollama:old"), load(blob), *map(load, links), load(halves[0], projector="ollama:old"):
        assert torch.equal(logits(pipe), tiny_logits)
    remove(next(path for path in blob.parent.iterdir() if path != blob))  # It is mapped.
    pipe = load("ollama:old")
    with pytest.raises(GGUFError, match="store lacks the file"):
        logits(pipe)


@pytest.mark.parametrize(
    ("source", "meant"),
    [("vision:11b", "vision:11b"), ("x/vision", "x/vision"), ("https://ollama.com/library/vision:11b", "vision:11b")],
)
def test_a_name_without_the_prefix_gets_a_hint(load, store, hub, source, meant):
    for name in "vision/11b", "x/vision/latest":
        add_model(store, name, model=tiny.F16)
    with pytest.raises((FileNotFoundError, ValueError), match=f"write ollama:{meant}"):
        load(source)


def test_an_unfit_setting_is_dropped_with_a_warning(load, store):
    add_model(store, "m/latest", model=tiny.F16, params={"repeat_penalty": 0, "top_k": 5})
    with pytest.warns(UserWarning, match="not applied: repetition_penalty"):
        assert load("ollama:m").config.defaults == {"top_k": 5}


def test_the_usual_places(load, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    set_home(monkeypatch, tmp_path)
    monkeypatch.setattr(ollama, "_SYSTEM_STORE", tmp_path / "system")
    add_model(tmp_path / ".ollama" / "models", "mine/latest", model=tiny.F16)
    add_model(tmp_path / "system", "shared/latest", model=tiny.Q4_K_M)
    assert load("ollama:mine").model.text_config.width == 64
    if sys.platform == "linux":
        assert load("ollama:shared").model.text_config.width == 256


def test_the_store_is_only_read(load, store):
    add_model(store, "m/latest", model=tiny.F16, params={"top_k": 5})

    def state():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in store.rglob("*")}

    before = state()
    load("ollama:m").model.output.weight.zero_()
    assert state() == before


def test_stored_defaults_apply_until_overridden(load, store, capsys):
    ours = {"temperature": 2, "top_p": 0.97, "top_k": 30, "min_p": 0.01, "repetition_penalty": 1.5, "max_new_tokens": 9}
    params = {**ours, "repeat_penalty": 1.5, "num_predict": 9, "num_ctx": 2048}
    add_model(store, "m/latest", model=tiny.F16, params=params, system="Be brief.")
    pipe, plain = load("ollama:m"), load()
    want = seeded(plain, system="Be brief.", **ours)
    assert len(want) == 9
    assert seeded(pipe) == seeded(copy.deepcopy(pipe)) == seeded(MllamaPipeline.from_pipe(pipe)) == want
    assert seeded(pipe, temperature=0, system="") == seeded(plain, **ours | {"temperature": 0})
    assert seeded(pipe, raw=True) == seeded(plain, raw=True, **ours)
    messages = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Hello"}]
    assert seeded(pipe, None, messages=messages) == seeded(plain, system="Mine.", **ours)

    assert main(["generate", "ollama:m", "--prompt", "Hello", "--seed", "0"]) == 0
    assert ", 9 new" in capsys.readouterr().err


@pytest.mark.filterwarnings("error::UserWarning")
def test_stored_penalties_apply_within_their_window(load, store):
    penalties, plain = {"presence_penalty": -3, "frequency_penalty": 0.25}, load()
    add_model(store, "m/all", model=tiny.F16, params=penalties | {"repeat_last_n": -1, "typical_p": 1})
    add_model(store, "m/none", model=tiny.F16, params=penalties | {"repeat_last_n": 0})
    unpenalized = seeded(plain, max_new_tokens=12)
    assert seeded(load("ollama:m:all"), max_new_tokens=12) == seeded(plain, max_new_tokens=12, **penalties)
    assert seeded(plain, max_new_tokens=12, **penalties) != unpenalized
    assert seeded(load("ollama:m:none"), max_new_tokens=12) == unpenalized


def test_the_files_own_keys_come_after_the_stores(load, store, tmp_path):
    keys = {"temp": 0.7, "top_k": 1, "top_p": 0.8, "min_p": 0.05, "penalty_repeat": 1.1, "penalty_last_n": 64}
    file = rewrite(tiny.F16, tmp_path / "m", {f"general.sampling.{key}": value for key, value in keys.items()})
    rest = {"top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1, "penalty_window": 64}
    pipe = load(file)
    assert pipe.config.defaults == rest | {"temperature": 0.7, "top_k": 1}
    assert seeded(pipe, max_new_tokens=6) == seeded(pipe, max_new_tokens=6, temperature=0)
    pipe.model.save_pretrained(tmp_path / "saved")
    assert MllamaPipeline.from_pretrained(tmp_path / "saved", device="cpu").config.defaults == pipe.config.defaults
    add_model(store, "m/latest", model=file, params={"temperature": 0.2, "top_k": 0})
    assert load("ollama:m").config.defaults == rest | {"temperature": 0.2, "top_k": 0}


def test_a_files_unfit_settings_are_named_at_every_load(load, tmp_path):
    keys = {"general.sampling.mirostat": 2, "general.sampling.temp": "hot", "mllama-gguf.defaults.system": 3}
    file = rewrite(tiny.F16, tmp_path / "m", keys)
    with pytest.warns(UserWarning, match="not applied") as seen:
        assert [load(file).config.defaults for _ in range(2)] == [{}, {}]
    assert len(seen) == 6


def test_settings_without_a_counterpart_are_named(load, store):
    params = {"num_predict": -1, "top_k": 0, "mirostat": 2, "presence_penalty": 0, "stop": ["<|eot_id|>"]}
    add_model(store, "m/latest", model=tiny.F16, params=params, messages=[{"role": "user", "content": "Hi"}])
    with pytest.warns(UserWarning, match=r"m:latest has settings that are not applied: mirostat, MESSAGE\."):
        assert load("ollama:m").config.defaults == {"stop": ["<|eot_id|>"], "top_k": 0}


def test_an_unknown_name_lists_the_mllama_models(load, store, tmp_path):
    with pytest.raises(FileNotFoundError, match="No MLlama model is there"):
        load("ollama:vision")
    llama.make(tmp_path / "llama")
    add_model(store, "vision/11b", model=tiny.F16)
    add_model(store, "someone/tuned/latest", model=tiny.Q4_K_M)
    add_model(store, "text/latest", model=tmp_path / "llama")
    add_model(store, "cut/latest", model="GG")
    add_model(store, "broken/latest").write_text("{")
    for name in "vision", "", "../../library/vision:11b", "*:11b":
        with pytest.raises(FileNotFoundError, match=r"there: ollama:vision:11b, ollama:someone/tuned:latest\. "):
            load(f"ollama:{name}")


@pytest.mark.parametrize("digest", ["sha256:../../outside", "../../outside", "sha256:" + "0" * 64 + "/../..", None])
def test_a_digest_cannot_lead_out_of_the_store(load, store, digest):
    (store.parent / "outside").write_bytes(tiny.F16.read_bytes())
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": digest}
    add_model(store, "m/latest").write_text(json.dumps({"layers": [layer]}))
    with pytest.raises(GGUFError, match="not a SHA-256 digest"):
        load("ollama:m")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"params": "[1"}, "not a JSON object"),
        ({"params": "[" * 100000}, "not a JSON object"),
        ({"system": "x" * (ollama.MAX_TEXT_BYTES + 1)}, "larger than the limit"),
        ({"adapter": tiny.F16}, "not a LoRA adapter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unfit_layers(load, store, layers, message):
    add_model(store, "m/latest", model=tiny.F16, **layers)
    with pytest.raises(GGUFError, match=message):
        load("ollama:m")


def test_what_is_not_there(load, store):
    add_model(store, "m/latest", model=tiny.F16)
    next((store / "blobs").iterdir()).unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks the file .*sha256-"):
        load("ollama:m")
    add_model(store, "cloud/latest")
    with pytest.raises(GGUFError, match="no model file"):
        load("ollama:cloud")
