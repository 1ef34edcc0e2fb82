"""`save_pretrained`, and then `from_pretrained`."""

import copy
import errno
import gc
import importlib
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import peft
import pytest
import torch
from accelerate import cpu_offload

from mllama_gguf import GGUFError, MllamaModel, MllamaPipeline, load_text_encoder
from mllama_gguf.apps.cli import main
from support import llama, logits, noise_for, tiny
from support.encoders import write_encoder
from support.files import arrays, rewrite
from support.system import WINDOWS, remove

FOR_DIFFUSERS = "pipeline.py", "model/config.json", "model/mllama_gguf.py", "processor/mllama_gguf.py"
WEIGHTS = "model/diffusion_pytorch_model.gguf"
FORMAT_1 = Path(__file__).parent / "data" / "saved-1"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def again(folder, **options):
    return MllamaPipeline.from_pretrained(folder, device="cpu", **options)


def assert_equal(got, want):
    torch.testing.assert_close(got.model.state_dict(), want.model.state_dict(), rtol=0, atol=0)
    assert (got.model.config, repr(got.model)) == (want.model.config, repr(want.model))
    assert got("Hello", temperature=0, max_new_tokens=6).texts == want("Hello", temperature=0, max_new_tokens=6).texts


@pytest.mark.parametrize("kind", ["one file", "two files", "ollama-0.7.0"])
def test_every_layout_comes_back_equal(load, halves, tmp_path, kind):
    pipe = {
        "one file": lambda: load(tiny.Q4_K_M),
        "two files": lambda: load(halves[0], projector=halves[1]),
        "ollama-0.7.0": lambda: load(layout="ollama-0.7.0"),
    }[kind]()
    pipe.save_pretrained(tmp_path)
    assert contents(tmp_path).keys() == {"model_index.json", WEIGHTS, *FOR_DIFFUSERS}
    for other in again(tmp_path), load(tmp_path / WEIGHTS):
        assert_equal(other, pipe)
        assert torch.equal(logits(other), logits(pipe))


def test_in_a_new_process_without_the_first_file(load, tmp_path):
    (source := tmp_path / "source.gguf").write_bytes(tiny.Q4_K_M.read_bytes())
    pipe = load(source)
    remove(source)
    pipe.model.output_norm.weight.neg_()  # The weights are saved as they stand.
    pipe.model = torch.compile(pipe.model, backend="eager")
    pipe.save_pretrained(str(tmp_path / "a" / "b"))
    noise_for(2, 1).save(tmp_path / "image.png")
    script = (
        "from mllama_gguf import MllamaPipeline; pipe = MllamaPipeline.from_pretrained('a/b', device='cpu')\n"
        "print(pipe.model.output.weight.dtype, pipe('Hi', 'image.png', temperature=0, max_new_tokens=8).sequences)"
    )
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    pipe.model = pipe.model._orig_mod
    assert printed == f"torch.uint8 {pipe('Hi', noise_for(2, 1), temperature=0, max_new_tokens=8).sequences}\n"
    assert (tmp_path / "a" / "b" / WEIGHTS).stat().st_size < 1.01 * tiny.Q4_K_M.stat().st_size


def test_format_1_still_opens():
    """The folder was saved by the first release to write this format, and is never regenerated."""
    pipe = again(FORMAT_1)
    assert (pipe.config.max_length, pipe.config.defaults) == (300, {"temperature": 0})
    assert torch.equal(logits(pipe), logits(MllamaPipeline.from_single_file(tiny.F16, device="cpu")))


def test_settings_are_kept_and_can_be_overridden(pipe, tmp_path):
    MllamaPipeline.from_pipe(pipe, max_length=77, defaults={"stop": ["é"], "system": "Be brief."}).save_pretrained(
        tmp_path
    )
    config = again(tmp_path).config
    assert (config.max_length, config.defaults) == (77, {"stop": ["é"], "system": "Be brief."})
    other = again(tmp_path, max_length=50, **pipe.components)
    assert (other.config.max_length, other.components) == (50, pipe.components)


