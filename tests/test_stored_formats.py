"""What earlier releases wrote opens today, and gives the results that they recorded. See data/stored/README.md."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from mllama_gguf import MllamaModel, MllamaPipeline, load_text_encoder, load_transformer
from mllama_gguf.apps.cli import main
from mllama_gguf.export import manifest
from mllama_gguf.export.targets import target_named
from mllama_gguf.export.verify import LIMITS
from mllama_gguf.quant import int8
from support import noise, relative_error
from support.scenes import QUESTION, scene

STORED = Path(__file__).parent / "data" / "stored"
FIRST, SECOND = RELEASES = "0b76793", "29ad8aa"
FAMILIES = "llama", "mistral", "t5", "umt5", "qwen3", "qwen2vl", "gemma2", "gemma3"
ENCODERS = [(FIRST, "llama"), *((SECOND, family) for family in FAMILIES)]
EXACT = {"device": "cpu", "kernels": "torch"}
ROUNDING = 2e-5  # Of float32 sums in another order, as on another CPU.
IMAGE, PROMPTS = noise((28, 14)), ["a cat on the mat", "7"]

each_release = pytest.mark.parametrize("release", RELEASES)
each_encoder = pytest.mark.parametrize(("release", "family"), ENCODERS)


def recorded(release, name):
    return load_file(STORED / release / "results.safetensors")[name]


def flux_inputs():
    results, prefix = load_file(STORED / SECOND / "results.safetensors"), "flux.inputs."
    return {name.removeprefix(prefix): value for name, value in results.items() if name.startswith(prefix)}


def converted(release):
    return MllamaPipeline.from_single_file(STORED / release / "converted.gguf", **EXACT)


@torch.no_grad()
def logits(pipe):
    return pipe.model(**pipe.processor(text="<|image|>Hello", images=IMAGE)).logits


@each_release
def test_a_converted_file(release):
    pipe = converted(release)
    assert relative_error(logits(pipe), recorded(release, "logits")) < ROUNDING
    assert pipe("Hello", IMAGE, temperature=0, max_new_tokens=4).sequences == recorded(release, "answer").tolist()


@each_release
def test_a_saved_pipeline(release):
    pipe = MllamaPipeline.from_pretrained(STORED / release / "saved", **EXACT)
    assert (pipe.config.max_length, pipe.config.defaults) == (300, {"temperature": 0})
    assert relative_error(logits(pipe), recorded(release, "logits")) < ROUNDING
    assert pipe("Hello", IMAGE, max_new_tokens=4).sequences == recorded(release, "answer").tolist()


@each_release
def test_a_saved_model(release):
    model = MllamaModel.from_pretrained(STORED / release / "pipelines" / "mllama", subfolder="model", **EXACT)
    assert relative_error(model(input_ids=torch.arange(5)[None]).logits, recorded(release, "mllama.model")) < ROUNDING


@each_encoder
def test_a_saved_encoder(release, family):
    (folder,) = (STORED / release / "pipelines" / family).glob("text_encoder*")
    encoder, tokenizer = load_text_encoder(folder, **EXACT)
    given = tokenizer(PROMPTS, padding=True, padding_side="right", return_tensors="pt")  # As Lumina2 sets Gemma's.
    for name in "input_ids", "attention_mask":
        assert torch.equal(given[name], recorded(release, f"{family}.{name}"))
    states = encoder(**given, output_hidden_states=True).hidden_states[-1]
    assert relative_error(states, recorded(release, f"{family}.states")) < ROUNDING


def test_a_saved_transformer():
    model = load_transformer(STORED / SECOND / "pipelines" / "t5" / "transformer", **EXACT)
    assert relative_error(model(**flux_inputs()).sample, recorded(SECOND, "flux.sample")) < ROUNDING


@pytest.mark.parametrize("writer", ["save_lora_weights", "peft"])
@pytest.mark.parametrize("reader", ["load_lora_weights", "peft"])
def test_an_adapter(writer, reader):
    pipe, folder, want = converted(SECOND), STORED / SECOND / "adapters" / writer, recorded(SECOND, "adapted_logits")
    assert relative_error(logits(pipe), want) > 0.1
    if reader == "peft":
        peft.PeftModel.from_pretrained(pipe.model, folder)
    else:
        pipe.load_lora_weights(folder)
    assert relative_error(logits(pipe), want) < ROUNDING


# After a bare `import mllama_gguf`, loads each pipeline with diffusers, runs its components, and saves it again.
IN_A_NEW_PROCESS = """
import json, sys, traceback
from pathlib import Path

