"""What we save, through our loaders and diffusers' own; and the keywords that those pass to our classes."""

import json
import os
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers
from diffusers import GGUFQuantizationConfig
from diffusers.modular_pipelines import ComponentSpec

import mllama_gguf
from mllama_gguf import MllamaModel, MllamaPipeline, load_pipeline
from support import llama, tiny
from support.hub import files_in
from support.loose_files import CASES
from support.new_process import packed_state

EXACT = {"atol": 1e-4, "rtol": 0}
FAMILIES = ["z-image", "klein", "qwen-edit", "wan2.2"]


def assert_same_model(got, model):
    name, state = packed_state(model)
    assert got[0] == name
    assert any(each.dtype == torch.uint8 for each in got[1].values())
    torch.testing.assert_close(got[1], state, atol=0, rtol=0)


def answer(pipe):
    return pipe("Hello", max_new_tokens=6, temperature=0).texts


@pytest.mark.parametrize("name", FAMILIES)
def test_load_pipeline_takes_what_was_saved(loose, name, hub, tmp_path):
    files = loose(name)
    files.load().save_pretrained(tmp_path / "first")
    load_pipeline(tmp_path / "first").save_pretrained(tmp_path / "second")
    hub.add("org/saved", files_in(tmp_path / "second"), revision="v2")
    pipe = load_pipeline("org/saved", revision="v2", kernels="torch")
    assert type(pipe) is type(files.twin)
    torch.testing.assert_close(files.draw(pipe), files.draw(files.twin), **EXACT)


def test_a_saved_pipeline_takes_other_parts_and_another_class(loose, hub, tmp_path):
    files = loose("qwen-edit")
    files.load().save_pretrained(tmp_path / "saved")
    hub.add("org/saved", files_in(tmp_path / "saved"))
    parts = {name: files.keywords[name] for name in ("text_encoder", "vae")}
    pipe = load_pipeline("org/saved", pipeline="QwenImagePipeline", kernels="torch", **parts)
    plain = loose("qwen")
    torch.testing.assert_close(plain.draw(pipe), plain.draw(plain.twin), **EXACT)
    assert [name for name in hub.downloads if not name.endswith(".json")] == [
        "transformer/diffusion_pytorch_model.gguf"
    ]
    with pytest.raises(ValueError, match="is a qwen3 of width 64, and the pipeline needs a qwen2"):
        load_pipeline("org/saved", text_encoder=loose("klein").keywords["text_encoder"])
    with pytest.raises(ValueError, match="base= does not apply to a source that is a whole pipeline"):
        load_pipeline("org/saved", base="org/saved")


def test_load_pipeline_takes_a_saved_mllama(load, tmp_path):
    (pipe := load(max_length=99)).save_pretrained(tmp_path)
    again = load_pipeline(tmp_path, device="cpu", max_tiles=1)
    assert (type(again), again.config.max_length, answer(again)) == (MllamaPipeline, 99, answer(pipe))


@pytest.mark.slow
def test_a_new_process_loads_all_of_it(loose, load, hub, tmp_path):
    pipes = {name: loose(name).load() for name in CASES} | {"mllama": load(max_length=99)}
    for name, pipe in pipes.items():
        pipe.save_pretrained(tmp_path / name)
        hub.add(f"org/{name}", files_in(tmp_path / name))
    jobs = {}
    for name, case in CASES.items():
        places = [str(tmp_path / name), *[f"org/{name}"] * (name in FAMILIES)]
        jobs |= {(name, at): ("diffusers_pipeline", {"source": at, "call": case.call}) for at in places}
        jobs[name, "ours"] = "our_pipeline", {"source": places[0], "call": case.call}
    jobs |= {
        ("mllama", at): ("mllama_pipeline", {"source": at, "prompt": "Hello"})
        for at in (str(tmp_path / "mllama"), "org/mllama")
    }
    models = {}
    for name, role in ("klein", "transformer"), ("wan2.1", "text_encoder"), ("mllama", "model"):
        models[role], folder = getattr(pipes[name], role), tmp_path / name / role
        hub.add(f"org/{role}", {f"inside/{file}": path for file, path in files_in(folder).items()})
        jobs[role, "folder"] = "auto_model", {"source": str(folder)}
        jobs[role, "hub"] = "component_spec", {"source": f"org/{role}", "subfolder": "inside"}

    torch.save(jobs, path := tmp_path / "jobs.pt")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-m", "support.new_process", path], env=environment, check=True)
    results = torch.load(path, weights_only=False)
    assert results.keys() == jobs.keys()
    assert not (failures := [f"{key}: {each}" for key, each in results.items() if isinstance(each, str)]), "\n".join(
        failures
    )
    for (name, _), result in results.items():
        if name in CASES:
            assert result[0] == CASES[name].pipeline
            torch.testing.assert_close(result[1], loose(name).draw(loose(name).twin), **EXACT)
        elif name == "mllama":
            assert result == ("MllamaPipeline", 99, answer(pipes[name]))
        else:
            assert_same_model(result, models[name])