def test_the_index_names_only_the_package(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    index = MllamaPipeline.load_config(tmp_path)
    for name, component in pipe.components.items():
        module, kind = index[name]
        assert (module, getattr(importlib.import_module(module), kind)) == ("mllama_gguf", type(component))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(load, tmp_path, dtype):
    pipe = load(tiny.Q4_K_M, dtype=dtype)
    pipe.save_pretrained(tmp_path)
    assert_equal(again(tmp_path, torch_dtype=dtype), pipe)


@pytest.mark.parametrize(
    ("dtype", "casts"),
    [
        (torch.bfloat16, []),
        (torch.float16, []),
        (torch.float32, [torch.bfloat16, torch.float16]),
        (torch.bfloat16, [torch.float32]),
    ],
)
def test_casts_leave_the_files_bits_also_over_the_source(load, tmp_path, dtype, casts):
    fine = {name: each.astype("f4") * np.float32(1.00001) for name, each in arrays(tiny.F16).items() if "k.1." in name}
    load(rewrite(tiny.F16, tmp_path / "source", tensors=fine)).save_pretrained(folder := tmp_path / "saved")
    before, pipe = (folder / WEIGHTS).read_bytes(), again(folder, dtype=dtype)
    for each in casts:
        pipe.to(each)
    for each in pipe, copy.deepcopy(pipe):
        each.save_pretrained(folder)
        assert (folder / WEIGHTS).read_bytes() == before


def test_what_was_changed_in_16_bits_is_saved_as_it_stands(load, pipe, tmp_path):
    narrow = load(dtype=torch.bfloat16)
    for each in narrow, pipe:
        each.model.output_norm.weight[:3] = 2.5
    narrow.save_pretrained(tmp_path)
    assert_equal(again(tmp_path, kernels="torch"), pipe)


def test_text_only_models(load, halves, tmp_path):
    llama.make(tmp_path / "tied.gguf", tie_word_embeddings=True, keys={"llama.rope.scaling.factor": 3.0})
    for pipe in load(tmp_path / "tied.gguf"), load(halves[0], projector=False):
        pipe.save_pretrained(tmp_path / "saved")
        assert_equal(again(tmp_path / "saved"), pipe)
    with pytest.raises(GGUFError, match="saved without its projector"):
        again(tmp_path / "saved")("Hi", noise_for(1, 1))


def test_the_model_alone(pipe, tmp_path):
    (tmp_path / "model.Q4_K_M.gguf").write_bytes(tiny.Q4_K_M.read_bytes())
    pipe.model.save_pretrained(tmp_path)
    pipe.save_pretrained(tmp_path / "whole")
    for folder, subfolder in (tmp_path, None), (tmp_path / "whole", "model"):
        model = MllamaModel.from_pretrained(folder, subfolder=subfolder, device="cpu")
        torch.testing.assert_close(model.state_dict(), pipe.model.state_dict(), rtol=0, atol=0)


def test_saving_the_model_into_its_pipelines_folder_keeps_the_tokenizer(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    pipe.model.save_pretrained(tmp_path / "model")
    assert_equal(again(tmp_path, kernels="torch"), pipe)


def test_shards_and_saving_over_the_folder_that_is_mapped(load, tmp_path):
    pipe = load(tiny.Q4_K_M)
    pipe.save_pretrained(tmp_path, max_shard_size="300KB")
    (tmp_path / "model" / "notes.txt").write_text("Mine")
    assert len(contents(tmp_path)) > 5
    mapped = again(tmp_path)
    mapped.save_pretrained(tmp_path)
    assert_equal(mapped, pipe)
    assert_equal(again(tmp_path), pipe)
    if WINDOWS:  # The old files go only with their last map.
        del mapped
        gc.collect()
    assert contents(tmp_path).keys() == {"model_index.json", WEIGHTS, *FOR_DIFFUSERS, "model/notes.txt"}


@pytest.mark.parametrize("subfolder", [None, "in/here"])
def test_from_the_hub_and_then_its_cache(load, hub, tmp_path, subfolder):
    pipe = load(tiny.Q4_K_M, max_length=77)
    pipe.save_pretrained(tmp_path / "repo" / (subfolder or ""), max_shard_size="1MB")
    files = contents(tmp_path / "repo")
    hub.add("org/saved", {"README.md": b""})
    hub.add("org/saved", files | {"other.Q4_K_M.gguf": tiny.F16}, revision="v1")
    hub.private.add("org/saved")
    options = {"subfolder": subfolder, "revision": "v1"}
    assert_equal(again("org/saved", token=hub.token, **options), pipe)
    assert sorted(hub.downloads) == sorted(name for name in files if not name.endswith(FOR_DIFFUSERS))

    hub.requests.clear()
    assert again("org/saved", local_files_only=True, **options).config.max_length == 77
    assert not hub.requests


def test_pushing(pipe, tmp_path):
    with mock.patch("huggingface_hub.HfApi", autospec=True) as api:
        pipe.save_pretrained(tmp_path / "name", push_to_hub=True, private=True, token="secret")
    api.assert_called_once_with(token="secret")
    api.return_value.create_repo.assert_called_once_with("name", private=True, exist_ok=True)
    assert set(api.return_value.upload_folder.call_args.kwargs["allow_patterns"]) == contents(tmp_path / "name").keys()


def test_another_pipelines_index_beside_a_gguf_file_is_passed_over(tmp_path, tiny_logits):
    (tmp_path / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    (tmp_path / "tiny.gguf").write_bytes(tiny.F16.read_bytes())
    assert torch.equal(logits(again(tmp_path)), tiny_logits)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_the_earlier_save(load, pipe, tmp_path, failure):
    load(tiny.Q4_K_M).save_pretrained(tmp_path)
    before, paths = contents(tmp_path), set(tmp_path.rglob("*"))
    with mock.patch.object(gguf.GGUFWriter, "write_tensor_data", side_effect=failure), pytest.raises(type(failure)):
        pipe.save_pretrained(tmp_path)
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == (before, paths)


def test_what_cannot_be_saved_is_refused(load, pipe, tmp_path):
    for options, kind, message in [
        ({"variant": "fp16"}, ValueError, "no variants"),
        ({"max_shard_size": 0}, ValueError, "max_shard_size"),
        ({"shards": 2}, TypeError, "shards"),
    ]:
        with pytest.raises(kind, match=message):
            pipe.save_pretrained(tmp_path, **options)
    with pytest.raises(NotADirectoryError, match="is a file"):
        pipe.save_pretrained(tiny.F16)
    with pytest.raises(ValueError, match="offloaded"):
        cpu_offload(load().model, torch.device("cpu")).save_pretrained(tmp_path)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["attn_q"]), pipe.model)
    with pytest.raises(ValueError, match=r"layers were changed.*attn_q"):
        pipe.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: json.dumps(index | {"_mllama_gguf_format_version": 2}), "format 2.*Upgrade"),
        (lambda index: json.dumps(index | {"max_length": "many"}), "damaged.*max_length"),
        (lambda index: json.dumps(index)[:-9], "damaged"),
    ],
)
def test_a_bad_index_is_named(pipe, tmp_path, change, message):
    pipe.save_pretrained(tmp_path)
    path = tmp_path / "model_index.json"
    path.write_text(change(json.loads(path.read_text())))
    with pytest.raises(GGUFError, match=f"model_index.json.*{message}"):
        again(tmp_path)


