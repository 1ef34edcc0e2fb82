"""What a source says beside its weights: its vision features, and its settings for generating."""

import json
import warnings

import gguf
import pytest
import transformers

from mllama_gguf import MllamaPipeline, convert_checkpoint
from support import adapters, files, logits, relative_error, tiny
from support.store import add_model

TAPS = "mllama.vision.intermediate_layers_indices"


def saved_by(hf, version, taps):
    config = json.loads((hf / "config.json").read_bytes()) | {"transformers_version": version}
    config["vision_config"]["intermediate_layers_indices"] = taps
    (hf / "config.json").write_text(json.dumps(config))
    return hf


def keys_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("taps", [[0, 1], [1, 2]])
def test_the_file_computes_what_transformers_did(hf, out, load, taps):
    saved_by(hf, transformers.__version__, taps)
    theirs = tiny.seeded_model(tiny.F16)
    theirs.model.vision_model.intermediate_layers_indices = taps  # As the checkpoint lists them, uncorrected.
    with pytest.warns(UserWarning, match=f"saved by transformers {transformers.__version__[:4]}.*--vision-features"):
        pipe = load(convert_checkpoint(hf, out, type="F16"), kernels="torch")
    assert relative_error(logits(pipe), tiny.oracle_logits(theirs, adapters.TEXT, [adapters.IMAGE])) < 2e-5
    want = tiny.oracle_greedy(theirs, adapters.TEXT, [adapters.IMAGE], 3)
    assert list(pipe(adapters.TEXT, adapters.IMAGE, raw=True, temperature=0, max_new_tokens=3).sequences[0]) == want


@pytest.mark.parametrize(
    ("version", "features", "taps", "told"),
    [
        ("4.45.0.dev0", None, [0, 1], 0),
        ("4.54.1", None, [0, 1], 0),
        ("4.55.4", None, [0, 1], 1),
        ("4.56.0", None, [1, 2], 1),
        ("5.0.0rc1", "meta", [0, 1], 0),
        ("4.9.0", "transformers", [1, 2], 0),
    ],
)
def test_the_version_decides_unless_the_caller_does(hf, out, recwarn, version, features, taps, told):
    convert_checkpoint(saved_by(hf, version, [0, 1]), out, type="F16", vision_features=features)
    assert keys_of(out)[TAPS] == taps
    assert sum("vision features" in str(each.message) for each in recwarn) == told


def test_a_gguf_source_is_shifted_once_and_can_be_shifted_back(tmp_path, load):
    source = files.rewrite(tiny.F16, tmp_path / "ollama.gguf", {TAPS: [0, 1]})
    first = convert_checkpoint(source, tmp_path / "first", vision_features="transformers")
    load(first).save_pretrained(saved := tmp_path / "saved")
    for features, taps in (None, [1, 2]), ("transformers", [1, 2]), ("meta", [0, 1]):
        assert keys_of(convert_checkpoint(saved, tmp_path / str(features), vision_features=features))[TAPS] == taps


def test_vision_features_that_cannot_apply(hf, out, halves):
    with pytest.raises(ValueError, match="'meta' or 'transformers', got 'hf'"):
        convert_checkpoint(hf, out, type="F16", vision_features="hf")
    with pytest.raises(ValueError, match="no vision tower"):
        convert_checkpoint(halves[0], out, vision_features="meta")
    with pytest.raises(ValueError, match="transformers_version is 'new'"):
        convert_checkpoint(saved_by(hf, "new", [0, 1]), out, type="F16")
    with pytest.raises(ValueError, match="needs them to rise"):
        convert_checkpoint(saved_by(hf, "4.45.0", [2, 1]), out, type="F16")


def test_generation_config_becomes_the_models_defaults(hf, out, load):
    settings = {"temperature": 2, "top_k": 1, "top_p": 0.95, "repetition_penalty": 1.1, "max_new_tokens": 5}
    transformers.GenerationConfig(do_sample=True, stop_strings="END", **settings).save_pretrained(hf)
    with warnings.catch_warnings(action="error", category=UserWarning):
        pipe = load(convert_checkpoint(hf, out, type="F16"))
    assert pipe.config.defaults == settings | {"stop": ["END"]}
    assert pipe("Hi").sequences == load()("Hi", temperature=0, repetition_penalty=1.1, max_new_tokens=5).sequences
    keys, names = keys_of(out), gguf.Keys.General
    assert (keys[names.SAMPLING_TOP_K], keys[names.SAMPLING_TEMP]) == (1, 2.0)


def test_greedy_search_is_kept_and_what_cannot_be_is_named(hf, out, load):
    settings = {"do_sample": False, "temperature": 0.7, "num_beams": 4, "typical_p": 1.0, "top_p": 7, "top_k": None}
    (hf / "generation_config.json").write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match=r"not applied: num_beams\."), pytest.warns(UserWarning, match="top_p must"):
        assert load(convert_checkpoint(hf, out, type="F16")).config.defaults == {"temperature": 0}


def test_the_defaults_of_ollama_and_of_a_saved_pipeline_are_converted(tmp_path, monkeypatch, load, pipe):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    params = {"presence_penalty": 0.5, "repeat_last_n": 8, "stop": ["a", "b"]}
    add_model(tmp_path, "m/latest", model=tiny.F16, params=params, system="Be brief.")
    want = {"presence_penalty": 0.5, "penalty_window": 8, "stop": ["a", "b"], "system": "Be brief."}
    MllamaPipeline.from_pipe(pipe, defaults=want).save_pretrained(tmp_path / "saved")
    for index, source in enumerate(["ollama:m", tmp_path / "saved"]):
        assert load(convert_checkpoint(source, tmp_path / f"{index}.gguf")).config.defaults == want