import diffusers, torch

stored, out = map(Path, sys.argv[1:])
given = torch.load(out / "given.pt")


class Describer(diffusers.DiffusionPipeline):
    def __init__(self, model):
        self.register_modules(model=model)


@torch.no_grad()
def run(folder, saved):
    index = json.loads((folder / "model_index.json").read_bytes())
    absent = {name: None for name, entry in index.items() if entry == [None, None]}
    kind = Describer if index["_class_name"] == "Describer" else diffusers.DiffusionPipeline
    pipe = kind.from_pretrained(folder, **absent)
    pipe.save_pretrained(saved)
    parts = {name.rstrip("_234"): part for name, part in pipe.components.items() if part is not None}
    if kind is Describer:
        return {"model": parts["model"](input_ids=torch.arange(5)[None]).logits}
    results = dict(parts["tokenizer"](given["prompts"], padding=True, return_tensors="pt"))
    results["states"] = parts["text_encoder"](**results, output_hidden_states=True).hidden_states[-1]
    if "transformer" in parts:
        results["sample"] = parts["transformer"](**given["flux"]).sample
    return results


assert "mllama_gguf" not in sys.modules
import mllama_gguf  # diffusers takes a component only from a module that is already imported.

found = {}
for folder in sorted(stored.glob("*/pipelines/*/")):
    release, _, name = folder.parts[-3:]
    try:
        found[release, name] = run(folder, out / release / name)
    except Exception:
        found[release, name] = traceback.format_exc()
torch.save(found, out / "found.pt")
"""


def indexed_modules(folder):
    """By component, the module that `model_index.json` records, where that is one of ours."""
    index = json.loads((folder / "model_index.json").read_bytes())
    modules = {name: entry[0] for name, entry in index.items() if isinstance(entry, list) and entry[0]}
    return {name: module for name, module in modules.items() if module.startswith("mllama_gguf")}


def test_diffusers_loads_the_pipelines_and_saves_them_under_the_packages_name(tmp_path, subtests):
    torch.save({"prompts": PROMPTS, "flux": flux_inputs()}, tmp_path / "given.pt")
    run = subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, STORED, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = torch.load(tmp_path / "found.pt")
    for release, name in *ENCODERS, (FIRST, "mllama"), (SECOND, "mllama"):
        with subtests.test(f"{release} {name}"):
            assert isinstance(results := found[release, name], dict), results
            if name != "mllama":
                for key in "input_ids", "attention_mask":
                    assert torch.equal(results[key], recorded(release, f"{name}.{key}"))
            # diffusers passes on no `kernels=`, so these are from the kernels that round activations.
            output = "model" if name == "mllama" else "states"
            assert relative_error(results[output], recorded(release, f"{name}.{output}")) < LIMITS["auto"]
            if name == "t5":
                assert relative_error(results["sample"], recorded(release, "flux.sample")) < LIMITS["auto"]
            before = indexed_modules(STORED / release / "pipelines" / name)
            assert before and "mllama_gguf" not in before.values()
            assert indexed_modules(tmp_path / release / name) == dict.fromkeys(before, "mllama_gguf")


@pytest.mark.skipif(not int8.is_available(), reason="needs AVX2 or NEON dot products")
@each_release
def test_an_export(release, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.export, "load", functools.cache(torch.export.load))  # It is slow, and is needed twice.
    shutil.unpack_archive(STORED / release / "export.zip", folder := tmp_path / "export")
    IMAGE.save(tmp_path / "image.png")
    flags = "--prompt", "Hi", "--image", tmp_path / "image.png", "--verify-only", "--max-new-tokens", 3
    assert main(["export", *map(str, [STORED / release / "converted.gguf", folder, *flags])]) == 0
    assert "Verified: 3 of 3 tokens agree" in capsys.readouterr().out

    written = manifest.read(folder)
    call = target_named(written["target"]).load(folder, written)
    for program in "encode", "prefill", "decode":
        (sample,) = written["programs"][program]["samples"]
        inputs, expected = (
            {name: torch.from_numpy(np.load(folder / file["npy"])) for name, file in sample[part].items()}
            for part in ("inputs", "expected")
        )
        outputs = call(program, inputs, {})
        assert outputs.keys() == expected.keys()
        assert max(relative_error(outputs[name], want) for name, want in expected.items()) < LIMITS["auto"]


@each_release
def test_every_operator_takes_the_calls_that_it_took(release):
    """A larger model's export may call some that the stored one does not."""
    schemas = (STORED / release / "operators.txt").read_text(encoding="utf-8").splitlines()
    assert schemas
    for old in map(torch._C.parse_schema, schemas):
        today = getattr(torch.ops.mllama_gguf, old.name.partition("::")[2]).default._schema
        assert today.is_backward_compatible_with(old), f"{today} was {old}"