@pytest.mark.parametrize(("name", "role"), [("klein", "transformer"), ("klein", "text_encoder"), ("mllama", "model")])
def test_auto_model_and_component_spec_take_a_pipelines_subfolder(loose, load, name, role, hub, tmp_path):
    """diffusers then goes by the pipeline's index, and finds the package only if the program has imported it."""
    (pipe := load() if name == "mllama" else loose(name).load()).save_pretrained(tmp_path / "saved")
    hub.add("org/saved", files_in(tmp_path / "saved"))
    model = getattr(pipe, role)
    for source in str(tmp_path / "saved"), "org/saved":
        assert_same_model(packed_state(diffusers.AutoModel.from_pretrained(source, subfolder=role)), model)
        for hint in None, type(model):
            spec = ComponentSpec(role, hint, pretrained_model_name_or_path=source, subfolder=role)
            loaded = spec.load(dtype=torch.float32)
            assert_same_model(packed_state(loaded), model)


def test_component_spec_takes_a_single_file(loose):
    files = loose("klein")
    pipe = files.load()
    for role, source in ("transformer", files.source), ("text_encoder", files.keywords["text_encoder"]):
        spec = ComponentSpec(role, type(model := getattr(pipe, role)), pretrained_model_name_or_path=str(source))
        own = {"config": files.keywords["config"]} if role == "transformer" else {}
        assert_same_model(packed_state(spec.load(quantization_config=GGUFQuantizationConfig(), **own)), model)


def test_diffusers_passes_its_keywords_through_a_saved_pipeline(loose, load, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for pipe in loose("wan2.2").load(), load():
        pipe.save_pretrained(folder := tmp_path / type(pipe).__name__, max_shard_size="40KB")
        keywords = {"dtype": torch.bfloat16, "device_map": "cpu", "use_safetensors": True, "disable_mmap": True}
        again = diffusers.DiffusionPipeline.from_pretrained(folder, trust_remote_code=True, **keywords)
        for role, model in again.components.items():
            if isinstance(model, torch.nn.Module):
                assert (type(model), model.dtype) == (type(getattr(pipe, role)), torch.bfloat16)
                assert role == "vae" or len(list((folder / role).glob("*.gguf"))) > 1


def test_after_dequantize_it_saves_what_plain_diffusers_loads(loose, tmp_path):
    files = loose("klein")
    files.load().save_pretrained(tmp_path)
    pipe = load_pipeline(tmp_path, kernels="torch", disable_mmap=True)
    pipe.transformer.dequantize()
    pipe.save_pretrained(tmp_path)
    folder = tmp_path / "transformer"
    assert [path.name for path in folder.glob("diffusion*")] == ["diffusion_pytorch_model.safetensors"]
    assert json.loads((folder / "config.json").read_bytes()).keys().isdisjoint({"auto_map", "quantization_config"})
    for kind in diffusers.Flux2Transformer2DModel, diffusers.AutoModel:
        dense = kind.from_pretrained(str(folder))
        assert dense.__module__.startswith("diffusers.")
        torch.testing.assert_close(dense.state_dict(), files.twin.transformer.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(files.draw(load_pipeline(tmp_path, kernels="torch")), files.draw(files.twin), **EXACT)

    pipe.transformer.save_pretrained(half := tmp_path / "variant", variant="fp16")
    assert type(pipe.transformer).from_pretrained(half, variant="fp16", dtype=torch.float16).dtype == torch.float16


# As diffusers' own loaders default them, or with a value that asks for nothing of a GGUF file.
IDLE = dict.fromkeys(
    ["proxies", "variant", "token", "revision", "cache_dir", "device_map", "max_memory", "offload_folder"]
)
IDLE |= {"force_download": False, "local_files_only": True, "low_cpu_mem_usage": True, "use_safetensors": True}
IDLE |= {"use_flashpack": False, "offload_state_dict": False, "disable_mmap": False, "output_loading_info": False}
REFUSED = {
    "variant": "fp16",
    "proxies": {"https": "proxy"},
    "use_flashpack": True,
    "output_loading_info": True,
    "quantization_config": transformers.QuantoConfig(),
}


@pytest.fixture(scope="module")
def saved_models(_loose_files, load, tmp_path_factory):
    """By the name of a class: a folder, whose `part/` it loads."""
    pipe, folders = _loose_files("klein").load(), {}
    llama.make(path := tmp_path_factory.mktemp("llama") / "llama.gguf")
    for model in pipe.transformer, pipe.text_encoder, mllama_gguf.load_text_encoder(path)[0], load().model:
        model.save_pretrained((folder := tmp_path_factory.mktemp("model")) / "part")
        folders[type(model).__name__] = folder
    (folder := tmp_path_factory.mktemp("pipeline") / "part").mkdir()
    (folder / "tiny.gguf").write_bytes(tiny.F16.read_bytes())
    return folders | {"MllamaPipeline": folder.parent}


@pytest.mark.parametrize("method", ["from_single_file", "from_pretrained"])
@pytest.mark.parametrize(
    "name", ["Flux2Transformer2DModel", "Qwen3TextEncoder", "LlamaTextEncoder", MllamaModel.__name__, "MllamaPipeline"]
)
def test_each_class_takes_diffusers_keywords_or_refuses_them_by_name(saved_models, name, method):
    load, folder = getattr(getattr(mllama_gguf, name), method), saved_models[name]
    config = GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
    assert load(folder, subfolder="part", quantization_config=config, **IDLE).dtype == torch.bfloat16
    assert load(folder, subfolder="part", torch_dtype=torch.float16, quantization_config=config).dtype == torch.float16
    for keyword, value in REFUSED.items():
        with pytest.raises(ValueError, match=f"^{keyword}=.* cannot be honoured"):
            load(folder, subfolder="part", **{keyword: value})
    with pytest.raises(TypeError, match="'dtipe'"):
        load(folder, subfolder="part", dtipe=torch.float16)