def test_the_saved_file_by_itself(load, halves, tmp_path, capsys):
    file = FORMAT_1 / WEIGHTS
    assert main(["inspect", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["layout"]["name"] == "saved"
    with pytest.raises(GGUFError, match=r"format 2.*Upgrade"):
        load(rewrite(file, tmp_path / "later.gguf", {"mllama-gguf.format_version": 2}))
    with pytest.raises(GGUFError, match="Leave out layout="):
        load(file, layout="two-files")


@pytest.mark.parametrize("family", ["llama", "t5", "gemma2"])
def test_a_text_encoder_in_16_bits_saves_what_it_does_in_32(tmp_path, family):
    if family == "llama":
        norm = {"output_norm.weight": torch.rand(llama.make(tmp_path / "even.gguf").config.hidden_size).numpy()}
        rewrite(tmp_path / "even.gguf", tmp_path / "encoder.gguf", tensors=norm)
    else:
        write_encoder(tmp_path / "encoder.gguf", family)
    for name in "float32", "bfloat16":
        encoder, _ = load_text_encoder(tmp_path / "encoder.gguf", device="cpu", dtype=getattr(torch, name))
        encoder.save_pretrained(tmp_path / name)
    assert contents(tmp_path / "bfloat16") == contents(tmp_path / "float32")