@pytest.fixture
def caption(tmp_path, monkeypatch, capsys):
    """Runs the command in a copy of a release's captions, checks its exit status, and returns all that it printed."""

    def run(release, *flags, status=0):
        if not (copy := tmp_path / release).exists():
            monkeypatch.chdir(shutil.copytree(STORED / release / "captions", copy))
        got = main(["caption", "demo", "images", "--prompt", QUESTION, *flags])
        printed = "".join(capsys.readouterr())
        assert got == status, printed
        return printed

    return run


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def changed(release):
    """The files of the copy that are not as they were stored, apart from the hidden ones."""
    stored, now = contents(STORED / release / "captions"), contents(Path())
    names = {name for name in stored | now if not Path(name).name.startswith(".")}
    return {name: now.get(name) for name in names if now.get(name) != stored.get(name)}


@pytest.mark.parametrize(("release", "done"), [(FIRST, 2), (SECOND, 4)])
def test_json_lines_are_resumed(caption, release, done):
    flags, old = ("--jsonl", "captions.jsonl"), (STORED / release / "captions" / "captions.jsonl").read_bytes()
    assert f"0 captioned, {done} had a caption" in caption(release, *flags)
    assert not changed(release)
    assert f"{done} captioned, 0 had a caption" in caption(release, *flags, "--overwrite")
    assert sorted(Path("captions.jsonl").read_bytes().splitlines()) == sorted(old.splitlines())

    Path("captions.jsonl").write_bytes(old)
    shutil.copy("images/a.png", "images/new.png")
    assert f"1 captioned, {done} had a caption" in caption(release, *flags)
    new = old.splitlines(keepends=True)[0].replace(b"a.png", b"new.png")
    assert Path("captions.jsonl").read_bytes() == old + new


@pytest.mark.parametrize("flags", [("--jsonl", "captions.jsonl"), ("--out", "texts")], ids=["jsonl", "out"])
def test_a_ledger_tells_a_moved_image_from_another(caption, flags):
    assert "0 captioned, 4 had a caption, 0 skipped" in caption(SECOND, *flags)
    Path("images/a.png").write_bytes(scene("green square"))
    printed = caption(SECOND, *flags, status=1)
    assert "holds the caption of another image" in printed
    assert "0 captioned, 3 had a caption, 1 skipped" in printed
    assert changed(SECOND).keys() == {"images/a.png"}


def test_an_append_record_keeps_an_addition_from_being_made_again(caption):
    flags = "--append", "--prefix", "ohwx,"
    assert "0 captioned, 4 had a caption" in caption(SECOND, *flags)
    tags, _ = Path("images/a.txt").read_bytes().splitlines(keepends=True)
    Path("images/a.txt").write_bytes(tags)
    assert "1 captioned, 3 had a caption" in caption(SECOND, *flags)
    assert not changed(SECOND)
